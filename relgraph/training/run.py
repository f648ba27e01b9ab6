"""One run: it builds the model, resumes it, and hands the loop its evaluation and its sinks."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.common.problems import LOSS, VAL_LOSS, scoring_record
from relgraph.config.schema import KEYS, Length, flatten
from relgraph.config.space import in_words
from relgraph.datasets.dataset import Dataset
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.build import build_model
from relgraph.fitting.fitted import Fit, describe_fit, fit_record, graph_facts, train_flops
from relgraph.fitting.specs import layers_of
from relgraph.loaders.batches import EvalBatches
from relgraph.loaders.loader import Data
from relgraph.models.structures import MOVE_PERIOD, moving_share
from relgraph.nn.backends import BACKENDS, fallback_note
from relgraph.nn.backends.base import Workload
from relgraph.nn.modes import tf32_operators
from relgraph.nn.structured import moving_layers
from relgraph.nn.wired import WiredLayer
from relgraph.runs.finding import note_on_similar_run
from relgraph.runs.folder import RunFolder, read_json, write_json
from relgraph.runs.identity import RunSpec, tuned_values
from relgraph.runs.record import Result, write_description
from relgraph.runs.weights import InitialWeights
from relgraph.training.checkpoints import Checkpoints
from relgraph.training.criteria import Objective, criterion_of, tallies, update_norm_statistics
from relgraph.training.learner import Learner
from relgraph.training.loop import Diverged, Loop, Periods, Progress, Sink, evaluations
from relgraph.training.pictures import Pictures
from relgraph.training.ranks import World
from relgraph.training.runtime import Turns, hardware, versions
from relgraph.training.sinks import (
    BestWeights,
    Callback,
    CallbackSink,
    Console,
    MetricsFile,
    TensorBoard,
)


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


log = logging.getLogger(__name__)


class Run:
    """One seed of a fitted model, on every rank, in a folder that the caller has locked."""

    def __init__(
        self,
        spec: RunSpec,
        folder: RunFolder,
        dataset: Dataset,
        data: Data,
        weights: InitialWeights | None,
        objective: Objective | None,
        world: World,
    ) -> None:
        self.spec, self.data, self.world = spec, data, world
        self.config = config = spec.fit.given
        model = build_model(spec.fit, spec.seed)
        if weights:
            model.load_state_dict(weights.state, strict=False)
        device, self.criterion = (
            data.train.device,
            criterion_of(spec.fit.data.problem, data.normalization),
        )
        objective = objective or self.criterion.objective(config.train)
        self.learner = Learner(model.to(device), config.optim, config.train, world, objective)
        self.recorder = Recorder(spec, folder, dataset, data, weights, self.learner, world.size)
        steps = self.recorder.length.steps
        if moving_layers(model) and not moving_share(MOVE_PERIOD, steps):
            log.warning("in only %d steps, %s moves no weight", steps, config.model.structure)
        self._tallies: dict[str, Tensor] = {}
        """The latest test's row for each example, by the prefix of the model's scores."""

    def train(self, callback: Callback | None, out_of_time: Callable[[], bool]) -> Turns[Result]:
        progress, train = self._resume(), self.config.train
        last_epoch = progress.epochs_done + (train.stop_after_epochs or float("inf"))
        user = CallbackSink(callback, self.spec.seed, self.learner.model)

        def wants_pause(progress: Progress) -> bool:
            return user.wants_pause or progress.epochs_done >= last_epoch or out_of_time()

        with ExitStack() as stack:
            sinks = [*self.recorder.sinks(), user] if self.world.is_main else []
            for sink in sinks:
                stack.callback(sink.close)
            if self.learner.graphs:
                stack.callback(self.learner.graphs.clear)
            outcome = yield from self._outcome(self._loop(progress, sinks, wants_pause))
            examples = self._examples() if outcome["status"] == "finished" else {}
        rows, classes = self._tallies.get(""), self.recorder.dataset.classes
        if outcome["status"] == "finished" and rows is not None:
            per_class = self.criterion.per_class(rows, classes)
            outcome |= {"per_class": per_class} if per_class else {}
        return self.world.on_main(lambda: self.recorder.conclude(outcome, progress, examples))

    def rehearse(self, epochs: int) -> list[dict[str, Any]]:
        """Train the first epochs without touching the folder, and return their figures."""
        loop = self._loop(Progress(), [], lambda progress: progress.epochs_done >= epochs)
        loop.save = lambda progress: None
        loop.run()
        return loop.progress.history

    def _resume(self) -> Progress:
        state = self.world.on_main(self.recorder.begin)
        if state is None:
            return Progress()
        self.learner.load_state_dict(state)
        return Progress(**state["progress"])

    def _loop(
        self, progress: Progress, sinks: list[Sink], wants_pause: Callable[[Progress], bool]
    ) -> Loop:
        train = self.config.train
        return Loop(
            learner=self.learner,
            batches=self.data.train,
            seed=self.spec.seed,
            optim=self.config.optim,
            periods=Periods(
                log_steps=self.config.log_period,
                eval_epochs=train.eval_period,
                save_epochs=train.checkpoint_period,
                save_seconds=60 * train.checkpoint_minutes,
            ),
            evaluate=self.evaluate,
            save=lambda progress: self.world.on_main(lambda: self.recorder.save(progress)),
            wants_pause=wants_pause,
            sinks=sinks,
            progress=progress,
            world=self.world,
        )

    def _outcome(self, loop: Loop) -> Turns[dict[str, Any]]:
        try:
            status = "finished" if (yield from loop.turns()) else "paused"
        except Diverged as diverged:
            scores = self.criterion.scoring.scores
            names = [*(score.name for score in scores), LOSS] if self.data.test else []
            return {
                "status": "diverged",
                "diverged_step": diverged.step,
                "epoch": loop.progress.epochs_done,
                **dict.fromkeys(names),
            }
        return {"status": status, **evaluations(loop.progress.history)[-1]}

    def _models(self) -> dict[str, nn.Module]:
        """Return the model and any average of it, by the prefix of their scores."""
        ema = self.learner.ema
        return {"": self.learner.model} | ({"ema_": ema.model} if ema else {})

    def evaluate(self, epoch: int) -> dict[str, float]:
        """Score the model, and any average of its weights, after so many epochs."""
        each = (self._scores(model, epoch, prefix) for prefix, model in self._models().items())
        return {name: value for scores in each for name, value in scores.items()}

    def _examples(self) -> dict[str, Tensor]:
        """Return each test example's scores. A run that resumed at its end is scored again."""
        found: dict[str, Tensor] = {}
        if test := self.data.test:
            for prefix, model in self._models().items():
                if prefix not in self._tallies:
                    self._tallies[prefix] = tallies(model, test, self.criterion, self.world)
                scores = self.criterion.per_example(self._tallies[prefix])
                found |= {prefix + name: values for name, values in scores.items()}
        return found

    def _scores(self, model: nn.Module, epoch: int, prefix: str) -> dict[str, float]:
        """Give the model its own norm statistics, and score it on each held-out split."""
        bn = self.config.bn
        if bn.use_precise_stats:
            sample = self.data.train.sample(self.spec.seed, epoch, bn.num_samples_precise)
            update_norm_statistics(model, sample, self.world)
        else:
            self.world.copy_main_statistics(model)
        record, scoring = {}, self.criterion.scoring
        if self.data.test:
            self._tallies[prefix], test = self._scored(model, self.data.test)
            count = test.pop(scoring.examples)
            record = {prefix + name: value for name, value in test.items()}
            record[f"test_{scoring.examples}"] = count
        if self.data.validation:
            _, scores = self._scored(model, self.data.validation)
            record |= {prefix + s.on(validation=True): scores[s.name] for s in scoring.scores}
            record[prefix + VAL_LOSS] = scores.get(LOSS, math.nan)
        return record

    def _scored(self, model: nn.Module, split: EvalBatches) -> tuple[Tensor, dict[str, float]]:
        """Score a split on the main rank, so that all agree on what a user's function gives."""
        rows = tallies(model, split, self.criterion, self.world, self.learner.graphs)
        return rows, self.world.on_main(lambda: self.criterion.scores(rows))
