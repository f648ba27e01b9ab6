"""Which multiplications a model's wirable layers make. `nn.structured` has each one's layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple

from relgraph.common.errors import InputError, not_one_of
from relgraph.common.text import plain_name
from relgraph.graphs.graph import Graph, Wiring

MAX_BLOCKS = 1024
MOVE_PERIOD, FIRST_MOVING_SHARE, END_OF_MOVES = 100, 0.3, 0.75
Growth = Literal["random", "gradient"]


class Layer(NamedTuple):
    """A layer's sizes. Its name is that of its module in the built model."""

    name: str
    kind: str
    inputs: int
    outputs: int
    block: int | None = None
    connections: int = 0
    """Pairs of an input and an output channel that have weights, before wiring."""
    kernel_area: int = 1
    positions: int = 1
    """How often each weight is used for one image."""
    other_params: int = 0
    """Biases, norm scales and norm shifts."""
    other_acts: int = 0
    tokens: int = 1
    """Of one example. They share its work."""

    @property
    def dense_weights(self) -> int:
        return self.connections * self.kernel_area


@dataclass(frozen=True)
class Structure:
    """This one is dense. Costs are for one output position, and leave the bias out."""

    revision: ClassVar[int] = 1
    """Raise this number when the built-in layer's behaviour changes, so that its runs get a new
    identity."""

    @property
    def multiple(self) -> int:
        """Of which a layer's inputs and outputs must be."""
        return 1

    def misfit(self, layer: Layer) -> str | None:
        """Why the layer's channels will not do."""
        if layer.inputs % self.multiple or layer.outputs % self.multiple:
            return f"channels that are no multiples of {self.multiple}"
        return None if self.flops(layer) else "too few channels to keep a weight"

    def flops(self, layer: Layer) -> int:
        return layer.dense_weights

    def params(self, layer: Layer) -> int:
        return self.flops(layer)

    def dense_flops(self, layer: Layer) -> int:
        """With the dead weights."""
        return layer.dense_weights

    def acts(self, layer: Layer) -> int:
        return layer.outputs if layer.connections else 0


@dataclass(frozen=True)
class Relational(Structure):
    wirings: tuple[Wiring, ...]
    """One for each block, or a single one for all."""

    def misfit(self, layer: Layer) -> str | None:
        nodes = self.wirings[0].graph.nodes
        is_narrow = min(layer.inputs, layer.outputs) < nodes
        return f"fewer channels than the {nodes} nodes" if is_narrow else None

    def flops(self, layer: Layer) -> int:
        return self.wiring(layer.block or 0).count(layer.inputs, layer.outputs) * layer.kernel_area

    def wiring(self, block: int) -> Wiring:
        # At other widths, a factory may make more layers.
        return self.wirings[block % len(self.wirings)]


@dataclass(frozen=True)
class RandomMask(Relational):
    """As many weights as the graphs keep, but anywhere."""

    seed: int


@dataclass(frozen=True)
class Sparse(Structure):
    """A share of single weights, which move if there is a `growth`."""

    density: float
    growth: Growth | None = None

    def flops(self, layer: Layer) -> int:
        return round(self.density * layer.inputs * layer.kernel_area * layer.outputs)


def moving_share(step: int, steps: int) -> float:
    """Of such weights, after the step of this number. The first is 1."""
    if step % MOVE_PERIOD or not 0 < step < END_OF_MOVES * steps:
        return 0
    return FIRST_MOVING_SHARE * (1 + math.cos(math.pi * step / (END_OF_MOVES * steps))) / 2


@dataclass(frozen=True)
class TwoFactors(Structure):
    """The first has all the taps."""

    @property
    def groups(self) -> int:
        return self.multiple

    def inner(self, layer: Layer) -> int:
        """The channels between the two."""
        raise NotImplementedError

    def flops(self, layer: Layer) -> int:
        return self.inner(layer) * (layer.inputs * layer.kernel_area + layer.outputs) // self.groups

    def dense_flops(self, layer: Layer) -> int:
        return self.flops(layer)

    def acts(self, layer: Layer) -> int:
        return self.inner(layer) + layer.outputs


@dataclass(frozen=True)
class LowRank(TwoFactors):
    density: float

    def inner(self, layer: Layer) -> int:
        inputs, taps, outputs = layer.inputs, layer.kernel_area, layer.outputs
        return max(1, round(self.density * inputs * taps * outputs / (inputs * taps + outputs)))


