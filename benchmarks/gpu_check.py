"""The GPU tests and benchmarks, in under eight minutes, with no network and no data (POSIX only).

python benchmarks/gpu_check.py [FILE]

All output goes to FILE as it comes, and a part that fails or overruns stops no other.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
TESTS = "-m pytest -m gpu --require-gpu -v --tb short --show-capture no --maxschedchunk 1"
GRACE_SECONDS = 5
PARTS = {
    "Tests": (f"{TESTS} --numprocesses {min(12, os.cpu_count())}", 150),
    "Steps of the MLP": ("benchmarks/gpu_steps.py --only MLP", 60),
    "Steps of ResNet-34": ("benchmarks/gpu_steps.py --only ResNet", 120),
    "Sweeps": ("benchmarks/gpu_sweeps.py", 120),
}


def run(words, seconds, file):
    """Returns what went wrong, if anything."""
    paths = filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    options = {"stdout": file, "stderr": file, "cwd": REPOSITORY, "start_new_session": True}
    process = subprocess.Popen([sys.executable, *words.split()], env=env, **options)
    try:
        return "failed" if process.wait(seconds) else None
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # So that pytest still tells what has failed.
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "ran out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main(name="gpu-check.md"):
    faults = []
    with Path(name).open("w", buffering=1) as file:
        for title, (words, seconds) in PARTS.items():
            file.write(f"## {title}\n\n`python {words}`\n\n")
            started = time.monotonic()
            faults.append(run(words, seconds, file))
            verdict = f"{title}: {faults[-1] or 'done'} after {time.monotonic() - started:.0f} s"
            file.write(f"\n{verdict}\n\n")
            print(verdict, flush=True)
    print(f"the figures are in {name}")
    return any(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
