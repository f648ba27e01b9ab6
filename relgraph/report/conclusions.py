"""The report's sentences: what the verdicts and estimates show, and what weakens them."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pandas as pd

from relgraph.common.problems import Score
from relgraph.common.text import counted
from relgraph.config.schema import CONTROLS
from relgraph.config.variants import BASELINE, GRAPH, STRUCTURE
from relgraph.fitting.fitted import MAX_GAP
from relgraph.report import columns
from relgraph.report.columns import FINISHED, UNFITTED, as_difference, as_error, in_points, label
from relgraph.report.comparison import BETTER, EQUIVALENT, UNDECIDED, WORSE, Comparison
from relgraph.report.graph_statistics import ALPHA, seeds_needed
from relgraph.report.results import Results
from relgraph.report.scaling import Scaling
from relgraph.report.tables import ALL_GRAPHS, controls_table
from relgraph.report.task import SWEET_SPOT_LEVEL, Task

MAX_NAMED, FEW_EXAMPLES = 6, 200
_VERDICTS = {
    BETTER: "better than",
    WORSE: "worse than",
    EQUIVALENT: "equivalent to",
    UNDECIDED: "undecided against",
    "": "untested against",
}
_CONTROLS = {
    "shuffle": "shuffled copies",
    "mask": "random masks with as many weights",
    UNFITTED: "the same graphs at the starting widths",
}
_UNCOUNTED = {
    "pruned": "stopped by successive halving",
    "no result": "listed without an error",
    "not started": "planned but not started",
}
_SCOPES = {
    "baseline": "Only each task's baseline was tuned, and its recipe handed on, which favours it.",
    "smallest": "Each model was tuned at its smallest budget, and that recipe carried up.",
    "grid": "Each model's point of the grid was chosen by these same runs' validation scores.",
}


def _some(names: Iterable[str], most: int = 3, comma: str = ", ") -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return comma.join(names[:most]) + more


def _shown(error: float, score: Score) -> str:
    return score.show(as_error(error, score))


def _difference(pair: pd.Series, score: Score) -> str:
    """Word a pair's difference and interval in the score's units, or why it has no verdict."""
    if pair.get("obstacle"):
        return str(pair["obstacle"])
    size = in_points(as_difference(pair["difference"], score), score)
    if pd.isna(pair["low"]):
        return f"the difference is {size}"
    low, high = sorted(as_difference(pair[end], score) for end in ("low", "high"))
    return f"the difference is {size} (95% interval {low:{score.form}} to {high:{score.form}})"


def conclusion(results: Results) -> list[str]:
    """Return the report's opening sentences, of which the first is its headline."""
    compared = [each for each in results.all_comparisons if len(each.models) > 1]
    sentences = [answer(each) for each in compared]
    has_rivals = any(each.has_rivals for each in compared)
    if not has_rivals:
        sentences.insert(0, _on_graphs(results))
    elif (results.runs["role"] == GRAPH).any():
        sentences.append(_on_graphs(results))
    if has_rivals and len(compared) > 1:
        differs = pd.concat(each.pairs["differs"][each.pairs["planned"]] for each in compared)
        leaders = Counter(each.models.index[0] for each in compared).most_common()
        clear = f"{differs.sum():,} of {counted(len(differs), 'planned pair')} clearly differ"
        best = f"The best mean is that of {_some(f'{name} in {count}' for name, count in leaders)}."
        sentences.insert(0, f"In {len(compared)} comparisons, {clear}. {best}")
    if lacking := (results.runs["status"] != FINISHED).sum():
        runs = f"{lacking:,} of {len(results.runs):,} runs"
        sentences[0] += f" Not counted: {runs}, which did not finish."
    return [sentences[0], *map(gain, results.with_curves), *sentences[1:]]


