"""All that a run reads from its folder and writes to it. Only the main rank uses this."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.common.problems import scoring_record
from relgraph.config.schema import KEYS, Length, flatten
from relgraph.config.space import in_words
from relgraph.datasets.dataset import Dataset
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.fitted import Fit, describe_fit, fit_record, graph_facts, train_flops
from relgraph.fitting.specs import layers_of
from relgraph.loaders.loader import Data
from relgraph.nn.backends import BACKENDS, fallback_note
from relgraph.nn.backends.base import Workload
from relgraph.nn.modes import tf32_operators
from relgraph.nn.wired import WiredLayer
from relgraph.runs.finding import note_on_similar_run
from relgraph.runs.folder import RunFolder, read_json, write_json
from relgraph.runs.identity import RunSpec, tuned_values
from relgraph.runs.record import Result, write_description
from relgraph.runs.weights import InitialWeights
from relgraph.training.checkpoints import Checkpoints
from relgraph.training.learner import Learner
from relgraph.training.loop import Progress, Sink
from relgraph.training.pictures import Pictures
from relgraph.training.runtime import hardware, versions
from relgraph.training.sinks import BestWeights, Console, MetricsFile, TensorBoard


class Recorder:
    """Writes a run's description, checkpoints and result, and tells the user how it goes."""

    def __init__(
        self,
        spec: RunSpec,
        folder: RunFolder,
        dataset: Dataset,
        data: Data,
        weights: InitialWeights | None,
        learner: Learner,
        ranks: int,
    ) -> None:
        self.spec, self.dataset, self.data = spec, dataset, data
        self.weights, self.learner = weights, learner
        self.config = config = spec.fit.given
        self.folder = folder
        self.checkpoints = Checkpoints(folder, spec.settings, spec.seed)
        self.scoring, self.length = (
            spec.fit.data.problem.scoring,
            Length(config.optim, len(data.train)),
        )
        self.best = BestWeights(
            self.checkpoints, learner, self.scoring, data.validation is not None
        )
        name, quiet = f"seed {spec.seed}", config.log_dest == "file"
        self.console = Console(self.folder, name, self.length, self.scoring, quiet)
        self.hardware = hardware(learner.device, ranks) | _numerics(learner)
        self.backends = _backends(learner, spec.fit, ranks)
        self.notes: list[str] = []

    def begin(self) -> dict[str, Any] | None:
        """Describe the run, in its folder and to the user. Returns the state to resume from."""
        if self.folder.step_checkpoints() and not self.config.train.auto_resume:
            raise InputError(
                f"{self.folder.path} holds an unfinished run and TRAIN.AUTO_RESUME is false; "
                "set it true to go on, or delete the folder to start over"
            )
        state = self.checkpoints.latest()
        data_record = {
            "origin": self.dataset.origin,
            "dtype": "uint8"
            if self.dataset.train.on_disk
            else str(self.dataset.train.inputs.dtype),
            "classes": self.dataset.classes,
            **self.data.normalization.record(),
            "form": self.spec.fit.data.problem._asdict(),
            **({"encoding": self.dataset.encoding} if self.dataset.encoding else {}),
            **scoring_record(self.spec.fit.data.problem),
            "notes": self.data.notes,
        }
        write_description(self.spec, self.folder, data_record)
        if SOURCES[self.spec.fit.data.name].inspect:  # A public set can be found again.
            with replacing(self.folder.training_sample) as file:
                np.save(file, self.dataset.training_sample)
        self.console.say(describe_fit(self.spec.fit), aloud=False)
        self.console.say(self._introduction())
        if self.backends and (
            note := fallback_note(self.config.rgraph.backend, self.hardware["device"])
        ):
            self.console.say(f"note: {note}")
        if state:
            self._note_resumption(state)
        elif self.weights:
            skipped = "".join(f"\n  skipped {layer}" for layer in self.weights.skipped)
            self.console.say(f"starting from the weights in {self.weights.path}{skipped}")
        elif not self.console.quiet and (note := note_on_similar_run(self.folder, self.spec)):
            self.console.say(note)
        return state

    def _introduction(self) -> str:
        machine = "{device} ({device_name}), {precision}".format(**self.hardware)
        if self.learner.graphs:
            machine += ", CUDA graphs"
        ranks = f", {self.hardware['ranks']} ranks" if self.hardware["ranks"] > 1 else ""
        layers = f"; wired layers: {self._backends_in_words()}" if self.backends else ""
        data = self.spec.fit.data
        splits = {"validation": self.data.validation, "held-out": self.data.test}
        sizes = [f"{self.data.train.examples:,} training"]
        sizes += [f"{split.examples:,} {name}" for name, split in splits.items() if split]
        return (
            f"\nseed {self.spec.seed} on {machine}{ranks}{layers}\n"
            f"{', '.join(sizes[:-1])} and {sizes[-1]} "
            f"{data.problem.batch_noun} from {self.dataset.origin}; augmentation: {data.augment}"
        )

    def _backends_in_words(self) -> str:
        return ", ".join(f"{n} {name}" for name, n in Counter(self.backends.values()).items())

    def _note_resumption(self, state: dict[str, Any]) -> None:
        position = self._position(Progress(**state["progress"]))
        self.console.say(f"resuming {position}")
        self.notes = list(state["notes"])
        before, now = state["environment"], self._environment()
        changes = [
            f"{key} {before[key]} -> {v}" for key, v in now.items() if before.get(key, v) != v
        ]
        if changes:
            self.notes.append(f"resumed {position} with a change: {', '.join(changes)}")
            self.console.say(f"note: {self.notes[-1]}")

    def _environment(self) -> dict[str, Any]:
        """Return what can change a result's rounding but is no part of its identity."""
        kernels = {
            "channels_last": self.learner.channels_last,
            "compile": self.config.train.compile,
        }
        return {**self.hardware, **kernels, "backends": self._backends_in_words(), **versions()}

    def _position(self, progress: Progress) -> str:
        if self.config.optim.max_steps:
            return f"after step {progress.steps_done(self.length)}"
        steps = f" and {len(progress.losses)} step(s)" if progress.losses else ""
        return f"after epoch {progress.epochs_done}{steps}"

    def sinks(self) -> list[Sink]:
        # A tuned run that has no validation data chooses nothing on its test data.
        chooses = self.data.validation or not self.spec.tuning.procedure
        sinks = [MetricsFile(self.folder.metrics), *([self.best] if chooses else []), self.console]
        if self.config.tensorboard:
            costs = {"flops": self.spec.fit.flops, "params": self.spec.fit.params}
            named = _hyperparameters(self.spec)
            board = TensorBoard(self.folder.tensorboard, self.scoring, costs, *named)
            sinks += [Pictures(board, self.spec, self.data, self.learner.model), board]
        return sinks

    def save(self, progress: Progress) -> None:
        state = {
            **self.learner.state_dict(),
            "progress": asdict(progress),
            "environment": self._environment(),
            "notes": self.notes,
        }
        self.checkpoints.save(progress.steps_done(self.length), state)

    def conclude(
        self, outcome: dict[str, Any], progress: Progress, examples: dict[str, torch.Tensor]
    ) -> Result:
        fit, best, tuned = self.spec.fit, self.best.record, self.spec.tuning
        values, steps = tuned_values(self.spec.settings), len(self.data.train)
        graph = graph_facts(fit.graphs, flatten(self.config))
        if examples:
            arrays: dict[str, Any] = {name: values.numpy() for name, values in examples.items()}
            with replacing(self.folder.examples) as file:
                np.savez_compressed(file, **arrays)
        record = {
            **outcome,
            **scoring_record(fit.data.problem),
            **({"trial": tuned.trial} if tuned.trial else {}),
            **({"tuned": values, "repeat": tuned.repeat} if values else {}),
            "task": self.spec.task,
            "train_seed": self.spec.seed,
            **fit_record(fit),
            **{name: graph[name] for name in ("clustering", "path_length")},
            "total_train_seconds": sum(epoch["train_seconds"] for epoch in progress.history),
            "train_flops": train_flops(fit, steps, progress.steps_done(self.length)),
            "best": best and {"chosen_by": self.best.measure, **best},
            "initial_weights": self.weights and self.weights.record(),
            "notes": [*self.data.notes, *self.notes],
            "versions": versions(),
            "hardware": self.hardware,
            "backends": self.backends,
        }
        if outcome["status"] == "paused":
            self.console.say(f"saved {self._position(progress)}; the same command goes on")
            return Result.of(self.folder, record)
        if outcome["status"] == "diverged":
            self.console.say(
                f"diverged at step {outcome['diverged_step']}; try a lower OPTIM.BASE_LR, "
                "OPTIM.WARMUP_EPOCHS or OPTIM.CLIP_GRAD_NORM"
            )
        write_json(self.folder.result, record)
        self.checkpoints.keep_latest(1)
        return Result.of(self.folder, read_json(self.folder.result, ()))


