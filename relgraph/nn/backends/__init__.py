"""A fixed rule chooses each wired layer's back end, so that a run can be repeated exactly."""

import torch

from relgraph.nn.backends.base import Backend, Gather, Masked, Shape, Workload
from relgraph.nn.backends.cpu import CpuKernel
from relgraph.nn.backends.triton import Triton

BACKENDS: dict[str, Backend] = {
    "kernel": CpuKernel(),
    "triton": Triton(),
    "gather": Gather(),
    "masked": Masked(),
}
"""`auto` considers only the first of these that runs on the device and estimates its time."""
MARGIN = 0.8  # It is taken only if it should need less than this share of `masked`'s time.


def choose(asked: str, shape: Shape, work: Workload) -> str:
    """Return the name of the back end that computes a layer when `asked` is configured."""
    if asked == "triton" and work.dtype == torch.float64:
        return "masked"
    if asked != "auto":
        return BACKENDS[asked].fallback if BACKENDS[asked].why_unavailable(work.device) else asked
    if shape.connections < shape.inputs * shape.outputs:
        for name, backend in BACKENDS.items():
            if not backend.why_unavailable(work.device) and (
                time := backend.relative_time(shape, work)
            ):
                return name if time < MARGIN else "masked"
    return "masked"


def fallback_note(asked: str, device: str) -> str | None:
    """Return a note for the log if the wanted back end cannot run on this device."""
    backend = BACKENDS.get("kernel" if (asked, device) == ("auto", "cpu") else asked)
    if backend and (reason := backend.why_unavailable(device)):
        return f"{reason}; {backend.fallback} stands in for it"
    return None
