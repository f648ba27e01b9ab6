"""What a Slurm task asks for, in submitit's words."""

import logging
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError
from relgraph.config.tree import LaunchConfig
from relgraph.runs.identity import digest_of
from relgraph.sweeps.slots import MAX_GPU_THREADS

log = logging.getLogger(__name__)

COMMAND_TIMEOUT_SECONDS = 60
DEFAULT_PARALLEL_TASKS = 256
_RESERVED = r"job_name|array|output|error|open_mode|signal|wait|wrap|nodes|ntasks.*"
_OF_KEYS = {"partition": "partition", "cpus_per_task": "threads", "mem": "mem_per_gpu"}


def ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"Slurm's {command[0]} does not answer") from None
    if done.returncode:
        raise InputError(f"Slurm's {command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def users_options(launch: LaunchConfig) -> dict[str, Any]:
    """They become lines of a shell script, so none may hold a line break. None drops one."""
    options: dict[str, Any] = {}
    for option in (f"partition={launch.partition}", *launch.sbatch):
        if not (match := re.fullmatch(r"-*([a-z][\w-]*)(?:=(.*))?", option)):
            raise InputError(
                f"LAUNCH: expected an sbatch option such as account=lab, not {option!r}"
            )
        name = match[1].replace("-", "_")
        if re.fullmatch(_RESERVED, name):
            raise InputError(f"LAUNCH.SBATCH: the sweep must set {match[1]} itself; drop it")
        if name in _OF_KEYS and option in launch.sbatch and getattr(launch, _OF_KEYS[name]):
            log.warning("LAUNCH.SBATCH's %s replaces LAUNCH.%s", option, _OF_KEYS[name].upper())
        if name == "chdir" or (name == "export" and "ALL" not in (match[2] or "")):
            log.warning("with LAUNCH.SBATCH's %s, jobs may not find their data or plugins", option)
        options[name] = True if match[2] is None else match[2] or None
    if not str(options.get("cpus_per_task", 1)).isdigit():
        raise InputError("LAUNCH.SBATCH: cpus-per-task needs a number")
    return options


def parameters(launch: LaunchConfig, ranks: int, device: str) -> dict[str, Any]:
    per_node, theirs = min(ranks, launch.gpus_per_node), users_options(launch)
    if ranks % per_node:
        raise InputError(f"NUM_GPUS {ranks} does not fill nodes of LAUNCH.GPUS_PER_NODE {per_node}")
    names_gpus = "gpu" in str(theirs.get("gres")) or any(
        value and name.startswith("gpus") for name, value in theirs.items()
    )
    has_gpus = names_gpus or device.startswith("cuda")
    has_gpus = has_gpus or (device == "auto" and _has_gpus(theirs["partition"]))
    usual = launch.threads or (MAX_GPU_THREADS if has_gpus else 1)
    threads = int(theirs.pop("cpus_per_task", usual))
    names_memory = any(name.startswith("mem_per") for name in theirs)
    options = {
        "time": launch.time_limit,
        "gpus_per_node": per_node if has_gpus and not names_gpus else None,
        "mem": f"{launch.mem_per_gpu * per_node}G"
        if launch.mem_per_gpu and not names_memory
        else None,
        "requeue": None if "no_requeue" in theirs else True,
        **theirs,
    }
    return {
        "job_name": "relgraph",
        "nodes": ranks // per_node,
        "ntasks_per_node": per_node,
        "cpus_per_task": threads,
        "array_parallelism": launch.workers or DEFAULT_PARALLEL_TASKS,
        "stderr_to_stdout": True,
        "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={threads}"],
        # submitit has values of its own for these, which only None removes.
        **{name: options.pop(name) for name in ("time", "wckey") if name in options},
        "additional_parameters": {name: v for name, v in options.items() if v is not None},
    }


def _has_gpus(partition: str | None) -> bool:
    """sinfo marks the default partition with a star."""
    asked = os.environ.get("SBATCH_PARTITION") or partition
    rows = [line.split() for line in ask("sinfo", "--noheader", "--format=%P %G").splitlines()]
    return any(
        "gpu" in gres and (name.rstrip("*") in asked.split(",") if asked else name.endswith("*"))
        for name, gres in rows
    )


def without_patterns(folder: Path) -> Path:
    """submitit and sbatch both expand `%` in a path, so such a folder is reached by a link."""
    folder = folder.absolute()
    if "%" not in str(folder):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    plain = next(parent for parent in folder.parents if "%" not in str(parent))
    link = plain / f".relgraph-slurm-{digest_of(str(folder))}"
    if not link.is_symlink():
        link.symlink_to(folder)
    return link
