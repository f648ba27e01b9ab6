"""A run as its folder records it. Opening one needs neither its data nor a new fit."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.problems import form_in
from relgraph.config.loading import load_config
from relgraph.config.schema import Config
from relgraph.config.tree import KEYS, flatten
from relgraph.datasets.dataset import Dataset, Normalization
from relgraph.fitting.fitted import Budget, Fit, measurement_in
from relgraph.fitting.specs import (
    DataSpec,
    forget_users_layers,
    layers_of,
    model_spec,
    starting_spec,
)
from relgraph.models.cost import count_cost
from relgraph.models.nodes import ImageShape
from relgraph.models.structures import named_structure, wired_by
from relgraph.runs.contents import contents_in, model_contents, stored_contents
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec, differences
from relgraph.runs.states import State, state_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    fit: Fit
    identity: dict[str, Any]
    classes: tuple[str, ...]
    normalization: Normalization
    data_digest: str
    trained_on_bytes: bool
    contents: Mapping[str, str]
    encoding: Mapping[str, Any] | None = None
    """Of a table."""

    def had_images(self, dataset: Dataset) -> bool:
        all_files = self.contents.get("all_files", dataset.full_digest)
        return (dataset.digest, dataset.full_digest) == (self.data_digest, all_files)

    def check_code(self, *, must_be_same: bool) -> None:
        """Another version of torch may compute the same model with other operators."""
        stored, fit = self.contents.get("fitted_model"), self.fit
        if stored and stored != model_contents(fit).get("fitted_model"):
            code = " or ".join(filter(None, (fit.model.family, fit.given.model.structure)))
            change = f"the code of {code} changed after {self.folder.path} trained"
            result = self.folder.finished()
            torch = result.record["versions"]["torch"] if result else ""
            if must_be_same and torch.startswith(version("torch")):
                raise InputError(f"{change}; restore it, or train again")
            log.warning("%s, or torch did; if its outputs did too, these are wrong", change)


def open_run(path: str | Path) -> StoredRun:
    folder = RunFolder.find(path)
    manifest = folder.read_manifest()
    settings, data = manifest["settings"], manifest["data"]
    try:
        config = load_config(folder.config)
    except InputError as error:
        raise InputError(
            f"{error}. What a run names must be registered first, as RELGRAPH_PLUGINS does"
        ) from None
    graphs = folder.read_graphs()

    image = ImageShape(settings["DATA.CHANNELS"], *settings["TRAIN.IM_SIZE"])
    data_spec = DataSpec(
        config.train.dataset,
        image,
        len(data["classes"]),
        settings["DATA.AUGMENT"],
        form_in(data),
        config.tuned.holdout,
    )
    model, start = model_spec(config, data_spec), starting_spec(config, data_spec)
    if bool(config.rgraph.enabled) != bool(graphs):
        raise InputError(
            f"{folder.config} and {folder.graphs} disagree on whether there is a graph"
        )
    # A user's model may have changed since, and so may the count of its operators.
    forget_users_layers(model.family)
    structure = wired_by(graphs) if graphs else named_structure(config.model.structure)
    cost = {**count_cost(layers_of(model), structure)}
    cost |= {name: settings[name] for name in ("flops", "params")}
    cost |= {config.match.metric: settings["cost"]} if "cost" in settings else {}
    budget = Budget(settings["budget"], "the run's")
    fit = Fit(config, data_spec, start, model, budget, cost, graphs, "none")
    fit = replace(fit, measurement=measurement_in(config.fitted.measured))
    digests = (settings.get(name, "") for name in ("data", "TRAIN.WEIGHTS", "DISTILL.TEACHER"))
    run = RunSpec(fit, manifest["train_seed"], *digests)
    validation = settings.get("validation", "")
    run = replace(run, contents=contents_in(settings), validation_digest=validation)
    if different := differences(settings, run.settings):
        raise InputError(
            f"the config or graph in {folder.path} was edited after training; against "
            f"{folder.manifest.name}, {different}. Undo that, and edit a copy instead"
        )
    of_the_target = {name: data[name] for name in ("target_mean", "target_std") if name in data}
    normalization = Normalization(tuple(data["mean"]), tuple(data["std"]), **of_the_target)
    return StoredRun(
        folder,
        fit,
        run.identity,
        tuple(data["classes"]),
        normalization,
        settings["data"],
        data["dtype"] == "uint8",
        stored_contents(folder, manifest),
        data.get("encoding"),
    )


def overridden(stored: Config, overrides: Sequence[str], allowed: tuple[str, ...] = ()) -> Config:
    """The device that trained the run says nothing about this machine."""
    config = load_config(stored, ["DEVICE", "auto", *overrides])
    before = flatten(stored)
    for name, value in flatten(config).items():
        if value != before[name] and KEYS[name].rules.scientific and name not in allowed:
            raise InputError(
                f"{name} cannot change after training; evaluation takes "
                + ", ".join(("DATA.ROOT", "DEVICE", "TEST.BATCH_SIZE", *allowed))
            )
    return config


def finished_runs(path: Path) -> list[RunFolder]:
    """Without trials, which are never tested."""
    folders = [folder for folder in RunFolder.all_below(path) if not folder.is_trial]
    finished = [folder for folder in folders if state_of(folder)[0] is State.FINISHED]
    if not finished:
        raise InputError(f"{path} holds no finished run; trials do not count")
    if len(finished) < len(folders):
        log.warning("%d run(s) did not finish, and are left out", len(folders) - len(finished))
    return finished
