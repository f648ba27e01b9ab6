"""Runs a sweep as Slurm job arrays, through submitit."""

import contextlib
import re
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from relgraph.common.errors import InputError
from relgraph.config.sweep_schema import LaunchConfig
from relgraph.runs.records import read_record, write_record
from relgraph.sweeps.progress import Display
from relgraph.sweeps.slots import MAX_GPU_THREADS
from relgraph.sweeps.work import SweepRun, mark_failed
from relgraph.training.signals import StopSignals

COMMAND_TIMEOUT_SECONDS = 60
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.5, 30
PACKED_SECONDS, MAX_PACKED_RUNS = 15 * 60, 200
DEFAULT_PARALLEL_TASKS = 256


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"Slurm's {command[0]} does not answer") from None
    if done.returncode:
        raise InputError(f"Slurm's {command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


class SlurmCluster:
    """Job states come from squeue and the run folders, as a cluster may have no sacct."""

    def __init__(self, launch: LaunchConfig, folder: Path, *, detach: bool) -> None:
        if not all(map(shutil.which, ("sbatch", "squeue", "scontrol"))):
            raise InputError("there is no Slurm here (no sbatch); use --executor local")
        self.launch, self.folder, self.detach = launch, folder, detach
        limits = re.findall(r"MaxArraySize\s*=\s*(\d+)", _ask("scontrol", "show", "config"))
        self.max_array = max(1, int(limits[0])) if limits else 1000
        self.options = _sbatch_options(launch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(self, works: Sequence[SweepRun], display: Display) -> None:
        """Runs that an earlier command submitted are waited for, not submitted again."""
        with StopSignals() as signals:
            queued = self._queued_runs()
            jobs: dict[str, list[SweepRun]] = defaultdict(list)
            for work in works:
                jobs[queued.get(_key(work), "")].append(work)
            if new := jobs.pop("", []):
                jobs |= dict(self._submit(new))
            arrays = sorted({job.partition("_")[0] for job in jobs})
            display.say(f"{len(jobs):,} Slurm task(s) in job {', '.join(arrays)}")
            if not self.detach:
                self._wait(jobs, display, signals)
            if signals.received:
                display.say("cancelling them; each saves its run, and the same command goes on")
                _ask("scancel", *arrays)

    def _queued_runs(self) -> dict[str, str]:
        """The task of each run that is in the queue."""
        alive = self._alive()
        records = (
            read_record(file, ("tasks",))["tasks"] for file in self.folder.glob("job-*.json")
        )
        return {run: job for tasks in records for job in alive & tasks.keys() for run in tasks[job]}

    def _alive(self) -> set[str]:
        return set(
            _ask("squeue", "--noheader", "--array", "--format=%i", "--name=relgraph").split()
        )

    def _submit(self, works: list[SweepRun]) -> Iterator[tuple[str, list[SweepRun]]]:
        import submitit

        from relgraph.sweeps.slurm_task import SlurmTask

        by_shape: dict[tuple[int, str], list[SweepRun]] = defaultdict(list)
        for work in works:
            by_shape[max(1, work.fit.given.num_gpus), work.fit.given.device.lower()].append(work)
        for (ranks, device), alike in by_shape.items():
            resources = self._resources(ranks, device)
            executor = submitit.SlurmExecutor(self.folder, max_num_timeout=self.launch.max_retry)
            executor.update_parameters(**resources)
            # One rank's error ends its whole task, so a task of several ranks gets one run.
            packs = list(packed(alike, 1 if ranks > 1 else self.launch.runs_per_task))
            for start in range(0, len(packs), self.max_array):
                array = packs[start : start + self.max_array]
                try:
                    jobs = executor.submit_array(
                        [SlurmTask(p, resources["cpus_per_task"]) for p in array]
                    )
                except submitit.core.utils.FailedJobError as error:
                    raise InputError(
                        f"Slurm refused the job: {' '.join(str(error).split())}"
                    ) from None
                tasks = {job.job_id: pack for job, pack in zip(jobs, array, strict=True)}
                runs = {job: list(map(_key, pack)) for job, pack in tasks.items()}
                write_record(self.folder / f"job-{jobs[0].job_id}.json", {"tasks": runs})
                yield from tasks.items()

    def _resources(self, ranks: int, device: str) -> dict[str, Any]:
        launch = self.launch
        per_node = min(ranks, launch.gpus_per_node)
        if ranks % per_node:
            raise InputError(
                f"NUM_GPUS {ranks} does not fill nodes of LAUNCH.GPUS_PER_NODE {per_node}"
            )
        partition = [f"--partition={launch.partition}"] if launch.partition else []
        has_gpus = device.startswith("cuda") or (
            device == "auto" and "gpu" in _ask("sinfo", "--noheader", "--format=%G", *partition)
        )
        threads = launch.threads or (MAX_GPU_THREADS if has_gpus else 1)
        resources = {
            "job_name": "relgraph",
            "partition": launch.partition or None,
            "time": launch.time_limit,
            "nodes": ranks // per_node,
            "ntasks_per_node": per_node,
            "cpus_per_task": threads,
            "gpus_per_node": per_node if has_gpus else None,
            "mem": f"{launch.mem_per_gpu * per_node}G" if launch.mem_per_gpu else None,
            "array_parallelism": launch.workers or DEFAULT_PARALLEL_TASKS,
            "stderr_to_stdout": True,
            "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={threads}"],
            "additional_parameters": {"requeue": True, **self.options},
        }
        return {name: value for name, value in resources.items() if value is not None}

    def _wait(
        self, jobs: dict[str, list[SweepRun]], display: Display, signals: StopSignals
    ) -> None:
        left, pause = dict(jobs), FIRST_POLL_SECONDS
        while left:
            wake = time.monotonic() + pause
            while time.monotonic() < wake:
                time.sleep(0.1)
                display.tick(works[0] for works in left.values() if works)
                if signals.received:
                    return
            pause = min(1.1 * pause, LAST_POLL_SECONDS)
            alive = set(left)
            with contextlib.suppress(InputError):  # A busy controller may miss a turn.
                alive = self._alive()
            for job, works in list(left.items()):
                left[job] = [
                    work for work in works if not self._has_ended(work, job, alive, display)
                ]
                if job not in alive and not left[job]:
                    del left[job]

    def _has_ended(self, work: SweepRun, job: str, alive: set[str], display: Display) -> bool:
        if not work.is_done():
            if job in alive or work.folder.is_locked():
                return False
            log_file = self.folder / f"{job}_0_log.out"
            mark_failed(work.folder, f"Slurm job {job} ended before this run did; see {log_file}")
        display.run_ended(work)
        return True


def _key(work: SweepRun) -> str:
    return "/".join(work.folder.path.parts[-3:])


def packed(works: Sequence[SweepRun], size: int) -> Iterator[list[SweepRun]]:
    """Packs of so many runs; with 0, of as many as are estimated to fill a quarter of an hour."""
    pack: list[SweepRun] = []
    for work in works:
        pack.append(work)
        is_long = sum(work.seconds for work in pack) >= PACKED_SECONDS
        if len(pack) == size or (not size and (is_long or len(pack) == MAX_PACKED_RUNS)):
            yield pack
            pack = []
    if pack:
        yield pack


def _sbatch_options(launch: LaunchConfig) -> dict[str, str | bool]:
    """They become lines of a shell script, so none may hold a line break."""
    options: dict[str, str | bool] = {}
    for option in (*launch.sbatch, f"partition={launch.partition}"):
        if not (match := re.fullmatch(r"-*([a-z][\w-]*)(?:=(.*))?", option)):
            raise InputError(
                f"LAUNCH: expected an sbatch option such as account=lab, not {option!r}"
            )
        options[match[1]] = True if match[2] is None else match[2]
    return {name: value for name, value in options.items() if value}
