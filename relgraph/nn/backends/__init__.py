"""The back ends, and a fixed rule for choosing one, so that a run can be repeated.

Their estimates are fitted to times of single layers, which `benchmarks/layers.py` measures.
"""

import torch

from relgraph.nn.backends.base import Backend, Shape, Workload
from relgraph.nn.backends.cpu import CpuKernel
from relgraph.nn.backends.stock import Gather, Masked
from relgraph.nn.backends.triton import Triton

BACKENDS: dict[str, Backend] = {
    "kernel": CpuKernel(),
    "triton": Triton(),
    "gather": Gather(),
    "masked": Masked(),
}
"""`auto` considers only the first that runs and has an estimate."""
MARGIN = 0.8
"""It must promise less than this share of the masked form's time."""


def choose(asked: str, shape: Shape, work: Workload) -> str:
    if asked == "triton" and work.dtype == torch.float64:
        return "masked"
    if asked != "auto":
        return BACKENDS[asked].stand_in if BACKENDS[asked].obstacle(work.device) else asked
    if shape.connections < shape.inputs * shape.outputs:
        for name, backend in BACKENDS.items():
            if not backend.obstacle(work.device) and (time := backend.relative_time(shape, work)):
                return name if time < MARGIN else "masked"
    return "masked"


def shortfall(asked: str, device: str) -> str | None:
    """Words for the log, if the back end that a run wants cannot serve it."""
    backend = BACKENDS.get("kernel" if (asked, device) == ("auto", "cpu") else asked)
    if backend and (obstacle := backend.obstacle(device)):
        return f"{obstacle}; {backend.stand_in} stands in for it"
    return None
