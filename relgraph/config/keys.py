"""How a config key is declared, and how text becomes a value of its type."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Literal, TypeVar

from relgraph.common.errors import InputError, not_one_of
from relgraph.common.text import plain_name

T = TypeVar("T")

_TRUTH = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}
_NOTHING = ("", "~", "null", "none")
_MAGNITUDES = {"k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}
_MAGNITUDES |= {f"{prefix}b": _MAGNITUDES[prefix] for prefix in "kmg"}
_NANOSECONDS = {"ms": 10**6, "us": 10**3, "µs": 10**3, "ns": 1, "s": 10**9}
_MAX_LIST_LENGTH = 1000


class Duration(int):
    """Nanoseconds that were typed as a time, and so are no budget for another cost."""

    def __str__(self) -> str:
        return f"{Decimal(int(self)).scaleb(-6).normalize():f}ms"


class Bytes(int):
    """The same, for what was typed as `64MB`."""

    def __str__(self) -> str:
        return f"{Decimal(int(self)).scaleb(-6).normalize():f}MB"


@dataclass(frozen=True)
class Rules:
    """What is known of a key besides its type and default."""

    doc: str
    low: float = 0
    high: float = 10**9
    choices: Collection[str] = ()
    """The valid names. A registry's keys may be given, so that later entries count too."""
    spelling: Callable[[str], str] | None = None
    """Checks a text that may lie beyond the choices, and gives its one spelling."""
    path: Literal["folder", "file", None] = None
    magnitudes: bool = False
    """Whether 4.1G, 64MB and 2ms are numbers."""
    scientific: bool = True
    """Whether the key can change a result, and so belongs to a run's identity."""
    settled: bool = False
    """Whether it does so only through the model, graphs, budget or weights, which stand for it."""
    data: bool = False
    """Whether it can change the batches, so that loaded data is shared only where it is equal."""


def key(default: T, doc: str, **rules: Any) -> T:
    """Declare a field of a config section."""
    return dataclasses.field(default=default, metadata={"rules": Rules(doc, **rules)})


def settled_key(default: T, doc: str, **rules: Any) -> T:
    return key(default, doc, settled=True, **rules)


def data_key(default: T, doc: str, **rules: Any) -> T:
    return key(default, doc, data=True, **rules)


@dataclass(frozen=True)
class Key:
    name: str
    type: Any
    default: Any
    rules: Rules

    def convert(self, value: object) -> Any:
        """The checked value, from text as people type it or from a Python object."""
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays
            value = value.tolist()
        if self.type == tuple[int, ...]:
            return tuple(map(self._integer, whole_numbers(_items(value))))
        if self.type == tuple[str, ...]:
            if isinstance(value, str) and plain_name(value) in self.rules.choices:
                value = [value]  # Or a lone `none` would be an empty list.
            return tuple(self._string(item) for item in _items(value))
        converters: dict[Any, Callable[[str], Any]] = {
            bool: _boolean,
            bool | None: _optional_boolean,
            int: self._integer,
            float: self._float,
            str: self._string,
        }
        return converters[self.type](_text(value))

    def _integer(self, text: str) -> int:
        number = self._number(text)
        if number != number.to_integral_value():
            raise InputError(f"expected a whole number, not {text}")
        if re.search(r"(?i)[kmg]b$", text):
            return Bytes(number)
        return Duration(number) if text.lower().endswith("s") else int(number)

    def _float(self, text: str) -> float:
        return float(self._number(text))

    def _number(self, text: str) -> Decimal:
        units = _MAGNITUDES | _NANOSECONDS if self.rules.magnitudes else {}
        unit = max((unit for unit in units if text.lower().endswith(unit)), key=len, default="")
        number = parse_number(text[: len(text) - len(unit)]) * units.get(unit, 1)
        low, high = self.rules.low, self.rules.high
        if not low <= float(number) <= high:
            limit = f"at least {low:,}" if number < low else f"at most {high:,}"
            raise InputError(f"must be {limit}, not {text}")
        return number

    def _string(self, text: str) -> str:
        if self.rules.spelling:
            return self.rules.spelling("" if text.lower() in _NOTHING else text)
        if self.rules.choices:
            return _choice(text, self.rules.choices)
        if self.rules.path and text.startswith("~"):
            return os.path.expanduser(text)  # noqa: PTH111 (Path's raises for an unknown user)
        return "" if text.lower() in _NOTHING else text


def parse_number(text: str) -> Decimal:
    try:
        number = Decimal(text.replace("\N{MINUS SIGN}", "-"))
    except InvalidOperation:
        hint = ", with a point for decimals and no commas" if "," in text else ""
        raise InputError(f"expected a number{hint}, not {text!r}") from None
    if not (number.is_finite() and math.isfinite(number)):
        raise InputError(f"expected a finite number, not {text}")
    return number


def _text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str | numbers.Real | Path):
        return str(value).strip()
    kind = "list" if isinstance(value, Sequence) else type(value).__name__
    raise InputError(f"expected a single value, not a {kind}")


def _items(value: object) -> list[str]:
    if not isinstance(value, list | tuple | range):
        text = _text(value)
        listed = "" if text.lower() in _NOTHING else text.strip("[]()")
        value = re.findall(r"[^,;\s]+", listed)
    if len(value) > _MAX_LIST_LENGTH:
        raise InputError(f"has {len(value):,} entries; the limit is {_MAX_LIST_LENGTH:,}")
    return [_text(item) for item in value]


def whole_numbers(items: list[Any]) -> list[Any]:
    """In `[1,024]`, the comma parts thousands, not entries."""
    if padded := [item for item in items[1:] if re.fullmatch(r"0\d\d[kMG]?", str(item))]:
        raise InputError(f"{padded[0]} may be the end of a number; write no commas within one")
    return items


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise InputError(f"expected true or false, not {text!r}")
    return _TRUTH[text.lower()]


def _optional_boolean(text: str) -> bool | None:
    return None if text.lower() in (*_NOTHING, "auto") else _boolean(text)


def _choice(text: str, choices: Collection[str]) -> str:
    if "true" in choices:
        text = str(_TRUTH.get(text.lower(), text))
    for choice in choices:
        if plain_name(choice) == plain_name(text):
            return choice
    raise InputError(not_one_of(text, choices))
