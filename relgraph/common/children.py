"""Child processes that never outlive their parent."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType

from tqdm import tqdm


def bind_to_parent(pipe: Connection) -> None:
    """Called in a child: it ends when the parent does, and its pipe closes when it dies."""
    tqdm.set_lock(threading.RLock())  # Its default is a system semaphore, which a kill would leak.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if hasattr(os, "register_at_fork"):  # A loader's worker would keep the pipe open.
        os.register_at_fork(after_in_child=pipe.close)


def exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def cause_of_death(process: BaseProcess) -> str:
    process.join()
    code = process.exitcode or 0
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


@contextmanager
def without_main() -> Iterator[None]:
    """A process that is spawned meanwhile does not run the user's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
