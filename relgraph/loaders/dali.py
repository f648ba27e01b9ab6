"""Decodes and resizes image files with NVIDIA's DALI: on the GPU, or without one on the CPU.

The order and the crops are relgraph's own draws, so shards and resuming work as for any source.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from relgraph.datasets.images import open_image, read_bytes
from relgraph.loaders.pixels import Rows, View, Workers, jobs_of
from relgraph.loaders.reading import require_dali


class DaliPixels:
    """Images that DALI decodes when their batch is due, from files that the workers read."""

    def __init__(
        self, paths: NDArray[Any], view: View, workers: Workers, device: torch.device
    ) -> None:
        require_dali()
        self.paths, self.view, self.workers, self.device = paths, view, workers, device
        self._pipeline: Any = None

    def batches(self, rows: Rows, crop_seeds: Rows | None = None) -> Iterator[Tensor]:
        jobs = jobs_of(self.paths, self.view, rows, crop_seeds)
        for paths, encoded, lengths, boxes in self.workers.map(_read, jobs):
            try:
                batch = self._decoded([part.numpy() for part in encoded.split(lengths)], boxes)
            except RuntimeError:
                self._pipeline = None
                for path in paths:  # DALI does not say which file is damaged.
                    open_image(path, self.view.shape.channels)
                raise
            yield batch

    def _decoded(self, files: list[NDArray[np.uint8]], boxes: NDArray[np.float32]) -> Tensor:
        """Decode one batch. The pipeline holds none between calls, so passes may overlap."""
        if self._pipeline is None or self._pipeline.max_batch_size < len(files):
            self._pipeline = _pipeline(self.view, len(files), self.workers.count, self.device)
        corners = {"starts": boxes[:, [1, 0]].copy(), "ends": boxes[:, [3, 2]].copy()}
        (images,) = self._pipeline.run(files=files, **corners)
        batch: Tensor = from_dlpack(images.as_tensor())
        return batch.permute(0, 3, 1, 2).to(
            self.device, copy=True, memory_format=torch.contiguous_format
        )


def _pipeline(view: View, batch_size: int, threads: int, device: torch.device) -> Any:
    from nvidia.dali import Pipeline, fn, types

    gpu = torch.empty(0, device=device).device.index if device.type == "cuda" else None
    with Pipeline(batch_size, max(1, threads), gpu, prefetch_queue_depth=1) as pipeline:
        files, starts, ends = (fn.external_source(name=n) for n in ("files", "starts", "ends"))
        colours = types.RGB if view.shape.channels == 3 else types.GRAY
        where = "cpu" if gpu is None else "mixed"
        images = fn.decoders.image(files, device=where, output_type=colours)
        pipeline.set_outputs(fn.resize(images, size=view.shape[1:], roi_start=starts, roi_end=ends))
    return pipeline


def _read(
    view: View, paths: NDArray[Any], crop_seeds: Any
) -> tuple[NDArray[Any], Tensor, list[int], NDArray[np.float32]]:
    """Return the files' bytes, end to end, and the box to cut from each."""
    files, sizes = zip(*(_plain_file(path, view.shape.channels) for path in paths), strict=True)
    boxes = list(map(view.box, sizes, [None] * len(paths) if crop_seeds is None else crop_seeds))
    encoded = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
    return paths, encoded, list(map(len, files)), np.array(boxes, np.float32)


def _plain_file(path: str, channels: int) -> tuple[bytes, tuple[int, int]]:
    """Return a file's bytes and size. Pillow decodes any that DALI would show differently."""
    content = read_bytes(path)
    try:
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        # DALI fills a truncated image with grey.
        if image.mode in ("RGB", "L") and is_upright and content.endswith(b"\xff\xd9"):
            return content, image.size
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        pass
    seen, plain = open_image(path, channels), io.BytesIO()
    seen.save(plain, "PPM")
    return plain.getvalue(), seen.size
