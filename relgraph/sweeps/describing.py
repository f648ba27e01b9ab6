"""A plan in words, and the table of a dry run."""

from relgraph.common.text import aligned, counted
from relgraph.fitting.describe import gaps_in_words
from relgraph.fitting.fitted import Measurement, graph_name
from relgraph.sweeps.plan import Plan

MAX_LISTED = 60


def describe_noise(measurements: list[Measurement]) -> str:
    noise = max(each.noise for each in measurements)
    return f"measured{f' to ± {noise:.1%}' if noise else ''} for {measurements[0].conditions}"


def describe_models(plan: Plan) -> str:
    parts = []
    for task in plan.tasks:
        shown = task.models[:MAX_LISTED]
        rows = [
            (
                graph_name(fit),
                list(fit.dim_list),
                fit.dim_first,
                gaps_in_words(fit),
                fit.flops,
                fit.params,
            )
            for fit in (model.fit for model in shown)
        ]
        table = aligned([("graph", "widths", "stem", "gap", "FLOPs", "params"), *rows], left=2)
        more = (
            f"\n... and {len(task.models) - len(shown):,} more"
            if len(shown) < len(task.models)
            else ""
        )
        seeds = ", ".join(map(str, task.seeds))
        noises = [m.fit.measurement for m in task.models if m.fit.measurement]
        more += f"\n{describe_noise(noises)}" if noises else ""
        more += "".join(f"\ntuning {name} in {values}" for name, values in task.space.items())
        parts.append(
            f"{task.label} (budget {task.models[0].fit.target:,}; seeds {seeds})\n{table}{more}\n"
        )
    return "\n".join(parts)


def announce(plan: Plan) -> None:
    for reason in plan.skipped:
        print(f"skipped {reason}")
    models = sum(len(task.models) for task in plan.tasks)
    print(
        f"{counted(plan.run_count, 'run')} of {counted(models, 'model')} "
        + f"in {counted(len(plan.tasks), 'task')}"
        + (f"; {len(plan.trial_folders):,} of them are trials" if plan.studies else "")
        + (f"; {len(plan.skipped):,} skipped" if plan.skipped else "")
        + (f"; {counted(plan.duplicates, 'duplicate')} run once" if plan.duplicates else ""),
        flush=True,
    )
