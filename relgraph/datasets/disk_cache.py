"""Keeps decoded images on disk, under a digest of their files' bytes.

An entry is the pixels of all its images, then each one's three sizes, then a checksum of both.
"""

import hashlib
import logging
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import features

from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.datasets.images import read_bytes
from relgraph.version import __version__

log = logging.getLogger(__name__)

DEFAULT_FOLDER = "~/.cache/relgraph-decoded"
ENDING = ".pixels"
MAX_REREAD_BYTES = 2**28
_DIGEST = "[0-9a-f]" * 32
Images = Sequence[NDArray[np.uint8]] | NDArray[np.uint8]
"""One array where all have one shape."""


@dataclass(frozen=True)
class DiskCache:
    """It needs no lock: entries appear whole, and two writers of one write the same bytes."""

    folder: Path
    max_bytes: int

    def images(self, paths: NDArray[Any], how: object, decode: Callable[[], Images]) -> Images:
        """What `decode` makes of these files. The `repr` of `how` tells it from other ways."""
        if not self.max_bytes:
            return decode()
        entry = self._entry(paths, how)
        with suppress(OSError, ValueError):
            return _mapped(entry, len(paths))
        images = decode()
        size = sum(image.nbytes + 12 for image in images) + 4
        # A file may have changed while it was decoded.
        if size <= self.max_bytes and self._entry(paths, how) == entry:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self.shrink_to(self.max_bytes - size)
                _store(entry, images)
            except OSError as error:
                reason = f"{self.folder}: {error.strerror}"
                log.warning("decoded images are not cached (%s); see DATA.DISK_CACHE", reason)
        return images

    def digest(self, paths: Sequence[str] | NDArray[Any]) -> str:
        """Of all the files' bytes. That of a huge set is kept until one of its files is touched."""
        from tqdm import tqdm

        stats = [_status(path) for path in paths]
        memo = self.folder / f"{hashlib.sha256(repr(stats).encode()).hexdigest()[:32]}{ENDING}"
        is_huge = self.max_bytes and sum(size for size, *_ in stats) > MAX_REREAD_BYTES
        with suppress(OSError):
            if is_huge and len(known := memo.read_bytes()) == 8:
                os.utime(memo)
                return known.hex()
        digest = hashlib.sha256()
        for path in tqdm(paths, "reading every file once", disable=None, leave=False, delay=5):
            digest.update(hashlib.sha256(read_bytes(path)).digest())
        if is_huge:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                with replacing(memo) as file:
                    file.write(digest.digest()[:8])
        return digest.hexdigest()[:16]

    def sizes(self) -> dict[Path, int]:
        """Of the entries, whole or begun, with the one used last at the end."""
        stats = {}
        for pattern in (f"{_DIGEST}{ENDING}", f".{_DIGEST}{ENDING}.*.partial"):
            for file in self.folder.glob(pattern):
                with suppress(FileNotFoundError):
                    stats[file] = file.stat()
        return {f: stats[f].st_size for f in sorted(stats, key=lambda f: stats[f].st_mtime_ns)}

    def shrink_to(self, most: int) -> None:
        sizes = self.sizes()
        for file in list(sizes):
            if sum(sizes.values()) > most or not most:
                file.unlink(missing_ok=True)
                del sizes[file]

    def _entry(self, paths: NDArray[Any], how: object) -> Path:
        decoders = __version__, PIL.__version__, features.version("libjpeg_turbo")
        digest = hashlib.sha256(repr((how, decoders)).encode())
        for content in map(read_bytes, paths):
            digest.update(len(content).to_bytes(8) + content)
        return self.folder / f"{digest.hexdigest()[:32]}{ENDING}"


def _status(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)  # noqa: PTH116 (for millions of files)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _store(entry: Path, images: Images) -> None:
    shapes, checksum = np.array([image.shape for image in images], "<u4"), 0
    with replacing(entry) as file:
        for part in map(np.ndarray.tobytes, (*images, shapes)):
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(checksum.to_bytes(4))


def _mapped(entry: Path, count: int) -> Images:
    # Copy-on-write, because torch wants to be able to write.
    content = np.asarray(np.memmap(entry, np.uint8, "c"))
    if len(content) < 12 * count or zlib.crc32(content[:-4].data) != int.from_bytes(content[-4:]):
        raise ValueError("damaged")
    with suppress(OSError):  # It may be another user's.
        os.utime(entry)
    pixels, table, _ = np.split(content, [-12 * count - 4, -4])
    shapes = table.view("<u4").reshape(count, 3).astype(np.int64)
    if (shapes == shapes[0]).all():
        return pixels.reshape(count, *shapes[0])
    parts = np.split(pixels, shapes.prod(axis=1).cumsum()[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
