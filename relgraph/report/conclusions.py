"""What the results show, in plain words."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from relgraph.common.text import counted
from relgraph.fitting.fitted import MAX_GAP
from relgraph.report.answers import answer, cheaper_rivals, has_winner, is_tested_against_all
from relgraph.report.caveats import examples
from relgraph.report.columns import BASELINE, FINISHED, GRAPH, STRUCTURE, label, short_label
from relgraph.report.comparison import Comparison
from relgraph.report.effects import ALL_GRAPHS, controls_table, effects_table
from relgraph.report.gains import gain, with_curves
from relgraph.report.rankings import task_summary
from relgraph.report.results import Results, comparisons_of, tasks_of
from relgraph.report.scores import (
    in_points,
    is_maximised,
    is_percent,
    number_form,
    with_unit,
)
from relgraph.report.stats.noise import ALPHA, seeds_needed
from relgraph.report.task import SWEET_SPOT_LEVEL, Task

_CONTROLS = {
    "shuffle": "shuffled copies",
    "mask": "random masks with as many weights",
    "unfitted": "the same graphs at the starting widths",
}


def conclusion(results: Results) -> list[str]:
    """The answer first. Where only the graphs of one task meet, that is the verdict on them."""
    compared = [each for each in comparisons_of(results) if len(each.models) > 1]
    has_graphs = (results.runs["role"] == GRAPH).any()
    is_tuned = results.runs["tune_trials"].notna().any()
    has_rivals, gains = (results.runs["role"] == STRUCTURE).any(), map(gain, with_curves(results))
    on_graphs, answers = headline(results) + _reservations(compared), list(map(answer, compared))
    lacking = int((results.runs["status"] != FINISHED).sum())
    uncounted = f" Not counted: {lacking:,} of {len(results.runs):,} runs, which did not finish."
    if not any(is_tuned or has_rivals or len(each.tasks) > 1 for each in compared):
        first, *rest = on_graphs, *answers
    else:
        overall = [_overall(compared)] if len(compared) > 1 else []
        first, *rest = *overall, *answers, *([on_graphs] if has_graphs else [])
    return [first + (uncounted if lacking else ""), *gains, *rest]


def _overall(compared: list[Comparison]) -> str:
    fair = (each for each in compared if has_winner(each) and cheaper_rivals(each).empty)
    wins = Counter(each.models.index[0] for each in fair)
    each = examples(f"{name} in {count}" for name, count in wins.most_common())
    text = f"Clearly the best at equal cost, of {len(compared)} comparisons: {each}."
    if not wins:
        text = (
            f"None of the {len(compared)} comparisons shows one model clearly ahead of all others "
            "at equal cost."
        )
    if large := sum(not is_tested_against_all(each) for each in compared):
        text += f" In {large}, the many models are tested against the baseline only."
    return text


def _reservations(compared: list[Comparison]) -> str:
    """Where a comparison sees a graph's win in its task otherwise."""
    outdone = unconfirmed = dearer = 0
    for comparison in compared:
        models, pairs = comparison.models, comparison.pairs
        for task in (task for task in comparison.tasks if task.best_beats_baseline):
            own = models[models["task"] == task.name]
            graph, dense = own[own["graph"] == task.graphs.index[0]], own[own["role"] == BASELINE]
            outdone += graph["error"].min() > models["error"][models["role"] == BASELINE].min()
            dearer += (1 + graph["gap"]).min() > (1 + MAX_GAP) * (1 + dense["gap"]).min()
            listed = pairs[pairs[["a", "b"]].isin([*graph.index, *dense.index]).all(axis=1)]
            unconfirmed += not (
                listed["a"].isin(graph.index) & listed["differs"].fillna(False)
            ).all()
    words = {
        f"that graph costs over {MAX_GAP:.0%} more than the baseline": dearer,
        "the dense model of another task is ahead of that graph": outdone,
        "that rests on pooling the models' noise, and the stricter ranking does not confirm it": (
            unconfirmed
        ),
    }
    return "".join(f" In {counted(n, 'task')}, {text}." for text, n in words.items() if n)


def headline(results: Results) -> str:
    """Of the graphs against their own tasks' baselines."""
    tasks = tasks_of(results)
    verdicts = [task.best_beats_baseline for task in tasks]
    wins, undecided = verdicts.count(True), verdicts.count(None)
    beyond = "by more than seed noise and the choice among graphs can explain"
    another_wins = any(task.winners and not task.best_beats_baseline for task in tasks)
    opening = str.capitalize if another_wins else "No winner: {}".format
    if len(tasks) == 1:
        text = {
            True: f"The best graph beats the dense baseline {beyond}.",
            False: opening(f"the best graph does not beat the dense baseline {beyond}."),
            None: f"No verdict on graphs against the dense baseline: {tasks[0].obstacle}.",
        }[verdicts[0]]
    elif undecided == len(tasks):
        text = (
            f"None of the {len(tasks)} tasks allows a verdict on graphs against a dense baseline."
        )
    else:
        share = f"{wins} of the {len(tasks)}" if wins < len(tasks) else f"all {wins}"
        text = f"In {share} tasks the best graph beats the dense baseline {beyond}."
        if not wins:
            text = opening(f"in no task does the best graph beat the dense baseline {beyond}.")
        text += f" There is no verdict for {counted(undecided, 'task')}." if undecided else ""
        if 0 < wins <= max(1, ALPHA * len(tasks)) and len(tasks) - undecided > 2:
            text += " Among so many tasks, that may itself be luck."
    if another_wins:
        text += " Another graph than the best does beat it; see below."
    return text


