"""Fetches public data sets through torchvision."""

import contextlib
import socket
from pathlib import Path

TIMEOUT_SECONDS = 10


def download(torchvision_name: str, root: Path) -> str | None:
    """Put the data set below `root`. Returns the reason if that fails."""
    from torchvision import datasets

    before = {folder for folder in (root, *root.glob("*"), *root.glob("*/*")) if folder.is_dir()}
    # torchvision sets no time limit, and a firewall that drops packets would hang it for minutes.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        getattr(datasets, torchvision_name)(str(root), download=True)
    except (OSError, RuntimeError, EOFError) as error:
        for folder in (*root.glob("*/*"), *root.glob("*"), root):
            if folder not in before:
                with contextlib.suppress(OSError):
                    folder.rmdir()  # Only what the attempt left empty.
        return str(error).strip().splitlines()[-1]
    finally:
        socket.setdefaulttimeout(timeout)
    return None
