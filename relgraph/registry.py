"""Adds a user's own family, structure, cost, generator, data set, problem or optimiser."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located
from relgraph.common.problems import ANY_SIZE, LOSS, SCORINGS, Score, Scoring
from relgraph.common.system import IMPORTING
from relgraph.common.text import plain_name
from relgraph.config.schema import KEYS, OptimizerKind
from relgraph.datasets.examples import array_source
from relgraph.fitting.registrations import REGISTERED, TABLES
from relgraph.fitting.specs import layers_of
from relgraph.graphs.generators import ALL_NUMBERS, GraphType
from relgraph.graphs.graph import GraphLike
from relgraph.models.cost import MEASURES, METRICS, Measure
from relgraph.models.families import ATTENTION, Family
from relgraph.models.plans import Factory, ModelSpec, Node, Select
from relgraph.models.structures import Structure, UsersStructure

_BUILT_IN = {(kind, name) for kind, table in TABLES.items() for name in table}
_OF_A_RESULT = (
    *("status", "epoch", "step", "lr", "time", "loss", "task", "graph", "gap", "target", "metric"),
    *("method", "best", "notes", "problem", "scores", "examples", "images", "rows", "tokens"),
    *("trial", "tuned", "repeat", "structure", "control", "measured", "clustering", "path_length"),
    *("hardware", "versions", "backends", "dim_list", "dim_first", "per_class", *METRICS),
)


@public
def register_family(name: str, plan: Callable[[ModelSpec], Node], *, stem: int = 16) -> None:
    """Add a `MODEL.TYPE`. `plan` describes the model with the parts in `relgraph.plan`."""
    _register(
        "model",
        name,
        plan,
        Family(plan, ("MODEL.LAYERS", "MODEL.DEPTH"), stem, stem, is_users=True),
    )
    layers_of.cache_clear()


@public
def register_model(
    name: str,
    factory: Callable[..., Any],
    *,
    select: Select | None = None,
    keep_ends: bool = True,
    operators: Mapping[str, Any] | None = None,
    multiples: Sequence[int] = (),
) -> None:
    """Add a `MODEL.TYPE` whose torch module `factory(widths)` makes. It is wired as by `wire`.

    The factory also gets whichever of `image`, `classes`, `stem`, `layers` and `depth` it names.
    Each width is fitted in steps of its entry in `multiples`.
    """
    with located("multiples"):
        steps = KEYS["RGRAPH.DIM_LIST"].convert(multiples)
    how = Factory(factory, select, keep_ends, operators or {}, steps)
    keys = "MODEL.LAYERS", "MODEL.DEPTH", ATTENTION
    _register("model", name, factory, Family(how, keys, is_users=True))
    layers_of.cache_clear()


@public
def register_structure(
    name: str,
    cost: Callable[[int, int, int, Any], int | Mapping[str, int]],
    layer: Callable[[Any, Any], Any],
    *,
    multiple: int | Callable[[Any], int] = 1,
) -> None:
    """Add a `MODEL.STRUCTURE`, to be written `name` or `name:value`.

    `cost(inputs, outputs, taps, value)` gives the multiply-adds for one output position.
    `layer(dense, value)` gives a module in the place of a torch layer, or a mask of its weight.
    """
    _check_word(name, "dense")
    _check_function(name, layer)
    from relgraph.nn.structured import gives_a_mask

    def make(value: float | None) -> Structure:
        return UsersStructure(cost, layer, multiple, value, gives_a_mask)

    _register("structure", name, cost, make)


@public
def register_cost(
    name: str, cost: Callable[[Any, Any], Any], *, unit: str = "", noisy: bool = False
) -> None:
    """Add a `MATCH.METRIC`. `cost(model, inputs)` is given a torch module and one example.

    A `noisy` one is treated as latency is: it gets a batch on the device, often and in turns.
    """
    _check_word(name, "both", "train_flops", *METRICS)
    _check_is_free(name, [score.name for each in SCORINGS.values() for score in each.scores])
    _register("cost", name, cost, Measure(unit or name, noisy, cost))


@public
def register_generator(name: str, generate: Callable[[int, float, float, int], GraphLike]) -> None:
    """Add an `RGRAPH.MESSAGE_TYPE`. `generate` is given the nodes, sparsity, p and seed."""
    _register("generator", name, generate, GraphType(generate, ALL_NUMBERS))


@public
def register_dataset(
    name: str, read: Callable[[Path], Any], *, problem: str = "auto", version: str | None = None
) -> None:
    """Add a data set of your own, to be chosen with `TRAIN.DATASET`.

    Args:
        name: The value of `TRAIN.DATASET` that chooses it.
        read: Is given `DATA.ROOT`. It returns a torch `Dataset` of inputs and targets, a dict of
            such named `train`, `val` and `test`, or the arrays that an `.npz` file would hold.
        problem: What the targets are for. It is classification unless another is named.
        version: Without it, every example is read once to identify the data. With it, only a
            sample is read, and you must give a new version whenever any example changes.

    Example:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).normal(size=(200, 4))
        >>> relgraph.register_dataset("signs", lambda root: {"x": x, "y": x[:, 0] > 0})
        >>> config = relgraph.load_config("digits/mlp", {"TRAIN.DATASET": "signs"})
        >>> relgraph.fit(config).data.classes
        2
    """
    with located("problem"):
        problem = KEYS["DATA.PROBLEM"].convert(problem)
    if version is not None and not (isinstance(version, str) and version.strip()):
        raise InputError(f'version must be a text such as "2024-05", not {version!r}')
    source = array_source(lambda request: read(request.root), problem, version)
    _register("dataset", name, read, source)


@public
def register_problem(
    name: str,
    loss: Callable[[Any, Any], Any],
    scores: Mapping[str, tuple[Callable[[Any, Any], Any], str]] | None = None,
) -> None:
    """Add a `DATA.PROBLEM`. `loss(outputs, targets)` is what training minimises on a batch.

    Each score is `(function, "min")` or `(function, "max")`, and sees a whole split's outputs and
    targets at once. The first ranks the models; without any, the loss does.
    """
    _check_word(name, "auto")
    found, functions = [], {LOSS: loss}
    for score, entry in (scores or {}).items():
        if not (isinstance(entry, tuple | list) and len(entry) == 2 and entry[1] in ("min", "max")):
            raise InputError(f'the score {score} needs its direction: (function, "min" or "max")')
        _check_word(score)
        _check_function(score, entry[0])
        _check_is_free(score, MEASURES)
        found.append(Score(score, score, lower_is_better=entry[1] == "min", form=ANY_SIZE))
        functions[score] = entry[0]
    lead = found or [Score(LOSS, "loss", form=ANY_SIZE)]
    _register("problem", name, loss, Scoring(tuple(lead), functions=functions))


@public
def register_optimizer(name: str, make: Callable[[Any, Any], Any], *, like: str = "adamw") -> None:
    """Add an `OPTIM.OPTIMIZER`. `make(groups, optim)` gives a torch optimiser.

    The parameter groups have their `lr` and `weight_decay`, and `optim` is `config.optim`. Under
    `mup`, rates scale with width as those of `like`: `adamw` or `sgd`.
    """
    if like not in ("adamw", "sgd"):
        raise InputError(f"like must be adamw or sgd, not {like!r}")
    _register("optimizer", name, make, OptimizerKind(like, make))


def _register(kind: str, name: str, function: object, entry: object) -> None:
    """One's own name may be registered again, as a notebook's cell does when it is rerun."""
    _check_function(name, function)
    for taken in TABLES[kind]:
        if plain_name(taken) == plain_name(name) and (taken != name or (kind, name) in _BUILT_IN):
            raise InputError(f"the name {taken} is taken; register {name} under another")
    TABLES[kind][name] = entry
    if not IMPORTING:  # Every process imports the plugins itself.
        REGISTERED.add((kind, name))


def _check_function(name: str, function: object) -> None:
    if not callable(function):
        raise InputError(f"{name} needs a function, not a {type(function).__name__}")


def _check_word(name: str, *taken: str) -> None:
    if not re.fullmatch(r"[a-z][a-z\d_]*", name) or plain_name(name) in map(plain_name, taken):
        others = f", and none of {', '.join(taken)}" if taken else ""
        raise InputError(f"{name!r} must be of small letters, digits and _{others}")


def _check_is_free(name: str, others: Container[str]) -> None:
    """Costs and scores stand side by side in `result.json`."""
    if (
        name in _OF_A_RESULT
        or name in others
        or re.match("(test|val|ema|train|trial|total)_", name)
    ):
        raise InputError(f"results use the name {name} for something else; take another")
