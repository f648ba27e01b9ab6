"""A cost that was measured, and under which conditions."""

import json
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.text import counted


class Conditions(NamedTuple):
    """Only costs with the same ones are ever compared."""

    device: str
    device_name: str
    threads: int
    backend: str
    precision: str
    batch_size: int

    def __str__(self) -> str:
        return (
            f"a batch of {self.batch_size} on {self.device} ({self.device_name}), "
            f"{counted(self.threads, 'thread')}, {self.precision}, back end {self.backend}"
        )


class Measurement(NamedTuple):
    value: int
    noise: float
    """The 95% margin of its ratio to the reference model's, relative to that ratio."""
    conditions: Conditions
    fit: str = ""
    """A digest of what was asked of the fit."""

    def record(self) -> dict[str, Any]:
        return {
            "value": self.value,
            "noise": self.noise,
            **self.conditions._asdict(),
            "fit": self.fit,
        }

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Measurement":
        conditions = Conditions(*(record[name] for name in Conditions._fields))
        return cls(record["value"], record["noise"], conditions, record["fit"])


def measurement_in(text: str) -> Measurement | None:
    """From a run's `FITTED.MEASURED`."""
    try:
        return Measurement.of(json.loads(text)) if text else None
    except (ValueError, KeyError, TypeError):
        raise InputError("FITTED.MEASURED is damaged; remove it, to measure anew") from None
