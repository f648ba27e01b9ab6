"""The loop for a job that is not a run: one process, no checkpoints, no pause."""

import math
from collections.abc import Callable, Sequence

from relgraph.config.length import epochs_of
from relgraph.loaders.loader import Training
from relgraph.training.distributed.world import ALONE
from relgraph.training.learner import Learner
from relgraph.training.loop import Loop, Periods, Progress, Sink

LOG_STEPS = 10


def unsaved_loop(
    learner: Learner,
    batches: Training,
    seed: int,
    evaluate: Callable[[int], dict[str, float]] = lambda epoch: {},
    sinks: Sequence[Sink] = (),
) -> Loop:
    return Loop(
        learner=learner,
        batches=batches,
        seed=seed,
        optim=learner.optim,
        periods=Periods(LOG_STEPS, learner.train.eval_period, epochs_of(learner.optim), math.inf),
        evaluate=evaluate,
        save=lambda progress: None,
        wants_pause=lambda progress: False,
        sinks=sinks,
        progress=Progress(),
        world=ALONE,
    )
