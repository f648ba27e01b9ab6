"""relgraph's errors, and help in wording them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_LISTED = 30


class InputError(ValueError):
    """Something the user gave cannot be used. The message names it, and the remedy."""


class RankFailed(RuntimeError):
    """One process of a distributed run failed. The message holds its error."""


class DeviceFailed(RuntimeError):
    """A GPU cannot be used any more, by this process at least."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Say where the bad input was found: a file, a line, a key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known spelling that `word` is most likely a slip for."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def not_one_of(word: str, known: Iterable[str]) -> str:
    """Word the complaint about a name that is not among the known ones."""
    names = list(known)
    guess = nearest(word, names)
    hint = f"; did you mean {guess}?" if guess else ""
    listed = ", ".join(names[:MAX_LISTED]) + (", ..." if len(names) > MAX_LISTED else "")
    return f"{word!r} is not one of {listed}{hint}"
