"""A text of characters, or a file of token ids, cut into windows."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.files import check_file, file_version, read_text
from relgraph.common.problems import NEXT_TOKEN, Problem
from relgraph.datasets.dataset import Dataset, Request, Split, split_files

MAX_TEXT_MEGABYTES, MAX_IDS_MEGABYTES = 256, 65_536
MAX_VOCABULARY = 1_000_000
ID_ENDINGS = (".npy", ".bin")
_CHUNK, _SAMPLE = 2**24, 2**12


@dataclass(frozen=True)
class Tokens(Split):
    """Its examples are the windows that follow each other. Training takes any window."""

    tokens: NDArray[Any]
    is_drawn = True

    @classmethod
    def of(cls, tokens: NDArray[Any], context: int, what: object) -> "Tokens":
        if len(tokens) <= context:
            raise InputError(
                f"{what} has {len(tokens):,} tokens, but DATA.CONTEXT {context} needs "
                f"{context + 1}; lower that, or give more text"
            )
        windows = sliding_window_view(tokens, context + 1)[::context]
        return cls(windows[:, :-1], windows[:, 1:], tokens)

    @property
    def context(self) -> int:
        return int(self.inputs.shape[1])

    def divided(self, share: float, seed: int) -> tuple[Split, Split]:
        """At one place, since windows overlap."""
        cut = int(len(self.tokens) * (1 - share))
        rest = self.of(self.tokens[:cut], self.context, "the text to train on")
        return rest, self.of(self.tokens[cut:], self.context, f"the last {share:.0%} of the text")

    def drawn(self, seeds: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
        starts = seeds % (len(self.tokens) - self.context)
        windows = self.tokens[starts[:, None] + np.arange(self.context + 1)]
        return windows[:, :-1], windows[:, 1:]


def read_tokens(request: Request) -> Dataset:
    paths = split_files(request, (".txt", *ID_ENDINGS))
    if not any(are_ids := [path.suffix.lower() in ID_ENDINGS for path in paths]):
        return text_dataset([read_text(path, MAX_TEXT_MEGABYTES) for path in paths], request, paths)
    if not all(are_ids):
        raise InputError(f"{request.root} has splits of characters and of ids; keep one kind")
    most = len(request.classes) or request.num_classes or MAX_VOCABULARY
    if request.classes and request.classes != tuple(map(str, range(most))):
        raise InputError(f"the run knows characters, and {paths[0]} holds ids")
    parts, size = [], 0
    for path in paths:
        low, high, digest = _scanned(path, file_version(path))
        if low < 0 or high >= most:
            raise InputError(f"{path} has ids outside 0 to {most - 1:,}; see MODEL.NUM_CLASSES")
        parts.append((_mapped(path), digest))
        size = max(size, high + 1)
    vocabulary = tuple(map(str, range(most if request.classes or request.num_classes else size)))
    return _dataset(parts, vocabulary, request, paths)


@lru_cache(maxsize=3)
def _scanned(path: Path, version: object) -> tuple[int, int, str]:
    """The lowest id, the highest, and a digest. It reads, so that no mapped page stays."""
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
        raise InputError(
            f"{path} holds no token ids ({error}); a .bin has 16 bits for each"
        ) from None
    if not isinstance(tokens, np.memmap) or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise InputError(f"{path} must hold one row of whole numbers")
    if is_raw and tokens[:_SAMPLE:2].any() and not tokens[1:_SAMPLE:2].any():
        raise InputError(f"every second id in {path} is 0; save ids as uint16, or as a .npy")
    return tokens


def text_dataset(texts: list[str], request: Request, origins: Sequence[object]) -> Dataset:
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    vocabulary = request.classes or tuple(sorted(set().union(*map(set, texts))))
    parts = [
        (encoded(text, vocabulary, origin), hashlib.sha256(text.encode()).hexdigest())
        for text, origin in zip(texts, origins, strict=True)
    ]
    return _dataset(parts, vocabulary, request, origins)


def encoded(text: str, vocabulary: tuple[str, ...], origin: object) -> NDArray[Any]:
    if any(len(token) != 1 for token in vocabulary):
        raise InputError(f"the run knows token ids, and {origin} holds characters")
    text = unicodedata.normalize("NFC", text)
    if unknown := set(text) - set(vocabulary):
        raise InputError(f"{origin} has the character {min(unknown)!r}, which the run never saw")
    numbers = np.zeros(
        max(map(ord, vocabulary), default=0) + 1, np.min_scalar_type(len(vocabulary))
    )
    numbers[list(map(ord, vocabulary))] = range(len(vocabulary))
    return np.asarray(numbers[np.frombuffer(text.encode("utf-32-le"), "<u4")])


def _dataset(
    parts: Sequence[tuple[NDArray[Any], str]],
    vocabulary: tuple[str, ...],
    request: Request,
    origins: Sequence[object],
) -> Dataset:
    """From each split's tokens and digest."""
    context, (tokens, digests) = (request.context,), zip(*parts, strict=True)
    splits: list[Split] = [Tokens.of(t, *context, o) for t, o in zip(tokens, origins, strict=True)]
    if len(splits) == 1:
        splits = splits * 2 if request.classes else [*splits[0].divided(request.holdout, 0)]
        digests = digests[0], str(request.holdout)
    digest = hashlib.sha256(" ".join(digests[:2]).encode()).hexdigest()[:16]
    problem = Problem(NEXT_TOKEN, "tokens", context, "int64", len(vocabulary), context)
    dataset = Dataset(splits[0], splits[1], vocabulary, str(origins[0]), digest, problem=problem)
    if splits[2:]:
        return replace(dataset, validation=splits[2], validation_digest=digests[2][:16])
    return dataset
