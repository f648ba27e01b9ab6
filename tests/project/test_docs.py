import re

import pandas as pd
import pytest

import relgraph
from relgraph import analysis
from tests.helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
OTHER_PAGES = [
    *sorted(REPOSITORY.glob("analysis/**/README.md")),
    REPOSITORY / "notebooks/README.md",
    REPOSITORY / "CHANGELOG.md",
]


def test_the_readmes_python_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[1], {})
    assert capsys.readouterr().out.splitlines()[-1].endswith("seed1")


def test_the_example_of_an_own_model_runs(capsys):
    page = (REPOSITORY / "docs/own_models.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert f"# {capsys.readouterr().out.splitlines()[0]}" in page


def test_the_fit_that_the_manual_shows_is_the_real_one(cli):
    assert cli("fit", "--cfg", "cifar10/mlp_best").out in (
        REPOSITORY / "docs/fitting.md"
    ).read_text("utf-8")


@pytest.mark.parametrize(
    "study", ["cifar10/headline", "rivals", "rivals/tuned", "families/flops", "families/latency"]
)
def test_a_studys_table_is_that_of_its_results(study):
    folder = REPOSITORY / "analysis"
    page = (folder / study.partition("/")[0] / "README.md").read_text("utf-8")
    errors = pd.read_csv(folder / study / "results.csv").groupby(["task", "graph"])["top1_err"]
    for _, seeds in errors:
        assert f"{seeds.mean():.2f} ± {seeds.std():.2f}" in page


def test_the_scaling_studys_table_is_that_of_its_results():
    folder = REPOSITORY / "analysis/scaling"
    page, results = (folder / "README.md").read_text("utf-8"), analysis.read_results(folder)
    for _, seeds in results.runs.groupby(["task", "graph"])["test_loss"]:
        assert f"{seeds.mean():.3f} ± {seeds.std():.3f}" in page
    for cost in ("flops", "latency"):
        for r in analysis.scaling_table(results, cost).dropna(subset="multiplier").itertuples():
            assert f"{r.multiplier:.2f}× ({r.low:.2f} to {r.high:.2f})" in page


def test_every_public_name_is_documented():
    page = (REPOSITORY / "docs/api.md").read_text("utf-8")
    assert [name for name in relgraph.__all__ if f"`{name}" not in page] == ["__version__"]
    page = (REPOSITORY / "docs/analysis.md").read_text("utf-8")
    assert [name for name in analysis.__all__ if f"`{name}" not in page] == []


@pytest.mark.parametrize(
    "page", PAGES + OTHER_PAGES, ids=lambda page: str(page.relative_to(REPOSITORY))
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            # As GitHub names them: without punctuation.
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
