"""Names an argument of the wrong kind, where a public function would fail somewhere deep."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from relgraph.common.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
_WIDER: dict[Any, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    bool: object,
    Path: os.PathLike,
    Sequence: Iterable,
}


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Annotations are consulted only after a failure, so whatever works goes on working."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except (AttributeError, TypeError, IndexError) as error:
            if misfit := _misfit(inspect.signature(function), args, kwargs):
                raise InputError(f"{function.__name__}: {misfit}") from error
            raise

    return checked


def _misfit(signature: inspect.Signature, args: Any, kwargs: Any) -> str | None:
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return None
    for name, value in given.items():
        parameter = signature.parameters[name]
        kinds = _kinds(parameter.annotation)
        for each in value if parameter.kind is parameter.VAR_POSITIONAL else [value]:
            if not isinstance(each, tuple(_WIDER.get(kind, kind) for kind in kinds)):
                wanted = " or ".join(kind.__name__.removesuffix("Type") for kind in kinds)
                return f"{name} must be of type {wanted}, not {type(each).__name__}"
    return None


def _kinds(annotation: Any) -> list[type]:
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in _kinds(member)]
    kind = get_origin(annotation) or getattr(annotation, "__bound__", None) or annotation
    is_plain = isinstance(kind, type) and kind is not Any and not getattr(kind, "_is_protocol", 0)
    return [kind if is_plain else object]
