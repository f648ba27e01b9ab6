"""What a Slurm task does on its node."""

import signal
import subprocess
from dataclasses import dataclass

import submitit

from relgraph.common.errors import DeviceFailed, RankFailed
from relgraph.common.system import StopSignals
from relgraph.sweeps.work import SweepRun


@dataclass
class SlurmTask:
    """submitit would requeue from inside its signal handler, in the middle of a step.

    So the signal is held back until every rank has saved, and only then handed to submitit.
    """

    works: list[SweepRun]
    threads: int

    def __call__(self) -> None:
        from relgraph.sweeps.worker import Worker

        try:
            with StopSignals() as signals:
                worker = Worker(self.threads)
                for work in self.works:
                    if not (work.is_done() or work.folder.failure.exists()):
                        worker.do(work)
                    if signals.received:
                        break
                    if work.fit.given.num_gpus > 1 and work.folder.failure.exists():
                        raise RankFailed(f"see {work.folder.failure}")  # srun ends the other ranks.
        except DeviceFailed:
            if work is self.works[-1]:
                raise
            signal.raise_signal(signal.SIGUSR2)  # A fresh process does the rest.
        except SystemExit as stop:
            if stop.code == 128 + signal.SIGUSR2 or _is_preempted():
                signal.raise_signal(signal.SIGUSR2)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """The same work again: the run folders know what is left of it."""
        return submitit.helpers.DelayedSubmission(self)


def _is_preempted() -> bool:
    """SIGTERM also comes from scancel, but then the job has stopped counting as running."""
    job = submitit.JobEnvironment().job_id
    command = ["squeue", "--noheader", "--format=%T", f"--jobs={job}"]
    return subprocess.run(command, capture_output=True, text=True).stdout.split() == ["RUNNING"]
