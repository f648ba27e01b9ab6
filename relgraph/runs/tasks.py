"""A task is one data set, model, recipe and budget. Only the runs of one task are ever pooled."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from relgraph.config.tree import KEYS
from relgraph.runs.identity import before_tuning, digest_of, procedure_of

SEARCH_KEYS = ("RGRAPH.UPPER", "MATCH.METHOD", "MATCH.SCALE_STEM", "MATCH.MULTIPLE")

_OF_ONE_MODEL: tuple[str, ...] = ("graphs", "MODEL.STRUCTURE", "RGRAPH.CONTROL", "fitted_model")
_OF_ONE_MODEL += ("structure", "flops", "params", "cost")
Settings = dict[str, Any]


def task_settings(
    run_settings: Settings, config: Mapping[str, Any], folder_name: str, weights: str
) -> Settings:
    """What a run shares with the others of its task.

    `config` is the fitted one, by dotted key. `weights` stands for the file of initial weights.
    """
    shared = before_tuning(run_settings)
    if procedure := procedure_of(run_settings):
        shared["TUNE.KEYS"] = list(procedure["own"])
        own = {n: v for n, v in procedure["own"].items() if v != KEYS[n].default}
        shared |= own | {
            "TUNE.TRIALS": procedure["trials"],
            "TUNED.PROCEDURE": digest_of(procedure),
        }
    return {
        **{name: value for name, value in shared.items() if name not in _OF_ONE_MODEL},
        "TASK": folder_name,
        "TRAIN.WEIGHTS": weights,
        "RGRAPH.DIM_LIST": list(config["FITTED.FROM_DIM_LIST"]),
        "RGRAPH.DIM_FIRST": config["FITTED.FROM_DIM_FIRST"],
        **{name: config[name] for name in SEARCH_KEYS},
        **({} if config["TRAIN.AUTO_MATCH"] else {"TRAIN.AUTO_MATCH": False}),
    }


def told_apart(
    tasks: Mapping[str, tuple[str, Settings]], spell: Callable[[str, Any], str] = "{}={}".format
) -> dict[str, str]:
    """Each label, followed by the settings in which the tasks of that label differ."""
    by_label = defaultdict(list)
    for label, settings in tasks.values():
        by_label[label].append(settings)

    def name(label: str, own: Settings) -> str:
        differing = [n for n in own if any(other.get(n) != own[n] for other in by_label[label])]
        return " ".join([label, *(spell(n, own[n]) for n in differing)])

    return {key: name(*task) for key, task in tasks.items()}
