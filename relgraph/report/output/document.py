"""What the report holds, in its order."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from relgraph.report import conclusions
from relgraph.report.caveats import caveats
from relgraph.report.output import tables
from relgraph.report.output.markup import Table
from relgraph.report.output.pictures import Image, rendered
from relgraph.report.plots import comparisons, correlations, learning, structure
from relgraph.report.plots.style import MAX_SHOWN, NothingToPlot
from relgraph.report.results import Results, tasks_of
from relgraph.report.task import Task

MAX_ILLUSTRATED_TASKS = 24

_FIGURES: dict[Callable[..., Figure], str] = {
    structure.plot_sweet_spot: "Mean error in bins of clustering and path length.",
    structure.plot_measures: "Each graph's mean error against its measures.",
    structure.plot_best_graphs: "The graphs with the lowest mean error.",
    learning.plot_learning_curves: "Error over the epochs, averaged over the seeds.",
    comparisons.plot_controls: "Graphs against their controls. Left of 0, the graph is better.",
    comparisons.plot_budgets: "Error against budget. Bars are one deviation over the seeds.",
    comparisons.plot_distributions: "Distributions of the graphs' mean errors (EDFs).",
    correlations.plot_task_correlations: "Pearson correlation between tasks, over shared graphs.",
    correlations.plot_epoch_correlations: (
        "Pearson correlation of each epoch's errors with the last."
    ),
    correlations.plot_sample_agreement: (
        "How well a random sample of the graphs finds the sweet spot of all, and the heat map of "
        "the other graphs. Medians of 100 samples."
    ),
}


@dataclass
class Section:
    anchor: str
    title: str
    parts: list[Table | Image]
    sentences: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    verdict: str = ""
    """Of a task."""


@dataclass
class Document:
    headline: str
    family_conclusions: list[str]
    overview: list[Table]
    notes: list[str]
    sections: list[Section]

    @property
    def parts(self) -> list[Table | Image]:
        return [*self.overview, *(part for section in self.sections for part in section.parts)]


def compose(results: Results) -> Document:
    def figures(*plots: Callable[..., Figure]) -> Iterator[Image]:
        return _images(plots, results)

    general = [
        Section("noise", "Seed noise", [*tables.noise(results)]),
        Section(
            "families",
            "Families at equal cost",
            [*tables.families(results), *figures(comparisons.plot_budgets)],
        ),
        Section("distributions", "Error distributions", [*figures(comparisons.plot_distributions)]),
        Section(
            "agreement",
            "What carries over",
            [
                *figures(correlations.plot_task_correlations),
                *tables.correlations(results),
                *figures(correlations.plot_epoch_correlations, correlations.plot_sample_agreement),
            ],
        ),
    ]
    tasks = tasks_of(results)
    notes = list(results.notes)
    if len(tasks) > MAX_ILLUSTRATED_TASKS:
        notes.append(
            f"Only the first {MAX_ILLUSTRATED_TASKS} tasks have figures; --task picks others."
        )
    if len(tasks) > MAX_SHOWN:
        notes.append(
            f"A figure that compares tasks has room for the first {MAX_SHOWN} lines or panels."
        )
    each = [
        _task_section(results, task, stem, illustrated=number < MAX_ILLUSTRATED_TASKS)
        for number, (task, stem) in enumerate(zip(tasks, _file_stems(results.tasks), strict=True))
    ]
    return Document(
        conclusions.headline(results),
        list(conclusions.family_conclusions(results)),
        list(tables.overview(results)),
        notes,
        [section for section in general if section.parts] + each,
    )


def _task_section(results: Results, task: Task, stem: str, *, illustrated: bool) -> Section:
    def figures(*plots: Callable[..., Figure]) -> Iterator[Image]:
        return _images(plots if illustrated else (), results, task.name)

    parts: list[Table | Image] = [
        *tables.best_graphs(results, task.name),
        *figures(structure.plot_sweet_spot, structure.plot_measures),
        *tables.effects(results, task.name),
        *figures(comparisons.plot_controls),
        *tables.controls(results, task.name),
        *figures(learning.plot_learning_curves),
        *figures(*([structure.plot_best_graphs] if len(task.graphs) > 1 else [])),
    ]
    return Section(
        f"task-{stem}",
        task.name,
        [part._replace(name=f"{stem}-{part.name}") for part in parts],
        conclusions.findings(results, task),
        caveats(task),
        conclusions.verdict(task),
    )


def _images(plots: Iterable[Callable[..., Figure]], *arguments: object) -> Iterator[Image]:
    for plot in plots:
        try:
            figure = plot(*arguments)
        except NothingToPlot:
            continue
        yield rendered(figure, plot.__name__.removeprefix("plot_"), _FIGURES[plot])


def _file_stems(names: list[str]) -> list[str]:
    """Safe in every file system and in LaTeX, and distinct whatever the case."""
    stems: dict[str, str] = {}
    for name in names:
        stem = base = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60].strip("_-") or "task"
        number = 1
        while stem.lower() in stems:
            stem = f"{base}_{(number := number + 1)}"
        stems[stem.lower()] = stem
    return list(stems.values())