def verdict(task: Task) -> str:
    def shown(value: float) -> str:
        return with_unit(value, task.error)

    if task.best is None:
        dense = ""
        if task.baseline is not None:
            dense = f" The baseline's {label(task.error)} is {shown(task.baseline['error'])}."
        for name, own in task.models[task.models["role"] == STRUCTURE][:1].iterrows():
            dense += f" The structure that ranks first, {name}, has {shown(own['error'])}."
        is_waiting = GRAPH in set(task.runs["role"]) or not dense
        return f"No graph has a finished run.{dense}" if is_waiting else dense.strip()
    summary, is_search = task_summary(task), len(task.graphs) > 1
    subject = f"The best of {len(task.graphs):,} graphs" if is_search else "The graph"
    subject += f" on validation data, {task.best.name}," if is_search and task.chosen_by else ""
    text = f"{subject} has {shown(summary['best_err'])} {label(task.error)}"
    if task.baseline is not None:
        text += f" against the baseline's {shown(summary['baseline_err'])}"
    if task.obstacle:
        return f"{text}. There is no verdict: {task.obstacle}.{_other_winners(task)}"
    if task.best_beats_baseline:
        text += ", which is more than luck."
    elif summary["best_difference_interval"][0] > 0:
        text += ": it is worse, by more than noise."
    elif round(summary["best_difference"], 8) == 0:
        text += ": they tie."
    elif summary["best_difference"] > 0:
        text += ": it is worse, though noise could explain that."
    else:
        text += ", which noise could explain."
    if is_search and summary["held_out_gain_interval"] and not task.chosen_by:
        held, (low, high) = summary["held_out_gain"], summary["held_out_gain_interval"]
        form = f"+{number_form(task.error)}"
        text += (
            f" On seeds that did not pick it, expect {shown(summary['held_out_err'])}: a gain of "
            f"{in_points(held, task.error, '+')} (95% interval {low:{form}} to {high:{form}})."
        )
    return text + _other_winners(task)


def _other_winners(task: Task) -> str:
    if task.best_beats_baseline or not task.winners:
        return ""
    others = counted(len(task.winners), "other graph")
    return f" The baseline is beaten by {others}, first {task.winners[0]}."


def findings(results: Results, task: Task) -> list[str]:
    """What else a task shows, after its verdict."""
    return [*_sweet_spot(task), *_noise(task), *_effects(results, task), *_controls(results, task)]


def _sweet_spot(task: Task) -> Iterator[str]:
    if box := task.sweet_spot:
        (c_low, c_high), (l_low, l_high) = box
        yield (
            f"The sweet spot spans clustering {c_low:.3f} to {c_high:.3f} and path length "
            f"{l_low:.3f} to {l_high:.3f}. It is the box around the graphs that are not measurably "
            f"worse than the best: {task.near_best.sum():,} of {len(task.graphs):,}."
        )
    elif task.spread and task.spread.p_value >= SWEET_SPOT_LEVEL:
        yield (
            "There is no sweet spot: the graphs do not clearly differ by more than seed noise "
            f"(p = {task.spread.p_value:.2g}, where {SWEET_SPOT_LEVEL} is needed)."
        )
    elif len(task.graphs) > 1:
        lacking = "the graphs' measures are" if task.spread else "seed noise is"
        yield f"There is no sweet spot, as {lacking} unknown."


def _noise(task: Task) -> Iterator[str]:
    if not task.noise:
        return
    std = in_points(task.noise.std, task.error)
    text = f"In a comparison, a run's seed noise is {std} (one deviation)"
    if task.spread:
        text += f", which explains {task.spread.noise_share:.0%} of the variance between graphs"
    needed = seeds_needed(0.5, task.noise.std)
    advice = f" To show a difference of half a point, two models need {needed:,} seeds each."
    yield f"{text}.{advice if is_percent(task.error) else ''}"


def _effects(results: Results, task: Task) -> Iterator[str]:
    table = effects_table(results, task.name)
    for measure, rows in table.groupby("measure", sort=False):
        alone, held = (rows[(rows["held_fixed"] == "nothing") == flag] for flag in (True, False))
        name, fixed = label(measure).capitalize(), " or ".join(map(label, held["held_fixed"]))
        if len(held) and (held["p_value"] < ALPHA).all():
            share = held["explained"].min()
            yield f"{name} explains {share:.0%} of the variance left with {fixed} held fixed."
        elif (alone["p_value"] < ALPHA).any():
            rest = f"but not clearly with {fixed} held fixed" if len(held) else "which may be cost"
            yield f"{name} goes with the error, {rest}."


def _controls(results: Results, task: Task) -> Iterator[str]:
    table = controls_table(results, task.name)
    for control, rows in table.groupby("control"):
        row = rows.iloc[0]
        score = short_label(task.error)
        subject = f"the graphs' {score}" if row["graph"] == ALL_GRAPHS else f"the graph's {score}"
        side = "higher" if (row["difference"] > 0) != is_maximised(task.error) else "lower"
        judgement = "which noise could explain"
        if row[["low", "high"]].isna().any():
            judgement = "which cannot be tested"
        elif row["low"] * row["high"] > 0:
            judgement = "which is more than noise"
        size = in_points(abs(row["difference"]), task.error)
        yield (
            f"Against {_CONTROLS[control]}, {subject} is {size} {side}, {judgement}."
            + _single_graphs(rows[1:])
        )


def _single_graphs(rows: pd.DataFrame) -> str:
    """An average over few graphs can hide clear differences."""
    better, worse = (rows["high"] < 0).sum(), (rows["low"] > 0).sum()
    if not better + worse:
        return ""
    return f" Of the {len(rows):,} graphs, clearly better: {better:,}; clearly worse: {worse:,}."
