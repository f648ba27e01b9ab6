"""The folder of one run: one graph and one training seed."""

import glob
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from relgraph.common.errors import InputError
from relgraph.common.files import replacing, write_text
from relgraph.config.schema import TunedConfig
from relgraph.config.tree import dump, updated
from relgraph.fitting.fitted import Fit
from relgraph.graphs.generators import reads_file
from relgraph.graphs.graph import Graph, graphs_record
from relgraph.runs.identity import DIGEST_LENGTH, RunSpec, differences
from relgraph.runs.records import Result, read_record, read_result, write_record
from relgraph.runs.walking import MANIFEST, walk

RUN_DEPTH = 3
"""How far a run lies below its `OUT_DIR`."""
_CONFIG_HEADER = """\
# The fitted config of this run. Given to --cfg, it trains the same model; with another graph, it
# fits that to the same budget (MATCH.TARGET) from the same starting widths (FITTED).
"""


class RunBusy(InputError):
    pass


def check_writable(out_dir: str) -> None:
    """Refuse an `OUT_DIR` that could not be filled, and leave nothing behind."""
    path = Path(out_dir).absolute()
    try:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        with tempfile.TemporaryFile(dir=existing):
            pass
    except OSError as error:
        raise InputError(
            f"cannot write to OUT_DIR {out_dir} ({error.strerror}); choose another folder"
        ) from None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def graphs(self) -> Path:
        return self.path / "graph.json"

    @property
    def manifest(self) -> Path:
        return self.path / MANIFEST

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def progress(self) -> Path:
        return self.path / "progress.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def failure(self) -> Path:
        """A sweep leaves this where a run ended with an error."""
        return self.path / "failure.json"

    @property
    def pruned(self) -> Path:
        """A sweep leaves this where successive halving dropped a run."""
        return self.path / "pruned.json"

    @property
    def adoption(self) -> Path:
        """What a run of version 1 was found to be made of."""
        return self.path / "adoption.json"

    @property
    def training_sample(self) -> Path:
        return self.path / "training_sample.npy"

    @property
    def examples(self) -> Path:
        """The last evaluation's scores for each test example."""
        return self.path / "examples.npz"

    def tuning(self, repeat: int) -> Path:
        """The trials that chose a final run's recipe. Its seeds share the file."""
        return self.path.parent / f"tuning-{repeat}.json"

    @property
    def is_trial(self) -> bool:
        with suppress(InputError):
            return "TUNED.TRIAL" in self.read_manifest()["settings"]
        return False

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def best_checkpoint(self) -> Path:
        return self.checkpoints / "best.pt"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def robustness(self) -> Path:
        return self.path / "robustness"

    @classmethod
    def all_below(cls, path: Path, depth: float = math.inf) -> Iterator["RunFolder"]:
        return (cls(folder) for folder, files in walk(path, depth) if MANIFEST in files)

    @classmethod
    def find(cls, path: str | Path) -> "RunFolder":
        """The run at this path, or the only one below it."""
        path = Path(path).expanduser()
        found = list(islice(cls.all_below(path, RUN_DEPTH), 2))
        if not found:
            raise InputError(f"{path} holds no run; give a folder with a run.json")
        if len(found) > 1:
            raise InputError(f"{path} holds several runs; name one, such as {found[0].path}")
        return found[0]

    def step_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.checkpoints.glob("step-*.pt"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The system frees the lock of a process that dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0.2)  # `is_locked` holds it for a moment.
        except Timeout:
            raise RunBusy(
                f"another process is running {self.path}; wait for it, or stop it. If none "
                "is, this file system lacks flock: delete the folder's .lock"
            ) from None
        try:
            for partial in self.path.rglob(".*.partial"):  # What a kill during a write left.
                partial.unlink()
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        try:
            if (self.path / ".lock").exists():
                with FileLock(self.path / ".lock", timeout=0):
                    pass
        except OSError as error:  # Others than Timeout mean a folder that is only to be read.
            return isinstance(error, Timeout)
        return False

    def check_belongs_to(self, settings: dict[str, Any], seed: int) -> None:
        """Refuse a folder that holds another run than this one."""
        if not self.manifest.exists():
            if self.result.exists() or self.checkpoints.exists():
                raise InputError(f"{self.manifest} is missing; restore it, or move the folder away")
            return
        stored = self.read_manifest()
        remedy = "it is left as it is; set another TASK or OUT_DIR"
        different = differences(
            {**stored["settings"], "the seed": stored["train_seed"]},
            {**settings, "the seed": seed},
        )
        if different:
            raise InputError(f"{self.path} holds another run ({different}); {remedy}")

    def read_manifest(self) -> dict[str, Any]:
        return read_record(self.manifest, ("settings", "train_seed", "data"))

    def read_graphs(self) -> tuple[Graph, ...]:
        return tuple(Graph.from_edges(**g) for g in read_record(self.graphs, ("graphs",))["graphs"])

    def neighbour(self, run: RunSpec) -> str | None:
        """Words for the latest run of this graph and seed that had other settings, if any."""
        models = glob.escape(self.path.parent.name[:-DIGEST_LENGTH]) + "?" * DIGEST_LENGTH
        others = self.path.parents[1].glob(f"{models}/{self.path.name}/{self.manifest.name}")
        latest = max(set(others) - {self.manifest}, key=os.path.getmtime, default=None)
        if latest is None:
            return None
        try:
            different = differences(
                RunFolder(latest.parent).read_manifest()["settings"], run.settings
            )
        except InputError:
            return None
        return (
            f"this is a new run; {latest.parent} stays as it is ({different}). "
            "TRAIN.WEIGHTS can start a run from another's weights"
        )

    def finished(self) -> Result | None:
        return read_result(self.result) if self.result.exists() else None

    def describe(self, run: RunSpec, inputs: dict[str, Any]) -> None:
        """Write the files that say what the run is."""
        fit, seed = run.fit, run.seed
        for outdated in (self.failure, self.pruned):
            outdated.unlink(missing_ok=True)
        paths = {
            "DATA.ROOT": fit.given.data.root,
            "TRAIN.WEIGHTS": fit.given.train.weights,
            "DISTILL.TEACHER": fit.given.distill.teacher,
            "ROBUSTNESS.ROOT": fit.given.robustness.root,
        }
        own_values = {
            "RGRAPH.SEED_TRAIN_START": seed,
            "RGRAPH.SEED_TRAIN_END": seed + 1,
            "OUT_DIR": str(Path(fit.given.out_dir).absolute()),
            **{name: str(Path(path).absolute()) for name, path in paths.items() if path},
            "LOG_DEST": "stdout",
            "LABEL": "",
            "TUNED.SEAL": run.seal if fit.given.tuned != TunedConfig() else "",
            "TRAIN.STOP_AFTER_EPOCHS": 0,
            "TRAIN.STOP_AFTER_MINUTES": 0.0,
        }
        if fit.graphs and reads_file(fit.given.rgraph.message_type):
            own_values["RGRAPH.FILE"] = self._keep_graph_file(fit)
        write_text(self.config, _CONFIG_HEADER + dump(updated(fit.config, own_values)))
        write_record(self.graphs, graphs_record(fit.graphs))
        if run.is_in_former_folder:
            write_record(self.adoption, {"contents": dict(run.contents), "tried": []})
        write_record(self.manifest, {**run.identity, **inputs})
        if fit.given.rgraph.save_graph:
            self._export_graphs(fit)

    def _keep_graph_file(self, fit: Fit) -> str:
        """Copy it, as the original may change. Returns the copy's relative path."""
        if not fit.graph_file:  # The graph was a Python object.
            return self.graphs.name
        copy = self.path / "input" / Path(fit.given.rgraph.file or self.graphs).name
        copy.parent.mkdir(exist_ok=True)
        with replacing(copy) as stream:
            stream.write(fit.graph_file)
        return copy.relative_to(self.path).as_posix()

    def _export_graphs(self, fit: Fit) -> None:
        import networkx as nx

        from relgraph.graphs.drawing import draw_graph

        for block, graph in enumerate(fit.graphs, start=1):
            stem = "graph" if len(fit.graphs) == 1 else f"graph-block{block}"
            nx.write_graphml(graph.to_networkx(), self.path / f"{stem}.graphml")
            draw_graph(graph).savefig(self.path / f"{stem}.png")
