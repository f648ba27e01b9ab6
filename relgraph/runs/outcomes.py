"""How the seeds of one model ended, in words."""

import statistics
from collections.abc import Sequence

from relgraph.runs.records import Result
from relgraph.runs.scores import SCORING, Score


def describe_results(results: Sequence[Result]) -> str:
    """Mean and sample deviation over the seeds that finished, and a line for each that did not."""
    finished = [result.record for result in results if result.status == "finished"]
    lines = [
        f"seed {result.train_seed} {result.status} and is not counted"
        for result in results
        if result.status != "finished"
    ]

    def spread(score: Score, prefix: str = "") -> str:
        values = [record[prefix + score.name] for record in finished]
        std = f" +/- {statistics.stdev(values):.2f}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):.2f}{std}{score.unit}"

    if finished:
        seeds = f"{len(finished)} seeds" if len(finished) > 1 else "1 seed, so no deviation"
        if SCORING.lead.name in finished[0]:
            scores = ", ".join(f"{score.label} {spread(score)}" for score in SCORING.scores)
            lines.append(f"{scores} ({seeds})")
        others = {"ema_": "with averaged weights", "val_": f"on the validation {SCORING.examples}"}
        for prefix, what in others.items():
            if prefix + SCORING.lead.name in finished[0]:
                lines.append(f"{what}: {spread(SCORING.lead, prefix)}")
    if len({record["hardware"]["ranks"] for record in finished}) > 1:
        lines.append("these seeds trained on different numbers of ranks, which changes batch norm")
    return "\n".join(lines)