def _on_graphs(results: Results) -> str:
    """Say in how many tasks the best graph beats the baseline."""
    tasks = results.all_tasks
    pairs = pd.DataFrame(map(results.best_pair, tasks))
    winners = [task for task, won in zip(tasks, pairs["verdict"] == BETTER, strict=True) if won]
    untested = (pairs["obstacle"] != "").sum()
    beyond = "the dense baseline by more than seed noise and the choice among graphs can explain"
    if untested == len(tasks):
        obstacles = _some(pairs["obstacle"].unique(), comma="; ")
        return f"No verdict on graphs against the dense baseline: {obstacles}."
    if len(winners) == len(tasks) == 1:
        text = f"The best graph beats {beyond}."
    elif winners:
        text = f"In {len(winners)} of the {len(tasks)} tasks the best graph beats {beyond}."
    elif any((results.against_baseline(task)["verdict"] == BETTER).any() for task in tasks):
        text = f"The best graph does not beat {beyond}, but another model does; see below."
    else:
        text = f"No winner: the best graph does not beat {beyond}."
    if untested:
        text += f" There is no verdict for {counted(untested, 'task')}."
    if 0 < len(winners) <= max(1, ALPHA * len(tasks)) and len(tasks) - untested > 2:
        text += " Among so many tasks, that may itself be luck."
    costs = [(1 + t.models["gap"]).groupby(t.models["role"]).first(skipna=False) for t in winners]
    if dearer := sum(cost[GRAPH] > (1 + MAX_GAP) * cost[BASELINE] for cost in costs):
        text += f" In {counted(dearer, 'task')}, that graph costs over {MAX_GAP:.0%} more."
    return text


def answer(comparison: Comparison) -> str:
    """Name a comparison's leader, and give the verdicts on its planned pairs."""
    models, score = comparison.models, comparison.score
    place = f"{'In' if comparison.budget is None else 'At'} {comparison.name}"
    value = _shown(models["error"].iloc[0], score)
    if len(models) == 1:
        return f"{place}, {models.index[0]} is alone; its {score.label} is {value}."
    best = "lowest" if score.lower_is_better else "highest"
    text = f"{place}, {models.index[0]} has the {best} {score.label}, {value}."
    excess = [f"{share:.0%} more than {name}" for name, share in comparison.cheaper_rivals.items()]
    if excess:
        text += f" That is not at equal cost: it has {_some(excess)}."
    ratios = comparison.faster_rivals
    if len(ratios) and comparison.metric != "latency":
        dense = ratios[models["role"][ratios.index] == BASELINE]
        rival = (dense if len(dense) else ratios).idxmax()
        text += f" It is not the fastest: its latency is {ratios[rival]:.1f} times that of {rival}."

    pairs = comparison.pairs[comparison.pairs["planned"]].fillna({"verdict": ""})
    clauses = [
        f"{_some(rows['a'])} {'is' if len(rows) == 1 else 'are'} {words} {b}"
        for verdict, words in _VERDICTS.items()
        for b, rows in pairs[pairs["verdict"] == verdict].groupby("b", sort=False)
    ]
    if len(pairs) == 1:
        return f"{text} The verdict is that {clauses[0]}: {_difference(pairs.iloc[0], score)}."
    return f"{text} Of {len(pairs):,} planned pairs, {_some(clauses, MAX_NAMED, '; ')}."


def comparison_findings(comparison: Comparison) -> Iterator[str]:
    """Say what tuning did to the order, and whether the test set is large enough."""
    if (orders := comparison.orders) and orders[0] == orders[1]:
        yield "Tuning did not change the order on validation data."
    elif orders:
        untuned, tuned = (_some(order, MAX_NAMED) for order in orders)
        yield f"Tuning changed the order on validation data, from ({untuned}) to ({tuned})."
    clear = comparison.tested_pairs[comparison.tested_pairs["differs"].fillna(False)]
    known, of_all = clear.dropna(subset="beyond_test_set"), counted(len(clear), "clear difference")
    if len(weak := known[~known["beyond_test_set"]]):
        pairs = _some(weak["a"] + " against " + weak["b"])
        yield f"Another test set of this size might undo {len(weak)} of {of_all}: {pairs}."
    if 0 < len(known) < len(clear):
        unknown = f"{len(clear) - len(known)} of {of_all}"
        yield f"The test set's luck is unknown for {unknown}, as some runs have no examples.npz."
    elif len(known) and weak.empty:
        yield "Every clear difference also holds against the luck of the test set."


