"""What the report holds, in its order."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from relgraph.report import answers, conclusions, gains
from relgraph.report.caveats import caveats
from relgraph.report.columns import label
from relgraph.report.comparison import Comparison
from relgraph.report.output import tables
from relgraph.report.output.markup import Table
from relgraph.report.output.pictures import Image, rendered
from relgraph.report.plots import comparisons, correlations, learning, ranking, scaling, structure
from relgraph.report.plots.style import MAX_SHOWN, NothingToPlot
from relgraph.report.results import Results, by_score, comparisons_of, tasks_of
from relgraph.report.task import Task

MAX_ILLUSTRATED_TASKS, MAX_ILLUSTRATED_COMPARISONS = 24, 8
ILLUSTRATED_OF_MANY = 4
"""Of more tasks than that, the first few serve as examples."""

_FIGURES: dict[Callable[..., Figure], str] = {
    ranking.plot_comparison: "Means with 95% intervals. The dots are single seeds, or repeats.",
    ranking.plot_tuning: "Each trial's validation score against each tuned key.",
    ranking.plot_tuning_progress: "The best validation score after so many trials.",
    scaling.plot_scaling: (
        "Means, and each model's curve in its 95% band; dotted where the points fix none. Of up to "
        "seven models."
    ),
    scaling.plot_pareto: "Each model's mean against each cost. Noise can decide who is on a front.",
    structure.plot_sweet_spot: "Mean error in bins of clustering and path length.",
    structure.plot_measures: (
        "Each graph's mean error against its measures, with one deviation over the seeds. A curve "
        "is drawn only where a test finds one."
    ),
    structure.plot_best_graphs: "The best graphs, by validation where there is any.",
    learning.plot_learning_curves: "Mean score during training, in bands of one deviation.",
    comparisons.plot_controls: "Graphs against their controls. Left of 0, the graph is better.",
    comparisons.plot_budgets: (
        "Score against budget, for up to twelve lines. Bars are one deviation over the seeds."
    ),
    comparisons.plot_distributions: (
        "Distributions of the graphs' mean errors (EDFs), for up to four tasks a panel."
    ),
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


@dataclass
class Document:
    conclusion: list[str]
    notes: list[str]
    sections: list[Section]

    @property
    def parts(self) -> list[Table | Image]:
        return [part for section in self.sections for part in section.parts]


def compose(results: Results) -> Document:
    """Tasks that are ranked by different scores share no table or figure."""
    parts = by_score(results)
    documents = list(map(_of_one_score, parts))
    sections = []
    for part, document in zip(parts, documents, strict=True):
        for section in document.sections:
            if parts[1:]:
                section.anchor = f"{part.error}-{section.anchor}"
                section.title += f" ({label(part.error)})"
                section.parts = [p._replace(name=f"{part.error}-{p.name}") for p in section.parts]
            sections.append(section)
    notes = dict.fromkeys(note for document in documents for note in document.notes)
    return Document(conclusions.conclusion(results), list(notes), sections)


def _of_one_score(results: Results) -> Document:
    def figures(*plots: Callable[..., Figure]) -> Iterator[Image]:
        return _images(plots, results)

    tasks = tasks_of(results)
    general = [
        Section(
            "pareto",
            "Scores against every cost",
            [*figures(scaling.plot_pareto)],
            caveats=[*gains.unmeasured(results)],
        ),
        Section("tasks", "Graphs against their baselines", [*tables.overview(results)]),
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
    compared = [
        each for each in comparisons_of(results) if len(each.models) > 1 or len(each.trials)
    ]
    notes = list(results.notes)
    illustrated = len(tasks) if len(tasks) <= MAX_ILLUSTRATED_TASKS else ILLUSTRATED_OF_MANY
    if illustrated < len(tasks):
        notes.append(f"Only the first {illustrated} tasks have figures; --task picks others.")
    if len(compared) > MAX_ILLUSTRATED_COMPARISONS:
        notes.append(f"Only the first {MAX_ILLUSTRATED_COMPARISONS} comparisons have figures.")
    if len(tasks) > MAX_SHOWN:
        notes.append(
            f"A figure that compares tasks has room for {MAX_SHOWN} lines or panels at most."
        )
    each = [
        _task_section(results, task, stem, illustrated=number < illustrated)
        for number, (task, stem) in enumerate(zip(tasks, _file_stems(results.tasks), strict=True))
    ]
    stems = _file_stems([f"compare {comparison.name}" for comparison in compared])
    first = [
        _comparison_section(results, comparison, stem, number < MAX_ILLUSTRATED_COMPARISONS)
        for number, (comparison, stem) in enumerate(zip(compared, stems, strict=True))
    ]
    sections = [
        *_scaling_sections(results),
        *first,
        *(section for section in general if section.parts),
        *each,
    ]
    return Document([], notes, sections)


def _scaling_sections(results: Results) -> Iterator[Section]:
    scalings = gains.with_curves(results)
    stems = _file_stems([f"scaling {each.name}" for each in scalings])
    for each, stem in zip(scalings, stems, strict=True):
        own = [*tables.curves(each, results.error), *tables.crossings(each)]
        yield Section(
            stem,
            f"Scaling: {each.name}",
            [*_images([scaling.plot_scaling] if each is scalings[0] else [], results)]
            + [table._replace(name=f"{stem}-{table.name}") for table in own],
            list(gains.crossed(each)),
            list(gains.limits(each)),
            gains.gain(each),
        )


def _comparison_section(
    results: Results, comparison: Comparison, stem: str, illustrated: bool
) -> Section:
    def figures(*plots: Callable[..., Figure]) -> Iterator[Image]:
        return _images(plots if illustrated else (), results, comparison.name)

    parts: list[Table | Image] = [
        *figures(ranking.plot_comparison),
        *tables.ranking(comparison),
        *tables.costs(comparison),
        *tables.pairs(comparison),
        *figures(ranking.plot_tuning, ranking.plot_tuning_progress),
    ]
    return Section(
        stem,
        f"Ranking: {comparison.name}",
        [part._replace(name=f"{stem}-{part.name}") for part in parts],
        answers.findings(comparison),
        answers.doubts(comparison),
        answers.answer(comparison),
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
