"""What the report holds, in its order: sections of sentences, tables and figures."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from relgraph.report import agreement, conclusions, graph_plots, model_plots, page_tables
from relgraph.report.figures import MAX_SHOWN, Image, NothingToPlot, rendered
from relgraph.report.results import Results
from relgraph.report.tables import summary_table

Part = page_tables.Table | Image
Item = page_tables.Table | Callable[..., Figure]

MAX_ILLUSTRATED_TASKS, MAX_ILLUSTRATED_COMPARISONS = 24, 8
ILLUSTRATED_OF_MANY = 4
"""Of too many tasks to illustrate, so many serve as examples."""

_CAPTIONS = {
    "comparison": "Means with 95% intervals. The dots are single seeds, or repeats.",
    "tuning": "Each trial's validation score against each tuned key.",
    "tuning_progress": "The best validation score after so many trials.",
    "scaling": "Up to seven models' means, with curves in 95% bands; dotted where none is fixed.",
    "pareto": "Each model's mean against each cost. Noise can decide who is on a front.",
    "sweet_spot": "Mean error in bins of clustering and path length.",
    "measures": "Each graph's mean error ± one deviation, with a curve where a test finds one.",
    "best_graphs": "The best graphs, by validation where there is any.",
    "learning_curves": "Mean score during training, in bands of one deviation.",
    "controls": "Graphs against their controls. Left of 0, the graph is better.",
    "budgets": "Score against budget, for up to twelve lines. Bars are one deviation.",
    "distributions": "Distributions of the graphs' mean errors, for up to four tasks a panel.",
    "task_correlations": "Pearson correlation between tasks, over shared graphs.",
    "epoch_correlations": "Pearson correlation of each epoch's errors with the last.",
    "sample_agreement": (
        "How well a random sample of the graphs finds the sweet spot of all, and the heat map of "
        "the other graphs. Medians of 100 samples."
    ),
}


@dataclass
class Section:
    anchor: str
    title: str
    parts: list[Part]
    verdict: str = ""
    findings: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def sections_of(results: Results) -> list[Section]:
    """Return the report's sections. Tasks that are ranked by different scores share none."""
    sections = []
    for part in results.by_score:
        for section in (*_scalings(part), *_comparisons(part), *_overviews(part), *_tasks(part)):
            if not results.error:
                section.anchor = f"{part.error}-{section.anchor}"
                section.title += f" ({part.score.label})"
                section.parts = _named(part.error, section.parts)
            sections.append(section)
    return sections


def notes_on(results: Results) -> list[str]:
    """Return what was noticed while reading, and what the report has no room to show."""
    notes = list(results.notes)
    tasks = max(len(part.tasks) for part in results.by_score)
    if tasks > MAX_ILLUSTRATED_TASKS:
        notes += [f"Only the first {ILLUSTRATED_OF_MANY} tasks have figures; --task picks others."]
    if max(len(part.comparisons) for part in results.by_score) > MAX_ILLUSTRATED_COMPARISONS:
        notes += [f"Only the first {MAX_ILLUSTRATED_COMPARISONS} comparisons have figures."]
    if tasks > MAX_SHOWN:
        notes += [f"A figure that compares tasks has room for {MAX_SHOWN} lines or panels at most."]
    return notes


def _scalings(results: Results) -> Iterator[Section]:
    stems = _file_stems(f"scaling {each.name}" for each in results.with_curves)
    for each, stem in zip(results.with_curves, stems, strict=True):
        figures = _parts([model_plots.plot_scaling], results, draw=stem == stems[0])
        tables = _parts([page_tables.curves(each), page_tables.crossings(each)])
        yield Section(
            stem,
            f"Scaling: {each.name}",
            figures + _named(stem, tables),
            conclusions.gain(each),
            list(conclusions.scaling_findings(each)),
            list(conclusions.scaling_caveats(each)),
        )


