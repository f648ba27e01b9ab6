"""Reads a text of characters, or a file of token ids, and cuts it into windows."""

import hashlib
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.files import check_file, file_version, read_text
from relgraph.common.problems import NEXT_TOKEN, Problem
from relgraph.datasets.dataset import Dataset, Request, Split, of_splits, short_digest, split_files
from relgraph.datasets.images import MAX_REREAD_BYTES

MAX_TEXT_MEGABYTES, MAX_IDS_MEGABYTES = 256, 65_536
MAX_VOCABULARY = 1_000_000
ID_ENDINGS = (".npy", ".bin")
_CHUNK, _SAMPLE = 2**24, 2**12


@dataclass(frozen=True)
class Tokens(Split):
    """A split of text. Evaluation takes its windows in turn, and training draws them anywhere."""

    tokens: NDArray[Any]
    context: int
    is_drawn = True

    @classmethod
    def of(cls, tokens: NDArray[Any], context: int, what: object) -> "Tokens":
        if len(tokens) <= context:
            raise InputError(
                f"{what} has {len(tokens):,} tokens, but DATA.CONTEXT {context} needs "
                f"{context + 1}; lower that, or give more text"
            )
        windows = sliding_window_view(tokens, context + 1)[::context]
        return cls(windows[:, :-1], windows[:, 1:], tokens, context)

    def divided(self, share: float, seed: int) -> tuple[Split, Split]:
        """Cut the text at one place, because random windows would overlap."""
        cut = int(len(self.tokens) * (1 - share))
        rest = self.of(self.tokens[:cut], self.context, "the text to train on")
        return rest, self.of(self.tokens[cut:], self.context, f"the last {share:.0%} of the text")

    def split_off(self, request: Request, noun: str) -> tuple[Split, Split]:
        return self.divided(request.holdout, 0)

    def examples(self, indices: NDArray[Any], seeds: NDArray[Any] | None = None) -> tuple[Any, Any]:
        if seeds is None:
            return self.inputs[indices].astype(np.int64), self.labels[indices].astype(np.int64)
        starts = seeds % (len(self.tokens) - self.context)
        windows = self.tokens[starts[:, None] + np.arange(self.context + 1)].astype(np.int64)
        return windows[:, :-1], windows[:, 1:]


def read_tokens(request: Request) -> Dataset:
    paths = split_files(request, (".txt", *ID_ENDINGS))
    if not any(are_ids := [path.suffix.lower() in ID_ENDINGS for path in paths]):
        return text_dataset({path: read_text(path, MAX_TEXT_MEGABYTES) for path in paths}, request)
    if not all(are_ids):
        raise InputError(f"{request.root} has splits of characters and of ids; keep one kind")
    most = len(request.classes) or request.num_classes or MAX_VOCABULARY
    if request.classes and request.classes != tuple(map(str, range(most))):
        raise InputError(f"the run knows characters, and {paths[0]} holds ids")
    splits, digests, size = [], [], 0
    for path in paths:
        # Only a file that is slow to read again is recognised by its size and times.
        scan = _scanned if _mapped(path).nbytes > MAX_REREAD_BYTES else _scanned.__wrapped__
        low, high, digest = scan(path, file_version(path))
        if low < 0 or high >= most:
            raise InputError(f"{path} has ids outside 0 to {most - 1:,}; see MODEL.NUM_CLASSES")
        splits.append(Tokens.of(_mapped(path), request.context, path))
        digests.append(digest)
        size = max(size, high + 1)
    vocabulary = tuple(map(str, range(most if request.classes or request.num_classes else size)))
    return _dataset(splits, digests, vocabulary, request, paths[0])


@lru_cache(maxsize=3)
def _scanned(path: Path, version: object) -> tuple[int, int, str]:
    """Return a file's lowest id, its highest and its digest, keeping none of it in memory."""
    tokens, digest, low, high = _mapped(path), hashlib.sha256(), 0, 0
    for start in range(0, len(tokens), _CHUNK):
        offset = tokens.offset + start * tokens.itemsize
        chunk = np.fromfile(path, tokens.dtype, min(_CHUNK, len(tokens) - start), offset=offset)
        low, high = min(low, int(chunk.min())), max(high, int(chunk.max()))
        digest.update(chunk.astype("<i4").data)
    return low, high, digest.hexdigest()


def _mapped(path: Path) -> np.memmap[Any, Any]:
    check_file(path, MAX_IDS_MEGABYTES)
    try:
        is_raw = path.suffix.lower() == ".bin"
        tokens: Any = np.memmap(path, "<u2", "r") if is_raw else np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} holds no token ids ({error}); a .bin has 16 bits each") from None
    if not isinstance(tokens, np.memmap) or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise InputError(f"{path} must hold one row of whole numbers")
    if is_raw and tokens[:_SAMPLE:2].any() and not tokens[1:_SAMPLE:2].any():
        raise InputError(f"every second id in {path} is 0; save ids as uint16, or as a .npy")
    return tokens


def text_dataset(texts: dict[Any, str], request: Request) -> Dataset:
    """Return the data set of each split's text, which is given by its file or another name."""
    texts = {origin: unicodedata.normalize("NFC", text) for origin, text in texts.items()}
    vocabulary = request.classes or tuple(sorted(set().union(*map(set, texts.values()))))
    splits = [Tokens.of(encoded(t, vocabulary, o), request.context, o) for o, t in texts.items()]
    digests = [hashlib.sha256(text.encode()).hexdigest() for text in texts.values()]
    return _dataset(splits, digests, vocabulary, request, next(iter(texts)))


def encoded(text: str, vocabulary: tuple[str, ...], origin: object) -> NDArray[Any]:
    """Return the place in `vocabulary` of each character of the text."""
    if any(len(token) != 1 for token in vocabulary):
        raise InputError(f"the run knows token ids, and {origin} holds characters")
    text = unicodedata.normalize("NFC", text)
    if unknown := set(text) - set(vocabulary):
        raise InputError(f"{origin} has the character {min(unknown)!r}, which the run never saw")
    codes = list(map(ord, vocabulary))
    numbers = np.zeros(max(codes, default=0) + 1, np.min_scalar_type(len(codes)))
    numbers[codes] = range(len(codes))
    return np.asarray(numbers[np.frombuffer(text.encode("utf-32-le"), "<u4")])


def _dataset(
    splits: list[Tokens], digests: list[str], names: tuple[str, ...], request: Request, origin: Any
) -> Dataset:
    window = (request.context,)
    problem = Problem(NEXT_TOKEN, "tokens", window, "int64", len(names), window)
    digest = short_digest(f"{digests[0]} {digests[1] if digests[1:] else request.holdout}")
    known = {"digest": digest, "validation_digest": digests[2][:16] if digests[2:] else ""}
    return of_splits(splits, names, request, origin, problem, **known)
