"""Pictures for TensorBoard: the graph, an augmented batch, and predicted masks."""

import colorsys
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from relgraph.common.problems import SEGMENTATION, UNLABELLED
from relgraph.config.schema import epochs_of
from relgraph.graphs.graph import Graph
from relgraph.loaders.batches import Batch
from relgraph.loaders.loader import Data
from relgraph.runs.identity import RunSpec
from relgraph.training.loop import Progress, Sink, evaluations
from relgraph.training.sinks import TensorBoard, place_of

SHOWN, MAX_PREDICTIONS = 8, 10
SIDE, MAX_DRAWN_EDGES = 320, 2000
PALETTE = np.array(
    [colorsys.hsv_to_rgb(n * 0.618 % 1, 0.75 - 0.2 * (n % 2), 0.95) for n in range(UNLABELLED)]
    + [(0, 0, 0)]
)
"""Neighbouring classes get distant hues. What is unlabelled is black."""


class Pictures(Sink):
    def __init__(self, board: TensorBoard, run: RunSpec, data: Data, model: nn.Module) -> None:
        self.writers, self.run, self.data, self.model = board.writers, run, data, model
        problem = run.fit.data.problem
        self.has_masks = problem.name == SEGMENTATION
        self.epochs = epochs_of(run.fit.given.optim)

    def on_start(self, progress: Progress) -> None:
        fit, (channels, *sides) = self.run.fit, self.run.fit.data.image
        for graph in fit.graphs[:1]:
            self.writers["train"].add_image("graph", np.array(_drawn(graph)), 0, dataformats="HWC")
        if channels in (1, 3) and min(sides) > 1:
            self._add(
                "train", "batch", self._rows(next(self.data.train.epoch(self.run.seed, 0))), 0
            )

    @torch.no_grad()
    def on_epoch(self, progress: Progress) -> None:
        record, held_out = progress.history[-1], self.data.validation or self.data.test
        is_due = (self.epochs - record["epoch"]) % -(-self.epochs // MAX_PREDICTIONS) == 0
        if self.has_masks and held_out and is_due and evaluations([record]):
            spread = slice(None, None, max(1, held_out.examples // SHOWN))
            batch = next(iter(replace(held_out, batch_size=SHOWN, shard=spread)))
            rows = [*self._rows(batch), _coloured(self.model.eval()(batch.inputs).argmax(dim=1))]
            self._add("eval", "predictions", rows, place_of(record))

    def _rows(self, batch: Batch) -> Iterator[Tensor]:
        images, scale = batch.inputs[:SHOWN].float().cpu(), self.data.normalization
        if scale.mean:
            mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (scale.mean, scale.std))
            images = images * std + mean
        images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
        yield images[:, :3].expand(-1, 3, -1, -1)
        if self.has_masks:
            yield _coloured(batch.targets[:SHOWN])

    def _add(self, writer: str, tag: str, rows: Iterable[Tensor], step: int) -> None:
        framed = (nn.functional.pad(row.float(), [1] * 4, value=1) for row in rows)
        picture = torch.cat([torch.cat(list(row), 2) for row in framed], 1)
        self.writers[writer].add_image(tag, picture, step)


def _coloured(masks: Tensor) -> Tensor:
    return torch.from_numpy(PALETTE[masks.cpu().numpy() % len(PALETTE)]).permute(0, 3, 1, 2)


def _drawn(graph: Graph) -> Image.Image:
    """The nodes on a circle, beside the adjacency matrix. matplotlib would outlast a short run."""
    picture = Image.new("RGB", (2 * SIDE, SIDE), "white")
    links = graph.adjacency.T | np.eye(graph.nodes, dtype=bool)
    picture.paste(Image.fromarray(~links).resize((SIDE, SIDE), Image.Resampling.NEAREST), (SIDE, 0))
    turns = np.exp(2j * np.pi * np.arange(graph.nodes) / graph.nodes)
    places, pen = SIDE * (0.5 + 0.45 * np.c_[turns.imag, -turns.real]), ImageDraw.Draw(picture)
    for ends in np.argwhere(graph.adjacency) if graph.adjacency.sum() <= MAX_DRAWN_EDGES else ():
        pen.line(places[ends].ravel().tolist(), "grey")
    for x, y in places.tolist():
        pen.ellipse([x - 3, y - 3, x + 3, y + 3], "#0072b2")
    return picture
