"""Looking around in a data folder."""

import os
import re
from pathlib import Path

from relgraph.common.errors import InputError

# What operating systems leave beside the data, apart from names that start with a dot.
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"}

TRAIN_FOLDERS = "train|training"


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What is visible in `folder`, sorted by name; nothing if it is not a folder."""
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if entry.is_dir()]


def named_folders(root: Path, pattern: str) -> list[Path]:
    """The folders in `root` whose names match, in lower case and without punctuation."""
    return [
        folder
        for folder in subfolders(root)
        if re.fullmatch(pattern, re.sub(r"[\W_]", "", folder.name.lower()))
    ]
