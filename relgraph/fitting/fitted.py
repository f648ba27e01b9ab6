"""A model fitted to its budget."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.text import counted
from relgraph.config.length import Length
from relgraph.config.schema import Config
from relgraph.config.tree import updated
from relgraph.config.variants import Variant
from relgraph.fitting.registrations import Registrations
from relgraph.fitting.specs import DataSpec, base_spec
from relgraph.graphs.graph import Graph
from relgraph.models.cost import MEASURES, METRICS, Cost
from relgraph.models.plans import ModelSpec
from relgraph.models.structures import (
    MOVE_PERIOD,
    Sparse,
    Structure,
    moving_share,
    named_structure,
    wired_by,
)

MAX_GAP = 0.05
"""Costs that differ by more are not called equal."""


class Budget(NamedTuple):
    amounts: Mapping[str, int]
    """By metric: one, or `flops` and `params` in that order."""
    origin: str


def metrics_of(metric: str) -> tuple[str, ...]:
    return ("flops", "params") if metric == "both" else (metric,)


def in_words(amounts: Mapping[str, int]) -> str:
    return " and ".join(
        f"{amount / 1e6:.4g} ms"
        if metric == "latency"
        else f"{amount:,} {(METRICS.get(metric) or MEASURES[metric]).unit}"
        for metric, amount in amounts.items()
    )


def measured_batch(config: Config) -> int:
    """Return the batch size at which latency and memory are measured."""
    return config.measure.batch_size or config.train.batch_size // max(1, config.num_gpus)


class Conditions(NamedTuple):
    """Only costs with the same ones are ever compared."""

    device: str
    device_name: str
    threads: int
    backend: str
    precision: str
    batch_size: int

    def suit(self, config: Config) -> bool:
        """Whether these have the batch, and any number of threads, that a config asks for."""
        is_same_batch = self.batch_size == measured_batch(config)
        return is_same_batch and config.measure.threads in (0, self.threads)

    def __str__(self) -> str:
        return (
            f"a batch of {self.batch_size} on {self.device} ({self.device_name}), "
            f"{counted(self.threads, 'thread')}, {self.precision}, back end {self.backend}"
        )


class Measurement(NamedTuple):
    value: int
    noise: float
    """The 95% margin of its ratio to the reference model's, relative to that ratio."""
    conditions: Conditions
    fit: str = ""
    """A digest of what was asked of the fit."""

    def record(self) -> dict[str, Any]:
        return {
            "value": self.value,
            "noise": self.noise,
            **self.conditions._asdict(),
            "fit": self.fit,
        }

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Measurement":
        conditions = Conditions(*(record[name] for name in Conditions._fields))
        return cls(record["value"], record["noise"], conditions, record["fit"])


def measurement_in(text: str) -> Measurement | None:
    """From a run's `FITTED.MEASURED`."""
    try:
        return Measurement.of(json.loads(text)) if text else None
    except (ValueError, KeyError, TypeError):
        raise InputError("FITTED.MEASURED is damaged; remove it, to measure anew") from None


