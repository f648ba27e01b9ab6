"""What this machine's processor offers."""

import os
import platform
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor_name() -> str:
    return _info("model name") or platform.processor() or platform.machine()


def has_bf16() -> bool:
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & _flags())


def has_amx() -> bool:
    return "amx_bf16" in _flags()


def _flags() -> set[str]:
    return set((_info("flags") or _info("Features")).split())


def _info(field: str) -> str:
    """What Linux says of the processor; nothing on other systems."""
    file = Path("/proc/cpuinfo")
    lines = file.read_text().splitlines() if file.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")
