"""How long a run trains."""

from typing import NamedTuple

from relgraph.config.schema import OptimConfig

EVALUATIONS = 10


def epochs_of(optim: OptimConfig) -> int:
    return Length(optim, 1).epochs


class Length(NamedTuple):
    """Under `OPTIM.MAX_STEPS`, the loop's epoch is the stretch between two evaluations."""

    optim: OptimConfig
    batches: int
    """In one pass over the data."""

    @property
    def steps(self) -> int:
        return self.optim.max_steps or self.optim.max_epoch * self.batches

    @property
    def period(self) -> int:
        """The steps of an epoch. The last may have fewer."""
        if not self.optim.max_steps:
            return self.batches
        return self.optim.eval_steps or -(-self.steps // EVALUATIONS)

    @property
    def epochs(self) -> int:
        return -(-self.steps // self.period) if self.optim.max_steps else self.optim.max_epoch

    def after(self, epochs: int) -> int:
        """The steps that so many take."""
        return min(self.steps, epochs * self.period)