@dataclass(frozen=True)
class Monarch(TwoFactors):
    """Block-diagonal factors with a shuffle between them (Dao et al., 2022)."""

    blocks: int

    @property
    def multiple(self) -> int:
        return self.blocks

    def inner(self, layer: Layer) -> int:
        return min(layer.inputs, layer.outputs)


@dataclass(frozen=True)
class UsersStructure(Structure):
    """What `register_structure` was given, and the number after the name."""

    cost: Callable[..., int | Mapping[str, int]]
    make: Callable[..., Any]
    multiple_of: Callable[[Any], int] | int
    value: float | None
    gives_a_mask: Callable[["UsersStructure", Layer], bool]
    """Tells whether `make` returns a mask, which only torch can find out."""

    @property
    def multiple(self) -> int:
        return int(self.multiple_of(self.value) if callable(self.multiple_of) else self.multiple_of)

    def flops(self, layer: Layer) -> int:
        return self._costs(layer)["flops"]

    def params(self, layer: Layer) -> int:
        return self._costs(layer).get("params", self.flops(layer))

    def dense_flops(self, layer: Layer) -> int:
        is_mask = self.gives_a_mask(self, layer)
        return layer.dense_weights if is_mask else self.flops(layer)

    def acts(self, layer: Layer) -> int:
        return self._costs(layer).get("acts", layer.outputs)

    def _costs(self, layer: Layer) -> dict[str, int]:
        sizes = layer.inputs, layer.outputs, layer.kernel_area, self.value
        try:
            given = self.cost(*sizes)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"the structure's cost{sizes} fails: {error}") from error
        costs = dict(given) if isinstance(given, Mapping) else {"flops": given}
        is_whole = all(isinstance(n, Real) and float(n) >= 0 and n % 1 == 0 for n in costs.values())
        if not (is_whole and {"flops"} <= costs.keys() <= {"flops", "params", "acts"}):
            raise InputError(
                f"the structure's cost{sizes} gives {given!r}; it must be a whole number, or map "
                "flops, and perhaps params and acts, to such"
            )
        return {name: int(cost) for name, cost in costs.items()}


DENSE = Structure()


def _by_density(make: Callable[[float], Structure], density: float | None) -> Structure:
    if density is None or not 0 < density <= 1:
        raise InputError("takes a density above 0 and up to 1, as in {name}:0.25")
    return make(density)


def _monarch(blocks: float | None) -> Structure:
    if not (isinstance(blocks, int) and 1 <= blocks <= MAX_BLOCKS):
        raise InputError(f"takes a whole number of blocks up to {MAX_BLOCKS:,}, as in monarch:4")
    return Monarch(blocks)


STRUCTURES: dict[str, Callable[[float | None], Structure]] = {
    "low_rank": partial(_by_density, LowRank),
    "monarch": _monarch,
    "random": partial(_by_density, Sparse),
    "set": partial(_by_density, partial(Sparse, growth="random")),
    "rigl": partial(_by_density, partial(Sparse, growth="gradient")),
}


def structure_name(text: str) -> str:
    """The one spelling of a valid structure, as in `low_rank:0.25`. Empty for a dense model."""
    name, value = _parsed(text)
    return name if value is None else f"{name}:{value}"


def named_structure(text: str) -> Structure:
    name, value = _parsed(text)
    return STRUCTURES[name](value) if name else DENSE


def _parsed(text: str) -> tuple[str, float | None]:
    typed, colon, number = text.partition(":")
    if not text:
        return "", None
    name = next((name for name in STRUCTURES if plain_name(name) == plain_name(typed)), None)
    if name is None:
        remedy = "for a dense model, set RGRAPH.ENABLED false"
        remedy = remedy if typed.lower() == "dense" else "RELGRAPH_PLUGINS adds your own"
        raise InputError(f"the structure {not_one_of(typed, STRUCTURES)}; {remedy}")
    try:
        value = float(number) if colon else None
    except ValueError:
        value = math.nan
    if value is not None and not math.isfinite(value):
        raise InputError(f"{text} needs one number after the colon, with a point for decimals")
    value = int(value) if value is not None and value.is_integer() else value
    try:
        STRUCTURES[name](value)
    except InputError as error:
        raise InputError(f"{text} is malformed; {name} {str(error).format(name=name)}") from None
    return name, value


def wired_by(graphs: Sequence[Graph], mask_seed: int | None = None) -> Structure:
    if not graphs:
        return DENSE
    wirings = tuple(map(Wiring, graphs))
    return Relational(wirings) if mask_seed is None else RandomMask(wirings, mask_seed)
