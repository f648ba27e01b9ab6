"""Fits widths to a cost that only the built model shows.

What is measured is stored in `OUT_DIR`, so that the same command gives the same runs again.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from relgraph.common.errors import InputError
from relgraph.config.schema import Config
from relgraph.fitting.fitted import Fit, Measurement, mask_seed, measurement_in
from relgraph.fitting.registrations import holding_code
from relgraph.fitting.searches import Found, Widths, WidthSearch
from relgraph.fitting.specs import layers_of
from relgraph.inference.measuring import (
    Subject,
    conditions_of,
    in_turns,
    measuring,
)
from relgraph.models.cost import MEASURES
from relgraph.runs import migrate
from relgraph.runs.folder import check_writable, read_json, write_json
from relgraph.runs.identity import digest_of, model_contents

log = logging.getLogger(__name__)

FOLDER = "measured"
QUICK, CAREFUL = (0.3, 2), (2.0, 7)
"""Seconds, and builds."""
ATTEMPTS = 4
FLAT = 0.85
NOISY_TOLERANCE = 0.05
MAX_NUMBERS = 500_000_000
"""Weights and a batch's activations, in a model that is built only to be measured."""


class MeasuredCost:
    """Every model is measured beside one reference, whose own cost is measured once."""

    def __init__(self, config: Config, reference: Fit) -> None:
        self.config, self.reference, self.name = config, reference, config.match.metric
        self.measure, self.conditions = MEASURES[self.name], conditions_of(config)
        least = NOISY_TOLERANCE if self.measure.is_noisy else 0
        self.tolerance = max(config.match.tolerance, least)

    @cached_property
    def of_the_reference(self) -> int:
        def measured() -> dict[str, Any]:
            found = in_turns(lambda: [self._subject(self._reference)], self.name, *CAREFUL)
            return {"value": round(found.first)}

        return int(self._stored(_described(self.reference), measured)["value"])

    def fit(
        self, at: Callable[[Widths], Fit], start: Widths, search: WidthSearch | None
    ) -> tuple[Found, Measurement]:
        """`at` gives the model of some widths. Without a `search`, that of `start` is measured."""
        first, match = at(start), self.config.match
        asked = [
            _described(first),
            dict(first.budget.amounts),
            search and [search.steps, search.upper, match.tolerance, match.nearest],
        ]
        saved, fitted = measurement_in(self.config.fitted.measured), self.config.fitted
        # A run's config trains the same model on any machine, unless it asks for another batch.
        if saved and saved.conditions.suit(self.config) and saved.fit == digest_of(asked):
            widths = (*fitted.to_dim_list, fitted.to_dim_first)[: len(start)]
            return Found(widths, "scale" if search else "none", True), saved
        nominal = self.of_the_reference

        def measured() -> dict[str, Any]:
            found, value, noise = self._search(at, start, search, first.target, nominal)
            measurement = Measurement(value, noise, self.conditions, digest_of(asked))
            return {"value": measurement.record(), **found._asdict()}

        record = self._stored(asked, measured)
        found = Found(tuple(record["widths"]), record["method"], record["met"])
        return found, Measurement.of(record["value"])

    def _search(
        self,
        at: Callable[[Widths], Fit],
        start: Widths,
        search: WidthSearch | None,
        budget: int,
        nominal: int,
    ) -> tuple[Found, int, float]:
        """The best of many noisy figures is flattered, so a fresh one decides."""
        quick = cache(lambda widths: self._of(at(widths), nominal, QUICK))
        careful: dict[Widths, tuple[int, float]] = {}

        def cost(widths: Widths) -> int:
            return (careful.get(widths) or quick(widths))[0]

        if search and not self.measure.is_noisy:
            found = search.measured(cost, budget, self.tolerance, is_noisy=False)
            return found, *quick(found.widths)
        for _ in range(ATTEMPTS if search else 1):
            widths = search.measured(cost, budget, self.tolerance, True).widths if search else start
            if widths not in careful and (not search or search.allows(widths)):
                careful[widths] = self._of(at(widths), nominal, CAREFUL)
            if abs(careful.get(widths, (0,))[0] / budget - 1) <= self.tolerance / 2:
                break
        best = min(careful, key=lambda each: abs(careful[each][0] - budget), default=widths)
        value, noise = careful.get(best, (0, 0))
        if search and value and not self._is_reference(at(best)) and _is_flat(cost, search, best):
            log.warning(
                "the %s of %s %s hardly depends on its widths, so these are arbitrary; raise "
                "MEASURE.BATCH_SIZE",
                *(self.name, at(best).variant.name, at(best).model.family),
            )
        met = not search or abs(value / budget - 1) <= self.tolerance
        return Found(best, "scale" if search else "none", met), value, noise

    def _of(self, fit: Fit, nominal: int, effort: tuple[float, int]) -> tuple[int, float]:
        if self._is_reference(fit):
            return nominal, 0
        if not self.measure.is_noisy:
            return round(self._subject(fit).sample(self.name)), 0
        pair = self._reference, fit
        found = in_turns(lambda: list(map(self._subject, pair)), self.name, *effort)
        return round(found.ratios[1] * nominal), found.noises[1]

    def _is_reference(self, fit: Fit) -> bool:
        return fit.model == self.reference.model and not fit.model.wired

    @cached_property
    def _reference(self) -> Fit:
        """With the settings of the config that is fitted, even if it is another's model."""
        own, theirs = self.config, self.reference.given
        rgraph = replace(theirs.rgraph, backend=own.rgraph.backend)
        given = replace(theirs, train=own.train, optim=own.optim, cudnn=own.cudnn, rgraph=rgraph)
        return replace(self.reference, given=given)

    def _subject(self, fit: Fit) -> Subject:
        if not self.measure.is_measured:
            return Subject(fit, torch.device("cpu"), 1)
        weights = sum(layer.dense_weights for layer in layers_of(fit.model))
        if max(weights, fit.params) + fit.cost["acts"] * self.conditions.batch_size > max(
            MAX_NUMBERS, 4 * self.reference.cost["acts"] * self.conditions.batch_size
        ):
            raise InputError(
                f"the search for a budget in {self.name} has reached the widths "
                f"{list(fit.dim_list)}, too large to measure; lower the budget"
            )
        return Subject(fit, self._device, self.conditions.batch_size)

    def _stored(self, asked: object, measured: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The lock keeps two processes, such as a run's ranks, from measuring at once."""
        if not self.measure.is_measured:
            with torch.random.fork_rng(devices=[]):
                return measured()
        config = self.config
        step = [config.train.channels_last, config.train.accumulate, config.optim.optimizer]
        step += [bool(config.optim.ema_decay), bool(config.optim.momentum)]
        if self.conditions.device == "cuda":
            step += [config.train.tf32, config.train.deterministic, config.cudnn.benchmark]
        name = f"{self.name}-{digest_of([asked, self.conditions, step])}.json"
        if not (path := Path(config.out_dir, FOLDER, name)).exists():
            check_writable(config.out_dir)
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.parent / ".lock"), measuring(config) as self._device:
                if not path.exists():
                    write_json(path, measured())
        return read_json(path, ("value",))


def _is_flat(cost: Callable[[Widths], int], search: WidthSearch, widths: Widths) -> bool:
    """As where overheads take all the time."""
    halved = tuple(s * max(1, w // s // 2) for w, s in zip(widths, search.steps, strict=True))
    return search.allows(halved) and cost(halved) > FLAT * cost(widths)


def _described(fit: Fit) -> list[object]:
    wiring = [graph.digest for graph in fit.graphs], mask_seed(fit), fit.given.model.structure
    with holding_code(fit.given) as code:
        contents = model_contents(fit) | {f"{kind}_code": code[kind] for kind in sorted(code)}
    return [migrate.model_description(fit.model), *wiring, contents]
