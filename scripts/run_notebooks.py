"""Runs each notebook in a clean kernel, and saves it with its outputs."""

import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"


def executed(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as root:  # So that no run is left, or found finished.
        for name in ("analysis", "configs"):
            Path(root, name).symlink_to(FOLDER.with_name(name))
        Path(root, FOLDER.name).mkdir()
        client.execute(cwd=str(Path(root, FOLDER.name)))
    return notebook


if __name__ == "__main__":
    for path in sorted(FOLDER.glob("*.ipynb")):
        nbformat.write(executed(path), path)
