"""What a pass measured of a model. Its seeds share the file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError
from relgraph.runs.records import read_record

COSTS_FILE = "costs.json"


def read_costs(model: Path) -> dict[str, Any]:
    """Empty if it has not been measured, or the file is damaged."""
    try:
        return read_record(model / COSTS_FILE, ("pass", "conditions", "costs", "noise"))
    except InputError:
        return {}


def is_one_pass(models: Iterable[Path]) -> bool:
    passes = {read_costs(model).get("pass") for model in models}
    return len(passes) <= 1 and None not in passes
