"""Chooses how a wired layer multiplies: a fixed rule, so that a run can be repeated.

Times are estimated for a forward and backward pass, in units of one dense multiply-add. The
constants are fitted to times of single layers, which `benchmarks/layers.py` holds them against.
"""

import platform
from functools import cache
from typing import NamedTuple

import torch

from relgraph.common.processor import has_amx, has_bf16
from relgraph.nn.backends import cpu, triton
from relgraph.nn.backends.gather import Padding
from relgraph.nn.backends.tf32 import has_tf32
from relgraph.nn.backends.threads import parallel_address
from relgraph.nn.tracing import run_while_compiling

MARGIN = 0.8
"""Another back end must promise at most this share of the masked form's time."""


class Shape(NamedTuple):
    inputs: int
    outputs: int
    taps: int
    connections: int
    """The live ones."""
    nodes: int
    padding: Padding


class Work(NamedTuple):
    batch: int
    pixels: int
    """Of one output map."""
    device: str
    dtype: torch.dtype


def choose(asked: str, shape: Shape, work: Work) -> str:
    """The kernel runs on CPUs only, and only where it was built; `gather` stands in for it."""
    has_kernel = work.device == "cpu" and bool(cpu.INSTRUCTION_SETS)
    if asked == "triton":
        return asked if _has_triton(work.device) and work.dtype != torch.float64 else "masked"
    if asked != "auto":
        return "gather" if asked == "kernel" and not has_kernel else asked
    if work.device != "cpu" or shape.connections == shape.inputs * shape.outputs:
        return "masked"
    other, time = ("kernel", _kernel_time) if has_kernel else ("gather", _gather_time)
    return other if time(shape, work) < MARGIN * _masked_time(shape, work) else "masked"


def shortfall(asked: str, device: str) -> str | None:
    """Words for the log, if the kernel cannot serve a run that could want it."""
    if device == "cpu" and asked in ("auto", "kernel") and not cpu.INSTRUCTION_SETS:
        return (
            "the CPU kernel was not built, so wired layers use slower stock operators; "
            "install a C compiler, and then relgraph again"
        )
    if device != "cpu" and asked == "kernel":
        return f"the kernel runs on CPUs only, so wired layers use gather on {device}"
    if asked == "triton" and not _has_triton(device):
        return "Triton needs its package, and a CUDA GPU from Ampere on, so wired layers are masked"
    return None


@run_while_compiling
def _has_triton(device: str) -> bool:
    if not triton.IS_INSTALLED or device != "cuda":
        return triton.IS_INSTALLED and triton.IS_INTERPRETED and device == "cpu"
    return has_tf32()


def _masked_time(shape: Shape, work: Work) -> float:
    dense, columns = shape.inputs * shape.outputs * shape.taps, work.batch * work.pixels
    products = dense * columns / _dense_speedup(work.dtype)
    return products + 70 * dense + 40 * (shape.inputs + shape.outputs) * columns


def _kernel_time(shape: Shape, work: Work) -> float:
    lanes = cpu.INSTRUCTION_SETS[cpu.CHOSEN][1]
    columns = -(-work.batch // lanes) * lanes * work.pixels
    live, rows = shape.connections * shape.taps, max(1, shape.outputs / shape.nodes)
    products = live * columns * (0.9 + 1 / rows) + live * (40 + 500 / rows)
    packing = 70 * (shape.inputs + shape.outputs) * columns
    # Fewer channels than lanes are packed one by one.
    packing += 100 * shape.outputs * columns * (rows * work.pixels < lanes)
    tasks = shape.nodes * -(-rows // cpu.TASK_CHANNELS) if parallel_address() else 1
    return (products + packing) * max(1, torch.get_num_threads() / tasks) + 4e6


def _gather_time(shape: Shape, work: Work) -> float:
    sources, columns = shape.nodes * shape.padding.columns, work.batch * work.pixels
    padded = sources * shape.padding.rows * shape.taps
    products = padded * (columns / _dense_speedup(work.dtype) + 180)
    return products + 70 * (sources + shape.inputs + shape.outputs) * columns + 7e6


@cache
def _dense_speedup(dtype: torch.dtype) -> float:
    """Of matrix units that the kernel does not use. These follow their peak rates, unmeasured."""
    if platform.system() == "Darwin" or (dtype == torch.bfloat16 and has_amx()):
        return 8
    return 2.5 if dtype == torch.bfloat16 and has_bf16() else 1
