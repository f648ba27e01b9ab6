"""The saved run from which another learns."""

from functools import lru_cache
from pathlib import Path

from relgraph.common.errors import InputError, located
from relgraph.common.scores import LOSS, VAL_LOSS
from relgraph.config.schema import Config
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import digest_of


def teacher_digest(config: Config) -> str:
    """Stands for the teacher in a run's identity, wherever its folder lies. Empty without one."""
    if not config.distill.teacher:
        return ""
    with located("DISTILL.TEACHER"):
        if not Path(config.distill.teacher).exists():
            raise InputError(f"there is no {config.distill.teacher}; train the teacher first")
        folder = RunFolder.find(config.distill.teacher)
        if not folder.result.exists():
            raise InputError(f"{folder.path} is unfinished; finish training it first")
        return _digest(RunFolder(folder.path.resolve()), folder.result.stat().st_mtime_ns)


@lru_cache(maxsize=8)
def _digest(folder: RunFolder, changed: int) -> str:
    """The final loss tells apart two trainings with the same settings."""
    result, manifest = folder.finished(), folder.read_manifest()
    if result is None or result.status != "finished":
        raise InputError(f"{folder.path} diverged, and has nothing to teach")
    loss = result.record.get(LOSS, result.record.get(VAL_LOSS))
    return digest_of([manifest["settings"], manifest["train_seed"], loss])
