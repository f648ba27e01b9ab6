"""Times whole commands."""

import os
import subprocess
import sys
import time


def measure(module, *words):
    """The seconds and the peak megabytes of a command."""
    started = time.perf_counter()
    command = [sys.executable, "-m", module, *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024
