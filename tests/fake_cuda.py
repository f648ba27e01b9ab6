"""`python -m tests.fake_cuda COMMAND ...` runs relgraph's commands on a GPU that is not there.

Its tensors say that they lie on cuda:0 and refuse to mix with others, but a CPU computes them.
torch cannot undo this, so it takes a process of its own.
"""

import collections
import json
import shlex
import sys
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from relgraph.cli.main import main
from relgraph.sweeps import running
from tests.sweeping import InProcess

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")


class OnCuda(torch.Tensor):
    """To torch's C++ it lies on `meta`, since autograd would ask the driver about CUDA."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_meta = CUDA, True, False

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device="meta")
        self.on_host = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("FakeCuda comes first")

    def tolist(self):
        return self.on_host.tolist()

    def __format__(self, spec):
        return format(self.on_host, spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = isinstance(self, torch.nn.Parameter)
        return copy

    def __reduce_ex__(self, protocol):
        return self.on_host.__reduce_ex__(protocol)


class FakeCuda(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        given = {id(t.on_host): t for t in tensors if isinstance(t, OnCuda)}
        in_backward = torch._C._current_graph_task_id() >= 0
        names = ("cuda", "meta") if given or in_backward else ("cuda",)
        is_there = kwargs["device"].type in names if kwargs.get("device") else bool(given)
        self.calls[f"{func.overloadpacket.__name__} on {'cuda' if is_there else 'cpu'}"] += 1
        if not (given or is_there):
            return func(*args, **kwargs)
        if given and func is not aten.copy_.default:
            assert all(isinstance(t, OnCuda) or not t.dim() for t in tensors), f"{func} mixes"
        args, kwargs = tree_map_only(OnCuda, lambda t: t.on_host, (args, kwargs))
        result = func(*args, **kwargs | ({"device": CPU} if kwargs.get("device") else {}))
        if func is aten.copy_.default:
            return tensors[0]

        def moved(values):
            return given[id(values)] if id(values) in given else OnCuda(values)

        return tree_map_only(torch.Tensor, moved, result) if is_there else result


def stub_driver():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    answers = {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "Fake",
        "get_device_capability": (9, 0),
        "is_current_stream_capturing": False,
        "device": nullcontext(),
        "get_rng_state": None,
        "set_rng_state": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.default_generators = [torch.default_generator]
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.accelerator.synchronize = lambda device: None


if __name__ == "__main__":
    stub_driver()
    running.LocalPool = InProcess
    outcomes = {}
    for command in sys.argv[1:]:
        with FakeCuda() as mode:
            outcomes[command] = main(shlex.split(command)), mode.calls
    print(json.dumps(outcomes))
