"""How the seeds of one model ended, in words."""

import statistics
from collections.abc import Sequence

from relgraph.common.problems import Score, scoring_in
from relgraph.runs.records import Result


def describe_results(results: Sequence[Result]) -> str:
    """Mean and sample deviation over the seeds that finished, and a line for each that did not."""
    finished = [result.record for result in results if result.status == "finished"]
    lines = [
        f"seed {result.train_seed} {result.status} and is not counted"
        for result in results
        if result.status != "finished"
    ]

    def spread(score: Score, name: str) -> str:
        values = [record[name] for record in finished]
        std = f" +/- {statistics.stdev(values):{score.form}}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):{score.form}}{std}{score.unit}"

    if finished:
        seeds = f"{len(finished)} seeds" if len(finished) > 1 else "1 seed, so no deviation"
        scoring = scoring_in(finished[0])
        if (lead := scoring.lead).name in finished[0]:
            scores = ", ".join(f"{s.label} {spread(s, s.name)}" for s in scoring.scores)
            lines.append(f"{scores} ({seeds})")
        others = {
            f"ema_{lead.name}": "with averaged weights",
            lead.on(validation=True): f"on the validation {scoring.examples}",
        }
        lines += [f"{what}: {spread(lead, n)}" for n, what in others.items() if n in finished[0]]
    if len({record["hardware"]["ranks"] for record in finished}) > 1:
        lines.append("these seeds trained on different numbers of ranks, which changes batch norm")
    return "\n".join(lines)
