import json
from pathlib import Path

import pytest

from scripts.run_notebooks import FOLDER, executed


def outputs_of(notebook):
    return [cell["outputs"] for cell in notebook["cells"] if cell["cell_type"] == "code"]


def pictures(notebook):
    return [["image/png" in out.get("data", {}) for out in cell] for cell in outputs_of(notebook)]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_quietly_and_is_saved_with_its_outputs(path):
    Path.home().mkdir()
    fresh, saved = executed(path), json.loads(path.read_text("utf-8"))
    errors = [out for cell in outputs_of(fresh) for out in cell if out.get("name") == "stderr"]
    assert all(line.startswith("note: ") for out in errors for line in out["text"].splitlines())
    assert pictures(fresh) == pictures(saved)
    assert any(map(any, pictures(saved)))
    assert path.stat().st_size < 400_000
