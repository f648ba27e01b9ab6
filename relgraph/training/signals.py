"""Turns the signals that end a job into a wish to pause at the next step boundary."""

import signal
import threading
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, n)]


class StopSignals:
    """While entered, it notes a signal in `received`; on leaving, the signal takes effect.

    A second Ctrl-C does not wait.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        # A signal that an enclosing one has noted holds in here too.
        outer = getattr(self._previous.get(signal.SIGTERM), "__self__", None)
        if isinstance(outer, StopSignals):
            self.received = self.received or outer.received
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and error_type is None:
            raise exit_for(self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
