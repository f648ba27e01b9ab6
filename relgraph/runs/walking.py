"""Finds the runs below a folder."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from relgraph.common.errors import InputError

MANIFEST = "run.json"
MAX_FOLDERS = 3_000_000


def walk(
    root: Path, depth: float = math.inf, *, strict: bool = False
) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files, in order. It follows links, but gives no folder twice.

    Hidden folders are passed over, as are unreadable ones unless it is `strict`. A run is not
    entered, as there may be millions: its only file is said to be its manifest.
    """
    seen: set[tuple[int, int]] = set()
    waiting = [(root, 0)] if root.is_dir() else []
    while waiting:
        folder, level = waiting.pop()
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            if (folder / MANIFEST).exists():
                yield folder, [MANIFEST]
                continue
            with os.scandir(folder) as entries:
                listed = sorted((entry.name, entry.is_dir()) for entry in entries)
        except OSError as error:
            if strict:
                raise InputError(f"cannot read {folder}: {error.strerror}") from None
            continue
        if len(seen) > MAX_FOLDERS:
            raise InputError(f"{root} has over {MAX_FOLDERS:,} folders; name those with results")
        yield folder, [name for name, is_folder in listed if not is_folder]
        below = (name for name, is_folder in reversed(listed) if is_folder and name[0] != ".")
        waiting += [(folder / name, level + 1) for name in below if level < depth]