@dataclass(frozen=True, repr=False)
class Fit:
    """The outcome of `fit`: all that is needed to build and train one model.

    Its properties, `graphs` and `method` are public; the other fields may change.
    """

    given: Config
    data: DataSpec
    start: ModelSpec
    model: ModelSpec
    budget: Budget
    cost: Cost
    graphs: tuple[Graph, ...]
    """Empty for a dense model; one for each block under `KEEP_GRAPH: false`; otherwise one."""
    variant: Variant
    """The contender that was fitted, with its name and role."""
    method: str = "none"
    """The search that gave the widths: `stepwise`, `tight`, `tilt`, `scale` or `none`."""
    graph_file: bytes = b""
    """As it was when the graph was read from it."""
    registrations: Registrations | None = None
    """What another process needs in order to train it."""
    measurement: Measurement | None = None
    """Of the cost that is matched, if that is measured."""

    @property
    def dim_list(self) -> tuple[int, ...]:
        return self.model.widths

    @property
    def dim_first(self) -> int:
        return self.model.stem

    @property
    def flops(self) -> int:
        return self.cost["flops"]

    @property
    def params(self) -> int:
        return self.cost["params"]

    @property
    def dense_flops(self) -> int:
        """FLOPs with the dead weights counted too."""
        return self.cost["dense_flops"]

    @property
    def acts(self) -> int:
        return self.cost["acts"]

    @property
    def target(self) -> int:
        """The budget; in FLOPs where both metrics are matched."""
        return next(iter(self.budget.amounts.values()))

    @property
    def gap(self) -> float:
        """The cost's signed distance from `target`, relative to it."""
        return next(iter(gaps(self).values()))

    @cached_property
    def config(self) -> Config:
        """The config with the fitted widths, which remembers the starting widths and the budget."""
        both = len(self.budget.amounts) > 1
        values = {
            "RGRAPH.ENABLED": bool(self.graphs),
            "RGRAPH.DIM_LIST": self.dim_list,
            "RGRAPH.DIM_FIRST": self.dim_first,
            "MATCH.TARGET": self.target,
            "MATCH.TARGET_PARAMS": self.budget.amounts["params"] if both else 0,
            "MATCH.BASELINE": "",
            "FITTED.FROM_DIM_LIST": self.start.widths,
            "FITTED.FROM_DIM_FIRST": self.start.stem,
            "FITTED.TO_DIM_LIST": self.dim_list,
            "FITTED.TO_DIM_FIRST": self.dim_first,
            "FITTED.MEASURED": json.dumps(self.measurement.record()) if self.measurement else "",
        }
        if base := base_spec(self.given, self.start):
            values |= {"MODEL.BASE_DIM_LIST": base.widths, "MODEL.BASE_DIM_FIRST": base.stem}
        return updated(self.given, values)

    def __repr__(self) -> str:
        return (
            f"<Fit {self.model.family} {list(self.dim_list)}: {self.flops:,} FLOPs, "
            f"{self.params:,} parameters, gap {self.gap:+.3%}>"
        )


def gaps(fit: Fit) -> dict[str, float]:
    """The gap in each metric that has a budget."""
    amounts = fit.budget.amounts.items()
    return {metric: (fit.cost[metric] - amount) / amount for metric, amount in amounts}


def mask_seed(fit: Fit) -> int | None:
    """Return the seed of the random masks that stand in for the graph's in a `mask` control."""
    return fit.given.rgraph.seed_graph if fit.variant.role == "mask" else None


def structure_of(fit: Fit) -> Structure:
    name = fit.given.model.structure
    return named_structure(name) if name else wired_by(fit.graphs, mask_seed(fit))


def train_flops(fit: Fit, steps_per_epoch: int, steps: int) -> int:
    """Of the first so many steps: a forward pass, and twice that backwards."""
    structure, batch = structure_of(fit), fit.given.train.batch_size
    moves, all_steps = 0, Length(fit.given.optim, steps_per_epoch).steps
    if isinstance(structure, Sparse) and structure.growth == "gradient":
        moves = sum(moving_share(s, all_steps) > 0 for s in range(0, steps + 1, MOVE_PERIOD))
    return (
        batch * fit.model.tokens * (3 * steps * fit.flops + moves * (fit.dense_flops - fit.flops))
    )


def fit_record(fit: Fit) -> dict[str, Any]:
    """The fields that `fit --json` and a run's result share."""
    record = {
        "graph": fit.variant.name,
        "dim_list": list(fit.dim_list),
        "dim_first": fit.dim_first,
        **fit.cost,
        "metric": fit.given.match.metric,
        "method": fit.method,
        "target": fit.target,
        "gap": fit.gap,
    }
    if structure := fit.given.model.structure:
        record["structure"] = structure
    if fit.measurement:
        record["measured"] = {
            "noise": fit.measurement.noise,
            **fit.measurement.conditions._asdict(),
        }
    if fit.variant.control_of:
        record |= {"control": fit.variant.role, "control_of": fit.variant.control_of}
    if len(fit.budget.amounts) > 1:
        record |= {"target_params": fit.budget.amounts["params"], "gap_params": gaps(fit)["params"]}
    return record