def comparison_caveats(comparison: Comparison) -> Iterator[str]:
    """Name what makes a comparison less than fair."""
    models, runs = comparison.models, comparison.runs
    recipes = [set(recipe.split("; ")) - {""} for recipe in models["recipe"].unique()]
    differing = set.union(*recipes) - set.intersection(*recipes)
    if keys := sorted({setting.partition("=")[0] for setting in differing}):
        yield f"The recipes differ in {', '.join(keys)}."
    lengths = runs["epoch"].astype("string")
    if "step" in runs:
        lengths = (runs["step"].astype("string") + " steps").fillna(lengths)
    if lengths.nunique() > 1:
        each = (f"{n} for {_some(names.unique())}" for n, names in runs["model"].groupby(lengths))
        yield f"The lengths of training differ, in epochs or steps: {'; '.join(each)}."
    yield from _unequal_models(models)

    tuned = models[models["tune_trials"].notna()]
    yield from (words for scope, words in _SCOPES.items() if scope in set(tuned["tune_scope"]))
    if not tuned["recipe"][tuned["tune_scope"] == "smallest"].str.contains("=mup").all():
        yield "Without MODEL.PARAMETERIZATION mup, the best rate may not carry to a wider model."
    if len(efforts := models.groupby(models["tune_trials"].fillna(0)).groups) > 1:
        each = (f"{counted(int(n), 'trial')} for {_some(names)}" for n, names in efforts.items())
        yield f"The effort is unequal: {'; '.join(each)}."
    units = set(tuned["unit"][tuned["tune_scope"] != "grid"])
    if "train_seed" in units:
        yield "Tuning ran once, so the intervals do not cover its luck. TUNE.REPEATS 3 would."
    elif units:
        yield "Intervals are over the means of the repeats, so they cover the luck of tuning too."

    remedy = "`relgraph measure` takes all in turns"
    if len(unlike := models.index[models["is_unlike"]]):
        yield f"Measured under other conditions, so not compared: {_some(unlike)}; {remedy}."
    if models["measured_in"][models["measured_on"] != ""].nunique() > 1:
        yield f"The latencies are from several passes, between which a machine drifts; {remedy}."


def _unequal_models(models: pd.DataFrame) -> Iterator[str]:
    if len(diverged := models.index[models["diverged"] > 0]):
        yield f"Diverged on some seeds, and so flattered by the others: {_some(diverged)}."
    off = models[(models["gap"].abs() > MAX_GAP) & (models["role"] != UNFITTED)]
    if len(off):
        gaps = _some(f"{name} {gap:+.0%}" for name, gap in off["gap"].items())
        text = f"These are not at equal cost, being over {MAX_GAP:.0%} off the budget: {gaps}."
        if (off["widths"] != columns.NO_WIDTHS).any():
            text += " Over four budgets, curves compare them at their real costs."
        yield text


def task_verdict(results: Results, task: Task) -> str:
    """Give the verdict on a task's best graph against its baseline."""
    score, baseline, sentences = task.score, task.baseline, []
    if task.best is None:
        if baseline is not None:
            sentences += [f"The baseline's {score.label} is {_shown(baseline['error'], score)}."]
        if len(own := task.models["error"][task.models["role"] == STRUCTURE]):
            sentences += [f"The first structure, {own.index[0]}, has {_shown(own.iloc[0], score)}."]
        if GRAPH in set(task.runs["role"]) or not sentences:
            sentences.insert(0, "No graph has a finished run.")
        return " ".join(sentences)

    is_search, pair = len(task.graphs) > 1, results.best_pair(task)
    text = f"The best of {len(task.graphs):,} graphs" if is_search else "The graph"
    if is_search and task.chosen_by:
        text += f" on validation data, {task.best.name},"
    text += f" has {_shown(task.best['error'], score)} {score.label}"
    if baseline is not None:
        text += f" against the baseline's {_shown(baseline['error'], score)}"
    text += ". There is no verdict" if pair["obstacle"] else f". It is {pair['verdict']}"
    text += f": {_difference(pair, score)}."
    half = task.margins.get("held_out_gain")
    if half and is_search and not task.chosen_by and baseline is not None and task.held_out:
        held = baseline["error"] - task.held_out
        interval = f"95% interval {held - half:{score.form}} to {held + half:{score.form}}"
        text += f" On seeds that did not pick it, expect {_shown(task.held_out, score)}:"
        text += f" a gain of {in_points(held, score)} ({interval})."
    verdicts = results.against_baseline(task)["verdict"].reindex(task.graphs.index)
    if pair["verdict"] != BETTER and len(others := verdicts.index[verdicts == BETTER]):
        text += f" Other graphs do beat the baseline: {_some(others)}."
    return text


