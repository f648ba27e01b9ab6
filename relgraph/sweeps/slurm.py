"""Runs a sweep as Slurm job arrays, through submitit."""

import contextlib
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from relgraph.common.errors import InputError
from relgraph.common.system import StopSignals
from relgraph.config.tree import LaunchConfig
from relgraph.runs.records import read_record, write_record
from relgraph.sweeps.progress import Display
from relgraph.sweeps.sbatch import ask, parameters, users_options, without_patterns
from relgraph.sweeps.work import SweepRun, mark_failed

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.5, 30
PACKED_SECONDS, MAX_PACKED_RUNS = 15 * 60, 200


class SlurmCluster:
    """Job states come from squeue and the run folders, as a cluster may have no sacct."""

    def __init__(self, launch: LaunchConfig, folder: Path, *, detach: bool) -> None:
        if not all(map(shutil.which, ("sbatch", "squeue", "scontrol"))):
            raise InputError("there is no Slurm here (no sbatch); use --executor local")
        self.launch, self.folder, self.detach = launch, folder, detach
        limits = re.findall(r"MaxArraySize\s*=\s*(\d+)", ask("scontrol", "show", "config"))
        self.max_array = max(1, int(limits[0])) if limits else 1000
        users_options(launch)  # Refused before the planning.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(self, works: Sequence[SweepRun], display: Display) -> None:
        """Runs that an earlier command submitted are waited for, not submitted again."""
        with StopSignals() as signals:
            alive, earlier = self._alive(), self._last_tasks()
            jobs: dict[str, list[SweepRun]] = defaultdict(list)
            for work in works:
                job = earlier.get(_key(work), "")
                jobs[job if job in alive else ""].append(work)
            new = jobs.pop("", [])
            if jobs:
                display.say(f"{len(jobs):,} task(s) are in the queue already, with their settings")
            if again := [earlier[_key(w)] for w in new if _key(w) in earlier]:
                display.say(f"{len(again):,} run(s) go on from ended jobs: {self._log(again[0])}")
            jobs |= dict(self._submit(new))
            arrays = sorted({job.partition("_")[0] for job in jobs})
            display.say(f"{len(jobs):,} Slurm task(s) in job {', '.join(arrays)}")
            if not self.detach:
                self._wait(jobs, display, signals)
            if signals.received:
                display.say("cancelling them; each saves its run, and the same command goes on")
                ask("scancel", *arrays)

    def _last_tasks(self) -> dict[str, str]:
        """The task in which each run was last submitted."""
        files = sorted(self.folder.glob("job-*.json"), key=lambda file: file.stat().st_mtime_ns)
        records = (read_record(file, ("tasks",))["tasks"] for file in files)
        return {run: job for tasks in records for job in tasks for run in tasks[job]}

    def _log(self, job: str) -> Path:
        return self.folder / f"{job}_0_log.out"

    def _alive(self) -> set[str]:
        return set(ask("squeue", "--noheader", "--array", "--format=%i", "--name=relgraph").split())

    def _submit(self, works: list[SweepRun]) -> Iterator[tuple[str, list[SweepRun]]]:
        import submitit

        from relgraph.sweeps.slurm_task import SlurmTask

        by_shape: dict[tuple[int, str], list[SweepRun]] = defaultdict(list)
        for work in works:
            by_shape[max(1, work.fit.given.num_gpus), work.fit.given.device.lower()].append(work)
        for (ranks, device), alike in by_shape.items():
            resources = parameters(self.launch, ranks, device)
            executor = submitit.SlurmExecutor(
                without_patterns(self.folder), max_num_timeout=self.launch.max_retry
            )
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
            log_file = self._log(job)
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
