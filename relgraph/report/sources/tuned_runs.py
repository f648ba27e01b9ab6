"""What a final run's folder says of the tuning behind it."""

from typing import Any

from relgraph.report.scores import of_the_best_trial, on_validation, scores_in
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import procedure_of, tuned_values
from relgraph.runs.states import read_tuning
from relgraph.runs.tasks import Settings


def tuning_columns(folder: RunFolder, settings: Settings, names: dict[str, str]) -> dict[str, Any]:
    """With the rows of its `trials`, if they were its own model's. Nothing for an untuned run."""
    if not (procedure := procedure_of(settings)):
        return {}
    repeat = settings["TUNED.REPEAT"]
    columns = tuned_values(settings) | {
        "tune_trials": procedure["trials"],
        "tune_scope": procedure["scope"],
        "tune_repeat": repeat,
    }
    if not (record := read_tuning(folder, repeat)):
        lost = f"{folder.tuning(repeat).name} is lost; the sweep's command writes it again"
        return columns | {"tune_notes": lost}
    if procedure["scope"] == "smallest" and not record["tuned_on"]:
        columns["tune_scope"] = "model"
    if None not in (spent := [row.get("train_flops") for row in record["trials"]]):
        columns["tune_flops"] = sum(spent)
    if scores := scores_in(record["scores"], names):
        lead = next(iter(names.values()))
        columns |= zip(of_the_best_trial(lead), map(scores.get, on_validation(lead)), strict=True)
    trials = [
        {
            "trial": row["trial"],
            "status": row["status"],
            "chosen": row["trial"] == record["chosen"],
            **row["values"],
            **scores_in(row, names),
        }
        for row in ([] if record["tuned_on"] else record["trials"])
    ]
    return columns | {"tune_notes": "; ".join(record["warnings"]), "trials": trials}