def _comparisons(results: Results) -> Iterator[Section]:
    compared = [c for c in results.all_comparisons if len(c.models) > 1 or len(c.trials)]
    stems = _file_stems(f"compare {each.name}" for each in compared)
    for number, (each, stem) in enumerate(zip(compared, stems, strict=True)):
        items: list[Item] = [
            model_plots.plot_comparison,
            page_tables.ranking(each),
            page_tables.costs(each),
            page_tables.pairs(each),
            model_plots.plot_tuning,
            model_plots.plot_tuning_progress,
        ]
        parts = _parts(items, results, each.name, draw=number < MAX_ILLUSTRATED_COMPARISONS)
        yield Section(
            stem,
            f"Ranking: {each.name}",
            _named(stem, parts),
            conclusions.answer(each),
            list(conclusions.comparison_findings(each)),
            list(conclusions.comparison_caveats(each)),
        )


def _overviews(results: Results) -> Iterator[Section]:
    if fronts := _parts([model_plots.plot_pareto], results):
        lacking = list(conclusions.unmeasured(results))
        yield Section("pareto", "Scores against every cost", fronts, caveats=lacking)
    summary = summary_table(results)
    contents: dict[tuple[str, str], list[Item]] = {
        ("tasks", "Graphs against their baselines"): [page_tables.overview(results, summary)],
        ("noise", "Seed noise"): [page_tables.noise(results, summary)],
        ("families", "Families at equal cost"): [
            *page_tables.families(results),
            model_plots.plot_budgets,
        ],
        ("distributions", "Error distributions"): [graph_plots.plot_distributions],
        ("agreement", "What carries over"): [
            agreement.plot_task_correlations,
            page_tables.correlations(results),
            agreement.plot_epoch_correlations,
            agreement.plot_sample_agreement,
        ],
    }
    for (anchor, title), items in contents.items():
        if parts := _parts(items, results):
            yield Section(anchor, title, parts)


def _tasks(results: Results) -> Iterator[Section]:
    tasks, stems = results.all_tasks, _file_stems(results.tasks)
    illustrated = len(tasks) if len(tasks) <= MAX_ILLUSTRATED_TASKS else ILLUSTRATED_OF_MANY
    for number, (task, stem) in enumerate(zip(tasks, stems, strict=True)):
        items: list[Item] = [
            page_tables.best_graphs(results, task),
            graph_plots.plot_sweet_spot,
            graph_plots.plot_measures,
            page_tables.effects(task),
            graph_plots.plot_controls,
            page_tables.controls(results, task),
            graph_plots.plot_learning_curves,
        ]
        if len(task.graphs) > 1:
            items.append(graph_plots.plot_best_graphs)
        yield Section(
            f"task-{stem}",
            task.name,
            _named(stem, _parts(items, results, task.name, draw=number < illustrated)),
            conclusions.task_verdict(results, task),
            list(conclusions.task_findings(results, task)),
            list(conclusions.task_caveats(task)),
        )


def _parts(items: list[Item], *arguments: object, draw: bool = True) -> list[Part]:
    """Keep the tables that have rows, and draw with these arguments the plots that have data."""
    parts: list[Part] = []
    for item in items:
        if isinstance(item, page_tables.Table):
            if len(item.cells):
                parts.append(item)
        elif draw:
            name = item.__name__.removeprefix("plot_")
            with suppress(NothingToPlot):
                parts.append(rendered(item(*arguments), name, _CAPTIONS[name]))
    return parts


def _named(stem: str, parts: list[Part]) -> list[Part]:
    return [part._replace(name=f"{stem}-{part.name}") for part in parts]


def _file_stems(names: Iterable[str]) -> list[str]:
    """Return stems that are safe in any file system and in LaTeX, and distinct in any case."""
    stems: dict[str, str] = {}
    for name in names:
        stem = base = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60].strip("_-") or "task"
        number = 1
        while stem.lower() in stems:
            number += 1
            stem = f"{base}_{number}"
        stems[stem.lower()] = stem
    return list(stems.values())
