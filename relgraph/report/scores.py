"""The columns that hold scores: their direction, unit and name.

The statistics take errors, of which lower is better. `as_error` makes one of any score, and what
is shown is turned back.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from relgraph.common.problems import ANY_SIZE, BUILT_IN, LOSS, SCORINGS, VAL_LOSS, Score, scoring_in

TOP1 = "top1_err"
PREFIXES = ("", "ema_", "val_", "ema_val_", "trial_")
LOSSES = (LOSS, VAL_LOSS, f"ema_{LOSS}", f"ema_{VAL_LOSS}", "train_loss", "trial_loss")
USERS_LOSS, USERS_SCORE = "_loss", "_score"
"""End the column of a user's score that is best at its minimum, and at its maximum."""
_LEADS = [SCORINGS[problem].lead.name for problem in ("regression", "segmentation", "next_token")]
_KNOWN = {
    prefix + score.name: score._replace(label=prefix.replace("val", "validation") + score.label)
    for problem in ("regression", "segmentation")
    for score in SCORINGS[problem].scores
    for prefix in PREFIXES
}
_LABELS = {TOP1: "top-1 error", "top5_err": "top-5 error", "val_top1_err": "validation error"}


def is_error(column: str) -> bool:
    return column.endswith("_err")


def is_score(column: str) -> bool:
    return column in _KNOWN or column.endswith(("_err", USERS_LOSS, USERS_SCORE))


def is_percent(score: str) -> bool:
    return is_error(score) or (score in _KNOWN and _KNOWN[score].unit == "%")


def is_maximised(score: str) -> bool:
    return not _KNOWN[score].lower_is_better if score in _KNOWN else score.endswith(USERS_SCORE)


def error_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if is_error(column)]


def score_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if is_score(column)]


def as_error(value: Any, score: str) -> Any:
    """It is its own inverse."""
    return 100 * is_percent(score) - value if is_maximised(score) else value


def with_errors(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(**{n: as_error(table[n], n) for n in table if is_maximised(n)})


def as_shown(score: str, value: float, low: float, high: float) -> tuple[float, float, float]:
    """An error with its interval, as the score."""
    low, high = (high, low) if is_maximised(score) else (low, high)
    return as_error(value, score), as_error(low, score), as_error(high, score)


def as_difference(score: str, value: float, low: float, high: float) -> tuple[float, float, float]:
    """The same for one error minus another."""
    return (0 - value, 0 - high, 0 - low) if is_maximised(score) else (value, low, high)


def on_validation(lead: str) -> list[str]:
    """What choices go by, in this order."""
    return [Score(lead, "").on(validation=True), VAL_LOSS]


def of_the_best_trial(lead: str) -> list[str]:
    """The same, of the trial whose recipe a final run has."""
    return [name.replace("val_", "trial_", 1) for name in on_validation(lead)]


def leads_of(runs: pd.DataFrame) -> pd.Series:
    """The score that ranks each run's task. A table without `ranked_by` has one for all."""
    named = runs.get("ranked_by", pd.Series("", runs.index))
    named = named.groupby(runs["task"]).transform("max")
    recorded = score_columns(runs[named == ""].dropna(axis=1, how="all"))
    usual = TOP1 if error_columns(recorded) else next((n for n in _LEADS if n in recorded), TOP1)
    return named.mask(named == "", usual)


def score_names(described: Mapping[str, Any]) -> dict[str, str]:
    """By their names in its records, the columns of a run's scores, with the leading one first."""
    is_users = described.get("problem", BUILT_IN[0]) not in BUILT_IN

    def ending(score: Score) -> str:
        own = USERS_LOSS if score.lower_is_better else USERS_SCORE
        return own if is_users and score.name != LOSS else ""

    scores = scoring_in(described).scores
    own = {p + s.name: p + s.name + ending(s) for p in PREFIXES for s in scores}
    return own | {name: name for name in LOSSES}


def scores_in(record: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names[name]: value for name, value in record.items() if name in names}


def score_label(score: str) -> str:
    if is_error(score):
        return _LABELS.get(score, score)
    plain = score if score in LOSSES else re.sub(f"({USERS_LOSS}|{USERS_SCORE})$", "", score)
    return (_KNOWN[score].label if score in _KNOWN else plain).replace("_", " ")


def number_form(score: str) -> str:
    return ".2f" if is_percent(score) else ".4f" if score in LOSSES else ANY_SIZE


def with_unit(error: float, score: str) -> str:
    return f"{as_error(error, score):{number_form(score)}}{'%' if is_percent(score) else ''}"


def in_points(value: float, score: str, sign: str = "") -> str:
    """A difference of two scores."""
    return f"{value:{sign}{number_form(score)}}{' points' if is_percent(score) else ''}"