def task_findings(results: Results, task: Task) -> Iterator[str]:
    """Describe a task's sweet spot, its noise, the effects of its measures, and its controls."""
    if box := task.sweet_spot:
        clustering, length = (f"{low:.3f} to {high:.3f}" for low, high in box)
        text = f"The sweet spot spans clustering {clustering} and path length {length}."
        share = f"{task.near_best.sum():,} of {len(task.graphs):,}"
        yield f"{text} It encloses the {share} graphs that are not measurably worse than the best."
    elif task.spread and task.spread.p_value >= SWEET_SPOT_LEVEL:
        test = f"p = {task.spread.p_value:.2g}, where {SWEET_SPOT_LEVEL} is needed"
        yield f"There is no sweet spot: the graphs do not clearly differ beyond noise ({test})."
    elif len(task.graphs) > 1:
        lacking = "the graphs' measures are" if task.spread else "seed noise is"
        yield f"There is no sweet spot, as {lacking} unknown."

    if task.noise:
        text = f"A run's seed noise is {in_points(task.noise.std, task.score)} (one deviation)."
        if task.spread:
            text += f" It explains {task.spread.noise_share:.0%} of the variance between graphs."
        if task.score.unit == "%":
            seeds = seeds_needed(0.5, task.noise.std)
            text += f" To show a difference of half a point, two models need {seeds:,} seeds each."
        yield text

    for measure, rows in task.effects.groupby("measure", sort=False):
        held = rows[rows["held_fixed"] != "nothing"]
        name, fixed = label(measure).capitalize(), " or ".join(map(label, held["held_fixed"]))
        if len(held) and (held["p_value"] < ALPHA).all():
            share = held["explained"].min()
            yield f"{name} explains {share:.0%} of the variance left with {fixed} held fixed."
        elif (rows["p_value"].drop(held.index) < ALPHA).any():
            rest = f"but not clearly with {fixed} held fixed" if len(held) else "which may be cost"
            yield f"{name} goes with the error, {rest}."

    for control, rows in controls_table(results, task.name).groupby("control"):
        first, singles = rows.iloc[0].fillna({"verdict": ""}), Counter(rows["verdict"][1:])
        subject = "On average, the graphs are" if first["graph"] == ALL_GRAPHS else "The graph is"
        text = f"{subject} {_VERDICTS[first['verdict']]} {_CONTROLS[control]}"
        text += f": {_difference(first, task.score)}."
        if singles[BETTER] or singles[WORSE]:  # An average over few graphs can hide these.
            text += f" Of {len(rows) - 1} graphs: {singles[BETTER]} better, {singles[WORSE]} worse."
        yield text


def task_caveats(task: Task) -> Iterator[str]:
    """Name all that is missing from a task, or weakens what it shows."""
    runs, status = task.runs, task.runs["status"]
    reasons = status.replace(_UNCOUNTED | {FINISHED: f"without {task.score.name}"})
    for reason, lost in runs.drop(task.finished.index).groupby(reasons):
        names = _some(lost["graph"] + " seed " + lost["train_seed"].astype(str))
        yield f"Not counted: {counted(len(lost), 'run')} {reason} ({names})."
    if (status == "pruned").any():
        text = "Halving chose the remaining graphs on the same seeds that score them."
        yield f"{text} The verdicts allow for that; the held-out error and the sweet spot do not."
    if len(task.models):
        yield from _weaknesses(task)
    notes = runs[runs["tune_notes"] != ""].groupby("tune_notes")["graph"].unique()
    for note, graphs in notes[:MAX_NAMED].items():
        yield f"In tuning {_some(graphs)}: {note}."
    if len(notes) > MAX_NAMED:
        yield f"results.csv has {len(notes) - MAX_NAMED:,} more such notes."
    if task.unit == "tune_repeat":
        yield "Where this task's tables say seeds, they count repeats of the tuning."


