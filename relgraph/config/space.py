"""The values that tuning may give to each key, and the points that it tries."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.seeding import keyed_generator
from relgraph.config.schema import Config, flatten

DIGITS = 3
EDGE = 0.1
"""The share of a range that counts as each of its edges."""
_DRAWS_A_TRIAL = 64


class Range(NamedTuple):
    scale: str
    """`log` or `linear` between two values, or a `list` of any number."""
    values: tuple[Any, ...]

    def at(self, share: float) -> Any:
        if self.scale == "list":
            return self.values[int(share * len(self.values))]
        low, high = self.values
        value = low * (high / low) ** share if self.scale == "log" else low + share * (high - low)
        # A narrow range, such as a momentum's, needs more digits.
        digits = DIGITS + max(0, int(math.log10(high / (high - low))))
        return round(value) if isinstance(low, int) else min(high, max(low, _round(value, digits)))

    def edge(self, best: Any, tried: list[Any]) -> str | None:
        """`low` or `high` if a better value may well lie beyond those that were tried."""
        is_list = self.scale == "list"
        if isinstance(best, bool | str | tuple | None) or (is_list and len(self.values) < 3):
            return None
        lows, highs = ([min(tried)], [max(tried)]) if len(set(tried)) > 2 else ([], [])
        lows += [min(self.values) if is_list else self.at(EDGE)]
        highs += [max(self.values) if is_list else self.at(1 - EDGE)]
        if best <= max(lows):
            return "low" if min(self.values) > 0 else None
        return "high" if best >= min(highs) else None

    def __str__(self) -> str:
        return str(list(self.values)) if self.scale == "list" else f"{self.scale}{self.values}"


Space = Mapping[str, Range]
Point = dict[str, Any]


def _round(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def default_space(config: Config) -> Space:
    own = {"OPTIM.BASE_LR": config.optim.base_lr, "OPTIM.WEIGHT_DECAY": config.optim.weight_decay}
    if not any(own.values()):
        raise InputError("the rate and the weight decay are 0; give a TUNE.SPACE")
    return {n: Range("log", (_round(v / 10, 12), _round(v * 10, 12))) for n, v in own.items() if v}


def points(space: Space, config: Config, count: int, repeat: int) -> Iterator[tuple[Point, int]]:
    """The config's own recipe, and then a scrambled Sobol sequence without its repetitions.

    Lists may have too few points. Then these come round again, so each has its lap beside it.
    """
    from scipy.stats import qmc

    sobol = qmc.Sobol(len(space), rng=keyed_generator(repeat, "trials"))
    found = {tuple(flatten(config)[name] for name in space): None}
    while len(found) < count and sobol.num_generated < _DRAWS_A_TRIAL * count:
        for shares in sobol.random(max(_DRAWS_A_TRIAL, sobol.num_generated)).tolist():
            found[tuple(map(Range.at, space.values(), shares))] = None
    distinct = list(found)
    for number in range(count):
        lap, place = divmod(number, len(distinct))
        yield dict(zip(space, distinct[place], strict=True)), lap


def in_words(*points: Mapping[str, Any]) -> str:
    """`base_lr=0.1`, or for the points of several repeats `base_lr=0.1/0.3`."""

    def values(name: str) -> str:
        each = (point[name] for point in points)
        return "/".join(dict.fromkeys(f"{v:g}" if isinstance(v, float) else str(v) for v in each))

    return " ".join(f"{name.rpartition('.')[2].lower()}={values(name)}" for name in points[0])
