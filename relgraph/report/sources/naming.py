"""Names for the tasks and graphs of run folders: as short as can be, but never one for two."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from relgraph.datasets.sources import OF_TABLES, OF_TEXT
from relgraph.report.columns import budget_in_words, key_columns
from relgraph.runs.identity import digest_of
from relgraph.runs.tasks import Settings, told_apart

_OF_THE_DATA: tuple[str, ...] = ("data", "all_files", "classes", "TRAIN.IM_SIZE", "DATA.CHANNELS")
_OF_THE_DATA += ("DATA.PROBLEM", "problem", *OF_TEXT, *OF_TABLES)
_OF_THE_RECIPE = ("OPTIM.", "TRAIN.", "BN.", "DATA.", "DISTILL.", "TUNE.", "MODEL.PARAM")
_NOT_OF_THE_RECIPE = (*_OF_THE_DATA, "TRAIN.DATASET")
_LAST_RESORTS = (
    "TUNE.KEYS",
    "TUNED.PROCEDURE",
    "validation",
    "measured_on",
    "model",
    "optimizer",
    "MODEL.BASE_DIM_LIST",
    "MODEL.BASE_DIM_FIRST",
)


def task_columns(tasks: dict[str, Settings], given: dict[str, str]) -> dict[str, dict[str, Any]]:
    """By key. `given` has a task's name by that of its folder.

    A `family` is a task without its budget, so that it is one line in a plot against budgets.
    """
    names = {key: (given.get(s["TASK"]) or s["TASK"], s) for key, s in tasks.items()}
    data = {
        key: (s["TRAIN.DATASET"], {name: s[name] for name in _OF_THE_DATA if name in s})
        for key, s in tasks.items()
    }
    datasets = told_apart(data)
    families: dict[str, str] = {}
    for dataset in set(datasets.values()):
        families |= _named(
            {
                key: (s["MODEL.TYPE"], {n: v for n, v in s.items() if n not in ("budget", "TASK")})
                for key, s in tasks.items()
                if datasets[key] == dataset
            }
        )
    short = _named(names, _spell)
    if len(set(short.values())) < len(short):  # Two budgets round alike.
        short = _named(names)
    return {
        key: {
            "task": short[key],
            "dataset": datasets[key],
            "family": families[key],
            "metric": "both" if len(s["budget"]) > 1 else next(iter(s["budget"])),
            "budget": next(iter(s["budget"].values())),
            "budget_on": s.get("measured_on", ""),
            "recipe": "; ".join(
                f"{name}={value}"
                for name, value in sorted(s.items())
                if name.startswith(_OF_THE_RECIPE)
                and name not in _NOT_OF_THE_RECIPE
                and name not in s.get("TUNE.KEYS", ())
                and value != ""
            ),
        }
        for key, s in tasks.items()
    }


def varied_keys(tasks: Iterable[Settings]) -> list[str]:
    """The config keys in which some tasks of one family differ, as a grid's do."""
    first: dict[str, Settings] = {}
    varied = set()
    for task in tasks:
        other = first.setdefault(task["MODEL.TYPE"], task)
        varied |= {name for name in task | other if task.get(name) != other.get(name)}
    return key_columns(sorted(varied - {"TUNED.PROCEDURE"}))


def _named(
    tasks: dict[str, tuple[str, Settings]], spell: Callable[[str, Any], str] = "{}={}".format
) -> dict[str, str]:
    """Some settings mostly follow from others, and are named only where nothing else differs."""

    def part(settings: Settings, is_last: bool) -> Settings:
        return {name: v for name, v in settings.items() if (name in _LAST_RESORTS) == is_last}

    names = told_apart({key: (name, part(s, False)) for key, (name, s) in tasks.items()}, spell)
    return told_apart({key: (names[key], part(s, True)) for key, (_, s) in tasks.items()})


def _spell(name: str, value: Any) -> str:
    if name == "budget":
        return " ".join(budget_in_words(n, metric) for metric, n in value.items())
    return f"{name}={value}"


def graph_names(runs: list[dict[str, Any]]) -> list[str]:
    """One name for each wiring in all tasks, and within a task one for each model."""
    first_names: dict[object, str] = {}
    edges_by_name, by_model = defaultdict(set), {}
    for run in (run for run in runs if "model" in run):
        model = run["model"]
        edges = digest_of([g.digest for g in model.graphs] or model.name + model.structure_code)
        name = first_names.setdefault((edges, run["role"]), run["graph"])
        edges_by_name[name].add(edges)
        by_model[run["digest"]] = name, edges

    names, models_by_name = [], defaultdict(set)
    for run in runs:
        name, edges = by_model.get(run["digest"], (run["graph"], ""))
        names.append(f"{name} #{edges[:6]}" if edges and len(edges_by_name[name]) > 1 else name)
        models_by_name[run["task"], names[-1]].add(run["digest"])
    return [
        f"{name} #{run['digest'][:6]}" if len(models_by_name[run["task"], name]) > 1 else name
        for run, name in zip(runs, names, strict=True)
    ]