def _weaknesses(task: Task) -> Iterator[str]:
    models, score = task.models, task.score
    errors = task.errors[~models["role"].isin(CONTROLS)].dropna(axis=1, how="all")
    seeds, everyone = errors.count(axis=1), errors.shape[1]
    if seeds.max() == 1:
        yield "Each model has one seed, so there is no deviation, interval or verdict."
    elif len(short := seeds[seeds < everyone]):
        each = _some(f"{name} has {count}" for name, count in short.items())
        yield f"Of the {everyone} seeds that occur, some models lack one or more ({each})."
    complete = len(task.graph_errors.dropna())
    if task.held_out is not None and complete < len(task.graphs):
        share = f"{complete:,} of {len(task.graphs):,}"
        yield f"The held-out error chooses among the graphs that have every seed: {share}."
    elif task.held_out is None and len(task.graphs) and seeds.max() > 1:
        yield "There is no held-out error: it needs two seeds, and a graph that has every seed."
    if len(machines := sorted(set(task.finished["machine"]) - {""})) > 1:
        yield f"The runs trained on different hardware, which adds noise: {'; '.join(machines)}."

    if task.baseline is None:
        yield "No run of a baseline counts. `relgraph sweep` or `RGRAPH.ENABLED false` trains one."
    count = task.finished["test_images"].fillna(0).max()
    if task.lead.name == columns.TOP1 and 0 < count < FEW_EXAMPLES:
        yield f"There are only {count} test examples, so one of them is {100 / count:.1f} points."
    if len(unplaced := task.graphs.index.difference(task.placed.index)):
        yield f"Clustering or path length is unknown for {_some(unplaced)}."
    yield from _unequal_models(models)
    alone = models[models["role"].isin(CONTROLS) & ~models["control_of"].isin(task.graphs.index)]
    if len(alone):
        yield f"No finished graph goes with the control {_some(alone.index)}."
    if score.unit == "%" and 0 < as_error(models["error"], score).max() <= 1:
        yield f"Every {score.label} is at most 1. They are read as percent, not as fractions."


def times(curve: pd.Series) -> str:
    """Word a curve's compute multiplier with its interval."""
    upper = f"{curve.high:.2f}" if curve.high < 1000 else "no bound"
    return f"{curve.multiplier:.2f}× ({curve.low:.2f} to {upper})"


def about(cost: float, scaling: Scaling) -> str:
    """Word one of a scaling's costs to three digits."""
    return columns.budget_in_words(float(f"{cost:.3g}"), scaling.column)


def gain(scaling: Scaling) -> str:
    """Name the models whose compute multiplier clearly differs from 1."""
    known = scaling.curves.dropna(subset="multiplier")
    if known.empty:
        return f"In {scaling.name}, the points give no compute multiplier."
    clear = known[(known["low"] > 1) | (known["high"] < 1)]
    if clear.empty:
        return f"In {scaling.name}, no compute multiplier clearly differs from 1."
    each = _some((f"{name} {times(curve)}" for name, curve in clear.iterrows()), 2 * MAX_NAMED)
    text = f"In {scaling.name}, the compute multiplier clearly differs from 1 for {each}."
    used = {*clear.index, *clear["baseline"]}
    if len(known) > 1:
        text += f" Each of the {len(known)} intervals holds by itself."
    if bent := [s.name for s in scaling.series if s.name in used and s.curve and s.curve.is_bent]:
        text += f" The points of {_some(bent)} stray from the law; see the figure."
    return text


def scaling_findings(scaling: Scaling) -> Iterator[str]:
    clear = scaling.crossings[scaling.crossings["is_clear"]]
    for row in clear[:MAX_NAMED].itertuples():
        yield f"{row.above} overtakes {row.below} at about {about(row.cost, scaling)}."
    if clear.empty and scaling.curves["exponent"].count() > 1:
        yield "No two curves clearly cross between the costs that both have."


def scaling_caveats(scaling: Scaling) -> Iterator[str]:
    """Say what the points cannot fix, and for which models."""
    notes = scaling.curves["note"].str.split(r"(?<=\.) ").explode()
    for note in sorted(set(notes) - {""}):
        yield f"{_some(notes.index[notes == note])}: {note[0].lower()}{note[1:]}"


def unmeasured(results: Results) -> Iterator[str]:
    """Name the models that a Pareto front lacks, because a cost of theirs is not recorded."""
    for scaling in results.scalings():
        for cost in scaling.recorded:
            lacking = scaling.points["model"][scaling.points[cost].isna()].unique()
            if cost != "tune_flops" and len(lacking):
                yield f"No {label(cost)} is recorded for some runs of {_some(lacking)}."
