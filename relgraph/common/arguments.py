"""A public function that fails on an argument of the wrong type gives a clear error."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from relgraph.common.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
_ALSO_ACCEPTED: dict[Any, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    bool: object,
    Path: os.PathLike,
    Sequence: Iterable,
}


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Check the arguments against their annotations, but only after the function has failed."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except (AttributeError, TypeError, IndexError) as error:
            signature = inspect.signature(function)
            with suppress(TypeError):  # Python's own message serves for a missing argument.
                for name, value in signature.bind(*args, **kwargs).arguments.items():
                    if complaint := _complaint(signature.parameters[name], value):
                        raise InputError(f"{function.__name__}: {name} {complaint}") from error
            raise

    return checked


def _complaint(parameter: inspect.Parameter, value: Any) -> str | None:
    kinds = _classes(parameter.annotation)
    accepted = tuple(_ALSO_ACCEPTED.get(kind, kind) for kind in kinds)
    for each in value if parameter.kind is parameter.VAR_POSITIONAL else [value]:
        if not isinstance(each, accepted):
            wanted = " or ".join(kind.__name__.removesuffix("Type") for kind in kinds)
            return f"must be of type {wanted}, not {type(each).__name__}"
    return None


def _classes(annotation: Any) -> list[type]:
    """Return the classes that an annotation allows, or `object` if it cannot be checked."""
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in _classes(member)]
    kind = get_origin(annotation) or getattr(annotation, "__bound__", None) or annotation
    is_plain = isinstance(kind, type) and kind is not Any and not getattr(kind, "_is_protocol", 0)
    return [kind if is_plain else object]
