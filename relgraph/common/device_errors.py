"""Tells a full or a broken device from other errors, which torch's types do not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from relgraph.common.errors import RankFailed

_FULL = re.compile(r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|bad_alloc")
_BROKEN = re.compile(r"CUDA (\w+ )?error|CU(BLAS|DNN)_STATUS|Triton Error \[CUDA\]|NCCL error")
_SUBJECT = "out of memory in "
MEMORY_REMEDIES = (
    "raise TRAIN.ACCUMULATE, set TRAIN.MIXED_PRECISION true, or lower TRAIN.BATCH_SIZE, "
    "TEST.BATCH_SIZE or DATA.CACHE_MB"
)


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = isinstance(error, RuntimeError) and _FULL.search(str(error))
    return isinstance(error, MemoryError) or bool(is_torchs)


def is_device_error(error: BaseException) -> bool:
    """After most of these, every later call to CUDA in this process fails too."""
    is_torchs = isinstance(error, RuntimeError) and _BROKEN.search(str(error))
    return bool(is_torchs) and not is_out_of_memory(error)


@contextmanager
def memory_used_by(subject: object) -> Iterator[None]:
    """The error keeps its type, for programs that catch torch's own."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            error.add_note(f"{_SUBJECT}{subject}")
        raise


def explain(error: BaseException) -> str | None:
    """One line, for the errors whose traceback would tell a user nothing."""
    if isinstance(error, RankFailed):  # Its rank has said it.
        return None
    if is_out_of_memory(error):
        notes = (note for note in getattr(error, "__notes__", ()) if note.startswith(_SUBJECT))
        size = re.search(r"(?i)to allocate ([\d.]+ \w+)", str(error))
        asked = f" ({size[1]} more were needed)" if size else ""
        return f"{next(notes, 'out of memory')}{asked}; {MEMORY_REMEDIES}"
    return str(error).strip().splitlines()[0] if is_device_error(error) else None
