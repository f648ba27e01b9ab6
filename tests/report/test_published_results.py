"""The figures of the paper's own results, from its tidy table and from its arrays."""

import numpy as np
import pandas as pd
import pytest

from relgraph import InputError, analysis

EXPECTED = {
    "cnn6_imagenet": (48.268, 46.728, 46.847, 0.300, 0.703, 1.572, 2.752),
    "efficientnet_imagenet": (25.587, 25.070, 25.277, 0.123, 0.695, 1.408, 2.308),
    "mlp_cifar10": (33.344, 31.984, 32.648, 0.081, 0.719, 1.540, 3.507),
    "resnet34_imagenet": (25.725, 24.567, 24.671, 0.098, 0.636, 1.580, 2.522),
    "resnet34sep_imagenet": (28.387, 27.172, 27.347, 0.098, 0.703, 1.572, 2.529),
    "resnet50_imagenet": (23.093, 22.419, 22.583, 0.430, 0.703, 1.572, 2.281),
}
FIGURES = ["baseline_err", "best_err", "held_out_err"]
FIGURES += [f"{name}_{end}" for name in ("clustering", "path_length") for end in ("low", "high")]


@pytest.mark.parametrize(
    "source",
    ["published_results.csv.gz", pytest.param("graph2nn/final_results", marks=pytest.mark.slow)],
)
def test_the_published_figures(shared, source):
    results = analysis.read_results(shared / "reference" / source)
    summary = analysis.summary_table(results)
    assert {task: tuple(row) for task, row in summary[FIGURES].round(3).iterrows()} == EXPECTED
    undecided = summary.index[~summary["best_beats_baseline"]]
    assert list(undecided) == ["efficientnet_imagenet", "mlp_cifar10"]
    pairs = analysis.task_correlations(results).set_index(["task", "other"])
    pair = pairs.loc["resnet34_imagenet", "resnet34sep_imagenet"]
    assert (pair["graphs"], round(pair["pearson"], 3)) == (52, 0.928)
    if source.endswith(".gz"):  # The arrays hold the last epoch only.
        epochs = analysis.epoch_correlations(results).set_index(["task", "epoch"])
        assert round(epochs["pearson"]["resnet34_imagenet", 3], 3) == 0.925
        assert (results.runs["status"] == "unfinished").sum() == 2


def save_arrays(folder, seed, rows, epoch=100):
    """Each row is a transform, a sparsity and an error."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [
        [name, "x", "16.0", "ws", str(sparsity), "0.2", "-", "3.0"] for name, sparsity, _ in rows
    ]
    np.save(folder / f"names_toy_seed{seed}_epoch{epoch}.npy", np.array(names))
    numbers = [[[1, 1, 1, error, 1, 16, 64, seed]] for *_, error in rows]
    np.save(folder / f"results_toy_seed{seed}_epoch{epoch}.npy", np.array(numbers, float))


def test_arrays_are_matched_by_graph_and_measured(tmp_path):
    import networkx as nx

    from relgraph import ws_flex

    rows = [("convtalk", 0.25, 10), ("convbasic", 1, 20), ("convtalk", 0.5, 30)]
    save_arrays(tmp_path / "toy_seed1", 1, rows)
    save_arrays(tmp_path / "toy_seed2", 2, [("convbasic", 1, 22), ("convtalk", 0.25, 12)])
    save_arrays(tmp_path / "toy_seed2", 2, [("convtalk", 0.5, 1)], epoch=5)
    results = analysis.read_results(tmp_path)
    graphs = analysis.graph_table(results)
    assert graphs["error"].to_dict() == {"ws-16-0.25-0.2-3": 11, "ws-16-0.5-0.2-3": 30}
    assert graphs["difference"].iloc[0] == -10
    assert graphs["clustering"].iloc[0] == pytest.approx(
        nx.average_clustering(ws_flex(16, 0.25, 0.2, 3).to_networkx())
    )
    assert (results.runs["status"] == "unfinished").sum() == 1
    one_file = analysis.read_results(tmp_path / "toy_seed1/names_toy_seed1_epoch100.npy")
    pd.testing.assert_frame_equal(one_file.runs, analysis.read_results(tmp_path / "toy_seed1").runs)


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (None, "cannot read .*names_toy"),
        (np.array([["convtalk"] * 8] * 2), "has shape"),
        (np.array([["mystery"] * 8]), "row 1: the transform 'mystery'"),
        (np.array([["convtalk"] * 8]), "not all numbers"),
        (np.array([[{}] * 8]), "pickles are never opened"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, names, complaint):
    save_arrays(tmp_path, 1, [("convtalk", 0.25, 10)])
    (tmp_path / "names_toy_seed1_epoch100.npy").unlink()
    if names is not None:
        np.save(tmp_path / "names_toy_seed1_epoch100.npy", names)
    with pytest.raises(InputError, match=complaint):
        analysis.read_results(tmp_path)
