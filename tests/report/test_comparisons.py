"""Which of the models at one cost differ: against SciPy, by hand, and in simulation."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from relgraph import InputError, analysis
from relgraph.report.answers import comparison_summary, findings
from relgraph.report.conclusions import conclusion
from relgraph.report.results import comparisons_of
from relgraph.report.stats.pairs import listed_pairs, pair_margins
from tests.tables import by_hand, simulated

COST = {"budget": 1000, "metric": "flops"}
COMPARISONS, TRIALS, SEEDS = 2000, 8, 3


def families(errors, **columns):
    return pd.concat(
        by_hand({"dense": seeds}, task=name, family=name, **COST | columns)
        for name, seeds in errors.items()
    )


def summary_of(*sources, **options):
    (comparison,) = comparisons_of(analysis.read_results(*sources, **options))
    return comparison_summary(comparison)


@settings(max_examples=15)
@given(st.lists(st.integers(2, 6), min_size=2, max_size=4), st.integers(0, 999))
def test_intervals_are_scipys_with_the_degrees_of_freedom_lowered(counts, seed):
    rng = np.random.default_rng(seed)
    errors = {f"m{n}": rng.normal(30, 1 + n, count) for n, count in enumerate(counts)}
    summary = summary_of(families(errors))
    for model in summary["models"]:
        alone = stats.ttest_1samp(errors[model["task"]], 0).confidence_interval()
        assert model["interval"] == pytest.approx(alone)
    level = 1 - 0.05 / len(summary["pairs"])
    assert len(summary["pairs"]) == len(counts) * (len(counts) - 1) / 2
    for pair in summary["pairs"]:
        a, b = (errors[pair[side].split()[0]] for side in "ab")
        welch = stats.ttest_ind(a, b, equal_var=False)
        dof = (welch.df + min(len(a), len(b)) - 1) / 2
        difference = a.mean() - b.mean()
        expected = stats.t.interval(level, dof, difference, difference / welch.statistic)
        assert [pair["difference"], *pair["interval"]] == pytest.approx([difference, *expected])
        assert pair["interval"][1] >= welch.confidence_interval(level).high
        assert pair["differs"] == (expected[1] < 0)


def tuned_means(noise, repeats, gain, rng):
    """Comparisons × models × repeats. A recipe costs up to 4 points, and trials see it in noise."""
    noise, shape = np.array(noise)[:, None, None], (COMPARISONS, len(noise), max(1, repeats))
    costs = rng.uniform(-2, 2, (*shape, TRIALS)) ** 2 * bool(repeats)
    best = (costs + noise * rng.normal(size=costs.shape)).argmin(axis=-1, keepdims=True)
    finals = np.take_along_axis(costs, best, -1) + noise * rng.normal(size=(*shape, SEEDS))
    finals[:, -1] -= gain
    return 30 + (finals.mean(axis=-1) if repeats else finals[:, :, 0])


def alarms(means):
    """For each comparison, whether any pair differs. The first model is the baseline."""
    pairs = listed_pairs(means.shape[1], 0)
    mean, std = means.mean(axis=-1).T, means.std(axis=-1, ddof=1).T
    margins = pair_margins(std, np.full(std.shape, means.shape[-1]), pairs)
    return (np.abs(mean[pairs.a] - mean[pairs.b]) > margins).any(axis=0)


NOISES = {
    "2 models": [0.3, 0.3],
    "2 models, one five times as noisy": [0.3, 1.5],
    "4 models, from 0.1 to 2.7": [0.1, 0.3, 0.9, 2.7],
    "12 models, half five times as noisy": [0.3] * 6 + [1.5] * 6,
    "31 models, three five times as noisy": [0.3] * 28 + [1.5] * 3,
    "31 models, all five times as noisy as the baseline": [0.06] + [0.3] * 30,
}


@pytest.mark.parametrize("repeats", [0, 3, 5])
@pytest.mark.parametrize("name", NOISES)
def test_equal_models_differ_in_at_most_6_percent_of_comparisons(name, repeats):
    noise = NOISES[name]
    # A noisy model is tuned worse, so its mean is raised to equal the others'.
    truth = tuned_means(noise, repeats, 0, np.random.default_rng(1)).mean(axis=(0, 2)) - 30
    null, planted = (
        tuned_means(noise, repeats, gain, np.random.default_rng(0)) - truth[:, None] * bool(repeats)
        for gain in (0, 3)
    )
    print(
        f"{name}, {repeats} repeats: {alarms(null).mean():.1%}; power {alarms(planted).mean():.0%}"
    )
    assert alarms(null).mean() <= 0.06
    assert alarms(planted).mean() > 2 * alarms(null).mean()


def test_the_report_takes_the_means_of_repeats_as_the_simulation_does():
    all_means = tuned_means([0.3, 0.3, 1.5], 3, 4, np.random.default_rng(0))[:12]
    assert 0 < alarms(all_means).sum() < len(all_means)
    for means, expected in zip(all_means, alarms(all_means), strict=True):
        errors = {f"g{n}": np.repeat(each, 2) + [-1, 1] * 3 for n, each in enumerate(means)}
        runs = by_hand(errors, tune_trials=TRIALS)
        summary = summary_of(runs.assign(tune_repeat=(runs["train_seed"] + 1) // 2))
        assert any(pair["differs"] for pair in summary["pairs"]) == expected


def test_families_without_graphs_get_an_answer(cli):
    families({"mlp": [41, 42, 43], "cnn": [2.6, 2.7, 2.8]}).to_csv("r.csv")
    assert cli("analyze", "r.csv", "--out", "report").out.startswith("At 1k FLOPs, cnn dense")
    (comparison,) = json.loads(Path("report/summary.json").read_text())["comparisons"]
    assert (comparison["budget"], comparison["score"]) == (1000, "top1_err")
    assert [(m["name"], m["mean"]) for m in comparison["models"]] == [
        ("cnn dense", pytest.approx(2.7)),
        ("mlp dense", 42),
    ]
    assert [pair["differs"] for pair in comparison["pairs"]] == [True]


def test_beyond_12_models_the_pairs_are_with_the_baseline_or_else_the_leader():
    runs = simulated([29, *[31] * 11], noise=0.01).assign(**COST)
    assert len(summary_of(runs[runs["graph"] != "g1"])["pairs"]) == 66
    assert all("dense" in (pair["a"], pair["b"]) for pair in summary_of(runs)["pairs"])
    pairs = summary_of(runs.assign(baseline=False))["pairs"]
    assert (len(pairs), {pair["a"] for pair in pairs}) == (12, {"g0"})


def test_what_cannot_be_tested_is_unknown_and_tied_seeds_leave_an_image_of_doubt():
    def differs(errors, **columns):
        return summary_of(families(errors, **columns))["pairs"][0]["differs"]

    assert differs({"a": [1], "b": [50]}) is None
    assert differs({"a": [1, 1, 1], "b": [2, 2, 2]}) is None
    assert differs({"a": [1, 1, 1], "b": [2, 2, 2]}, test_images=100) is False
    assert differs({"a": [1, 1, 1], "b": [5, 5, 5]}, test_images=100) is True
    assert differs({"a": [1, 1.1, 1, np.inf], "b": [5, 5.1, 5]}) is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"epoch": 1}, "1 for cnn dense"),
        ({"recipe": "OPTIM.BASE_LR=0.3"}, "OPTIM.BASE_LR"),
        ({"flops": 4000}, "cnn dense +300%"),
        ({"status": ["finished", "finished", "diverged"]}, "cnn dense"),
        ({"tune_trials": 5}, "5 trials for cnn dense"),
    ],
)
def test_an_unfair_comparison_names_the_cause(change, named):
    cnn, mlp = families({"cnn": [1, 2, 3]}, epoch=9), families({"mlp": [7, 8, 9]}, epoch=9)
    assert summary_of(cnn, mlp)["caveats"] == []
    assert named in summary_of(cnn.assign(**change), mlp)["caveats"][0]


def test_other_data_and_budgets_are_other_comparisons():
    errors = {"a": [1, 2], "b": [3, 4]}
    tables = [families(errors, dataset=d, budget=b) for d in "xy" for b in (10**7, 10**7 + 1)]
    table = analysis.comparison_table(analysis.read_results(*tables))
    assert table.groupby("comparison").size().tolist() == [2] * 4


def test_validation_picks_the_best_graph_whatever_the_test_says():
    runs = by_hand({"dense": [5, 5.1, 5.2], "lucky": [1, 1.1, 1.2], "sound": [4, 4.1, 4.3]})
    runs["val_top1_err"] = runs["graph"].map({"dense": 5, "lucky": 3, "sound": 3})
    runs["val_loss"] = runs["graph"].map({"dense": 1, "lucky": 0.6, "sound": 0.5})
    summary = analysis.summary_table(analysis.read_results(runs)).iloc[0]
    assert summary["best_graph"] == "sound"
    assert summary[["best_err", "held_out_err"]].tolist() == pytest.approx([12.4 / 3] * 2)


def test_a_win_under_a_bad_recipe_does_not_lead_the_report():
    slow = by_hand({"dense": [13.3, 13.4, 13.5], "ring": [8.9, 9, 9.1]}, task="slow", **COST)
    good = by_hand({"dense": [1.7, 2, 2.3], "ring": [1.8, 2.1, 2.4]}, task="good", **COST)
    assert "good dense" in conclusion(analysis.read_results(slow, good))[0]


def test_labels_rename_families_graphs_and_models():
    runs = pd.concat(
        [families({"a": [1, 2]}), by_hand({"x": [3, 4], "y": [5, 6]}, task="t", family="b", **COST)]
    )
    summary = summary_of(runs, labels={"a": "A", "x": "ring", "b y": "Ours"})
    assert [model["name"] for model in summary["models"]] == ["A dense", "b ring", "Ours"]
    for labels, named in (({"z": "Z"}, "'z'"), ({"x": "y"}, "x and y"), ({"b x": "b y"}, "same")):
        with pytest.raises(InputError, match=named):
            analysis.read_results(runs, labels=labels)


def test_a_win_at_a_higher_cost_says_so():
    runs = families({"dear": [10, 10.1, 10.2], "fair": [20, 20.1, 20.2], "near": [30, 30.1, 30.2]})
    gaps = runs["task"].map({"dear": 0.42, "fair": 0, "near": 0.4})
    summary = summary_of(runs.assign(gap=gaps))
    assert summary["leader_costs_more_than"] == ["fair dense"]
    assert "42%" in summary["conclusion"]


@pytest.mark.parametrize("metric", ["flops", "both", "acts", "latency"])
def test_a_tables_unequal_cost_is_noticed_in_any_metric(metric):
    runs = by_hand({"dense": [30, 31, 32], "g": [10, 11, 12]}, budget=1000, metric=metric)
    runs[metric.replace("both", "flops")] = np.where(runs["baseline"], 1000, 3000)
    assert summary_of(runs)["leader_costs_more_than"] == ["dense"]


def test_more_parameters_are_an_unequal_cost_where_both_were_to_match():
    runs = families({"a": [30, 31, 32], "b": [10, 11, 12]}, metric="both", flops=1000)
    runs["params"] = np.where(runs["family"] == "a", 20, 200)
    assert summary_of(runs)["leader_costs_more_than"] == ["a dense"]


@pytest.mark.parametrize("score", ["top1_err", "test_loss", "rmse"])
def test_nan_in_any_score_is_a_run_that_diverged(score):
    runs = by_hand({"dense": [30, 31, 32], "g": [10, 11, "nan"]}).rename(
        columns={"top1_err": score}
    )
    runs.to_csv("r.csv", index=False)
    assert list(analysis.read_results("r.csv", error=score).runs["status"]).count("diverged") == 1


def test_more_noise_never_makes_a_winner():
    def noise(last):
        runs = by_hand({"dense": [2] * 3, "g": [1.9] * 3, "bad": [9, 9, last]}, test_images=1000)
        return analysis.summary_table(analysis.read_results(runs))["seed_deviation"].item()

    assert noise(9) == noise(9.1) == pytest.approx(0.1 / 3**0.5)


@pytest.mark.parametrize(
    ("kept", "shares"),
    [("abc", [(1, 3)]), ("ab", [(1, 3), (2, 3)]), ("ac", [(2, 3)]), ("a", [])],
)
def test_differences_that_the_test_set_cannot_check_still_count(kept, shares):
    # On 1,000 examples, a's lead of 2 points over b is within the test set's luck; c is far behind.
    runs = families({"a": [10, 10.1] * 2, "b": [12, 12.1] * 2, "c": [50, 50.1] * 2})
    runs["folder"] = runs["family"] + runs["train_seed"].astype(str)
    for run in runs[runs["family"].isin(list(kept))].itertuples():
        wrong = np.roll(np.arange(1000) < round(10 * run.top1_err), 200 * "abc".index(run.family))
        Path(run.folder).mkdir()
        np.savez(f"{run.folder}/examples.npz", top1_err=100.0 * wrong)
    (comparison,) = comparisons_of(analysis.read_results(runs))
    found = [re.findall(r"(\d+) of (\d+)", finding) for finding in findings(comparison)]
    assert found == [[tuple(map(str, share))] for share in shares]
