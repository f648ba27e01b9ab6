"""These helpers make example inputs, and call a model on them without changing the model."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from relgraph.common.errors import InputError
from relgraph.common.problems import IMAGE_CLASSIFICATION, REGRESSION
from relgraph.models.plans import ModelSpec
from relgraph.nn.structured import BlockConv
from relgraph.nn.wired import WiredLayer


class Example(NamedTuple):
    """An example holds the arguments of a call with a batch of one."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = MappingProxyType({})


def example_for(model: nn.Module, example: Any) -> Example:
    """Return the call that a user gave as a shape, or as a tuple or dict of arguments."""
    if example is None:
        first = next((m for m in model.modules() if list(m.parameters(recurse=False))), None)
        if not (isinstance(model, nn.Sequential) and isinstance(first, nn.Linear)):
            raise InputError("give the shape of one input, as in example=(3, 224, 224)")
        example = first.in_features
    if isinstance(example, Mapping):
        given = Example((), dict(example))
    else:
        items = tuple(example) if isinstance(example, tuple | list) else (example,)
        if all(isinstance(item, Integral) and int(item) >= 0 for item in items):
            like = next((p for p in model.parameters() if p.is_floating_point()), torch.ones(()))
            items = (torch.zeros(1, *items, dtype=like.dtype, device=like.device),)
        given = Example(items)
    shape = next((leaf.shape for leaf in tree_leaves(given) if isinstance(leaf, Tensor)), ())
    has_time_first = any(getattr(m, "batch_first", True) is False for m in model.modules())
    if shape[:1] != (1,) and not (has_time_first and len(shape) == 3 and shape[1] == 1):
        raise InputError("the example must be a shape, or arguments for a batch of one")
    return given


@contextmanager
def stock_operators() -> Iterator[None]:
    """Turn off fused and compiled kernels, which hide products and differ between machines."""
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        for library in (torch.backends.mkldnn, torch.backends.cudnn):
            _override(library, "enabled", False, undo)
        attention = torch.backends.mha
        undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        yield


@contextmanager
def evaluating(model: nn.Module, example: Example) -> Iterator[None]:
    """Put the model in eval mode on stock operators, and report its errors as bad input."""
    with ExitStack() as undo, stock_operators(), torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            if isinstance(module, WiredLayer | BlockConv):
                _override(module, "backend", "masked", undo)
        with suppress(NotImplementedError):  # An exported model has one mode.
            model.eval()
        try:
            yield
        except InputError:
            raise
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
            tensors = (leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor))
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            reason = str(error).partition("\n")[0]
            message = f"the model cannot be traced on an input of {shapes}: {reason}"
            raise InputError(message) from error


def _override(owner: object, name: str, value: object, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def storage_of(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def blank_inputs(spec: ModelSpec, batch: int = 1) -> Tensor:
    # Fingerprints record the very calls that this and `random_inputs` make, arguments included.
    if spec.problem == IMAGE_CLASSIFICATION:
        return torch.zeros(batch, *spec.image)
    return torch.zeros(batch, *spec.problem.shape, dtype=getattr(torch, spec.problem.dtype))


def random_inputs(spec: ModelSpec, batch: int) -> Tensor:
    if spec.problem == IMAGE_CLASSIFICATION:
        return torch.randn(batch, *spec.image)
    blank = blank_inputs(spec, batch)
    if blank.is_floating_point():
        return blank.normal_()
    return blank.random_(spec.problem.vocabulary or 2)


def random_targets(spec: ModelSpec, batch: int) -> Tensor:
    """Return targets for a batch. Zeros and ones suit most losses of a quantity."""
    problem = spec.problem
    if problem.name == REGRESSION:
        return torch.randn(batch, spec.classes)
    if problem.target_dtype == "float32":
        return torch.randint(2, (batch, *problem.target_shape)).float()
    return torch.randint(spec.classes, (batch, *problem.target_shape))
