"""Compiles the Triton kernels for GPUs that need not be there, and prints what each uses.

python -m tests.nn.compile_kernels CAPABILITY
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import relgraph
from relgraph.graphs.graph import Wiring
from relgraph.nn import backends
from relgraph.nn.backends import triton_kernels
from relgraph.nn.backends.base import Window
from relgraph.nn.modes import allow_tf32
from tests.nn.layers import wired_conv, wired_linear


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


class CompileOnly:
    """Specialises as a launch does."""

    def __init__(self, kernel, compiled):
        self.kernel, self.compiled = kernel, compiled

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            binary = self.kernel.warmup(*arguments, grid=grid, **options)
            self.compiled[binary.hash] = binary

        return launch


def compiling_for(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    backends.triton._runs_on, compiled = lambda device: True, {}
    for name in ("pack", "multiply", "correlate", "transpose"):
        setattr(triton_kernels, name, CompileOnly(getattr(triton_kernels, name), compiled))
    return compiled


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        used = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "name": binary.name,
        "registers": int(used["REG"]),
        "spilled": int(used["STACK"]) + int(used["LOCAL"]),
        "shared": binary.metadata.shared,
        "matrix_units": "mma" in binary.asm["ptx"],
    }


def main(capability):
    compiled, wiring = compiling_for(int(capability)), Wiring(relgraph.ws_flex(64, 0.14, 0.25))
    window = Window((3, 3), padding=(1, 1))
    layers = [
        (wired_linear(1522, 1522, wiring, backend="triton"), (128, 1522)),
        (wired_conv(660, 660, window, wiring, backend="triton"), (32, 660, 14, 14)),
    ]
    precisions = [(torch.bfloat16, False), (torch.float32, False), (torch.float32, True)]
    for (layer, shape), (dtype, tf32) in itertools.product(layers, precisions):
        allow_tf32(tf32, tf32)
        outputs = layer(torch.empty(shape, dtype=dtype, requires_grad=True))
        outputs.backward(outputs)
    print(json.dumps([resources(binary) for binary in compiled.values()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