def _numerics(learner: Learner) -> dict[str, Any]:
    """Return the precision and modes that are really used, whatever the keys ask for."""
    tf32 = tf32_operators(learner.model, learner.device)
    precision = str(learner.precision or ("tf32" if tf32 else "float32"))
    return {
        "precision": precision.removeprefix("torch."),
        "tf32": tf32,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cuda_graphs": learner.graphs is not None,
    }


def _backends(learner: Learner, fit: Fit, ranks: int) -> dict[str, str]:
    """Return the back end on which each wired layer trains."""
    batch, chosen = learner.train.batch_size // ranks // learner.train.accumulate, {}
    device, dtype = learner.device.type, learner.precision or torch.float32
    modules = dict(learner.model.named_modules())
    for layer in layers_of(fit.model):
        if isinstance(module := modules.get(layer.name), WiredLayer):
            backend = module.backend_for(Workload(batch, layer.positions, device, dtype))
            variant = BACKENDS[backend].variant()
            chosen[layer.name] = f"{backend} ({variant})" if variant else backend
    return chosen


def _hyperparameters(run: RunSpec) -> tuple[str, dict[str, Any]]:
    """Return the name and columns of a model's row in TensorBoard. Its seeds share the name."""
    fit, optim = run.fit, run.fit.given.optim
    recipe = {"OPTIM.BASE_LR": optim.base_lr, "OPTIM.WEIGHT_DECAY": optim.weight_decay}
    name = fit.given.label or f"{run.task} {fit.variant.name} {in_words(recipe)}"
    keys = {key: value for key, value in run.settings.items() if key in KEYS}
    columns = {"graph": fit.variant.name, "budget": fit.target, **recipe, **keys}
    plain = {n: v if isinstance(v, int | float) else str(v) for n, v in columns.items()}
    return f"{name} #{run.digest[:4]}", plain
