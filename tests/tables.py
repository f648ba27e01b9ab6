"""Simulated results, whose truth is known."""

import numpy as np
import pandas as pd

from relgraph.analysis import read_results, summary_table


def simulated(truth, seeds=3, *, baseline=30.0, noise=0.3, shared=0.0, seed=0, task="toy"):
    """`truth` has each graph's expected error, or is a function of its measures and a count.

    `noise` may give a deviation for the baseline and each graph. `shared` is that of what a seed
    does to all models alike.
    """
    rng = np.random.default_rng(seed)
    count = truth[1] if isinstance(truth, tuple) else len(truth)
    models = pd.DataFrame(
        {
            "task": task,
            "graph": ["dense", *(f"g{number}" for number in range(count))],
            "baseline": [True] + [False] * count,
            "clustering": [1, *rng.uniform(0, 1, count).round(4)],
            "path_length": [1, *rng.uniform(1, 4, count).round(4)],
        }
    )
    expected = truth[0](models[1:]) if isinstance(truth, tuple) else truth
    luck = np.reshape(noise, (-1, 1)) * rng.normal(size=(count + 1, seeds))
    errors = np.r_[baseline, expected][:, None] + luck + shared * rng.normal(size=seeds)
    runs = models.loc[models.index.repeat(seeds)].reset_index(drop=True)
    return runs.assign(train_seed=[*range(1, seeds + 1)] * (count + 1), top1_err=errors.ravel())


def valley(graphs):
    """Best at a path length of 2, and 1 point better there than the baseline."""
    return 29 + (graphs["path_length"] - 2) ** 2


def by_hand(errors, **columns):
    """`errors` maps each model to its errors on seeds 1, 2, ...; None is a missing run."""
    return pd.DataFrame(
        {"graph": name, "baseline": name == "dense", "train_seed": seed, "top1_err": error}
        | columns
        for name, seeds in errors.items()
        for seed, error in enumerate(seeds, start=1)
        if error is not None
    )


def summary_of(*sources, **options):
    """Of the only task."""
    table = summary_table(read_results(*sources, **options))
    assert len(table) == 1
    return table.iloc[0]
