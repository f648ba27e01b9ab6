"""Every fit that the paper's authors published."""

import csv

import pytest

CONFIGS = {
    "mlp_cifar10": "cifar10/mlp_best",
    "cnn6_imagenet": "imagenet/cnn6_best",
    "resnet34_imagenet": "imagenet/resnet34_best",
    "resnet34sep_imagenet": "imagenet/resnet34sep_best",
    "resnet50_imagenet": "imagenet/resnet50_best",
    "efficientnet_imagenet": "imagenet/efficientnet_best",
}
TIGHT_GAPS = {
    "cnn6_imagenet": 0.0007,
    "resnet34_imagenet": 0.00005,
    "resnet34sep_imagenet": 0.00005,
    "resnet50_imagenet": 0.00005,
}
SOME_OR_ALL = pytest.mark.parametrize("every", [13, pytest.param(1, marks=pytest.mark.slow)])


@pytest.fixture
def fit_rows(shared, cli, write):
    """A task's reference rows, and what `relgraph fit --graphs` makes of their graphs."""

    def fit_task(task, *overrides, every=1):
        header, *lines = (shared / "reference/fits.csv").read_text().splitlines()
        lines = [line for line in lines if line.startswith(f"{task},")]
        assert len(lines) > 40
        lines = [header, *lines[::every]]
        catalog = write("graphs.csv", "\n".join(lines))
        outcome = cli("fit", "--cfg", CONFIGS[task], "--graphs", catalog, "--json", *overrides)
        assert (outcome.status, outcome.err) == (0, "")
        return list(csv.DictReader(lines)), outcome.json_lines()

    return fit_task


@pytest.mark.parametrize("task", CONFIGS)
def test_stepwise_gives_the_published_widths(fit_rows, task):
    rows, fits = fit_rows(task)
    assert [(" ".join(map(str, f["dim_list"])), f["flops"], f["params"]) for f in fits] == [
        (row["dim_list"], int(row["flops"]), int(row["params"])) for row in rows
    ]


@SOME_OR_ALL
@pytest.mark.parametrize("task", TIGHT_GAPS)
def test_tight_closes_the_gap_near_the_stepwise_widths(fit_rows, task, every):
    for row, fit in zip(*fit_rows(task, "MATCH.METHOD", "tight", every=every), strict=True):
        assert 0 <= fit["gap"] <= TIGHT_GAPS[task]
        assert fit["dim_list"] == pytest.approx(list(map(int, row["dim_list"].split())), abs=3)


@SOME_OR_ALL
@pytest.mark.parametrize("task", TIGHT_GAPS)
def test_both_metrics_come_within_two_per_mille(fit_rows, task, every):
    _, fits = fit_rows(task, "MATCH.METRIC", "both", every=every)
    assert max(abs(fit[gap]) for fit in fits for gap in ("gap", "gap_params")) <= 0.002
