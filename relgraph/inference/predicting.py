"""What a saved run makes of files: classes, quantities, next tokens or masks."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from relgraph.common.errors import InputError, located
from relgraph.common.files import read_text, replacing
from relgraph.common.problems import CLASSIFICATION, NEXT_TOKEN, SEGMENTATION
from relgraph.common.tables import FORMULA_START
from relgraph.datasets.folders import image_files
from relgraph.datasets.images import open_image
from relgraph.datasets.text import MAX_TEXT_MEGABYTES
from relgraph.inference.trained import Inputs, TrainedModel
from relgraph.runs.stored import StoredRun
from relgraph.training.pictures import PALETTE

BATCH_SIZE = 64
Prediction = dict[str, Any]


class Predictor:
    def __init__(self, run: StoredRun, model: TrainedModel, top: int) -> None:
        self.run, self.model, self.top = run, model, min(top, len(run.classes))
        self.problem, self.examples = run.fit.data.problem.name, run.fit.data.problem.examples
        if self.examples == "examples":
            raise InputError("this run took a Dataset of its own, not files; use relgraph.load_run")

    def of(self, paths: list[Path], decimal: str) -> Iterator[Prediction]:
        if self.examples == "rows":
            return (row for path in paths for row in self._of_a_table(path, decimal))
        if self.examples == "tokens":
            return map(self._of_a_text, paths)
        return self._of_images([file for path in paths for file in _images(path)])

    @torch.no_grad()
    def _outputs(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(inputs.to(next(self.model.parameters()).device)).cpu()
        return outputs

    def _read(self, outputs: Tensor) -> Prediction:
        """Of one example."""
        if self.problem not in (CLASSIFICATION, NEXT_TOKEN):
            return {"value": outputs.squeeze().tolist()}
        chances, labels = (part.tolist() for part in outputs.softmax(dim=0).topk(self.top))
        top = {self.run.classes[label]: p for label, p in zip(labels, chances, strict=True)}
        return {"class": next(iter(top)), "probabilities": top}

    def _of_images(self, files: list[str]) -> Iterator[Prediction]:
        size = BATCH_SIZE if self.run.fit.data.problem.has_labelled_images else 1
        for batch in (files[start : start + size] for start in range(0, len(files), size)):
            outputs = self._outputs(torch.stack([self.model.preprocess(file) for file in batch]))
            yield from ({"file": f, **self._read(o)} for f, o in zip(batch, outputs, strict=True))

    def _of_a_table(self, path: Path, decimal: str) -> Iterator[Prediction]:
        table = Inputs.of(self.run).table(path, decimal)
        with located(path):
            if table.empty:
                raise InputError("it has no rows")
            outputs = torch.cat(list(map(self._outputs, self.model.preprocess(table).split(4096))))
        for number, own in zip(table.index.tolist(), outputs, strict=True):
            yield {"file": str(path), table.index.name: number, **self._read(own)}

    def _of_a_text(self, path: Path) -> Prediction:
        text = read_text(path, MAX_TEXT_MEGABYTES)
        is_of_ids = self.run.classes[:2] == ("0", "1") and len(self.run.classes[-1]) > 1
        with located(path):
            if is_of_ids and not re.fullmatch(r"[\d\s,]+", text):
                raise InputError("the run knows token ids; write those, with spaces between them")
            ids = self.model.preprocess(
                [*map(int, re.findall(r"\d+", text))] if is_of_ids else text
            )
        return {"file": str(path), **self._read(self._outputs(ids[None])[0, -1])}

    def masks(self, paths: list[Path], out: Path) -> Iterator[Prediction]:
        """Each is a PNG of its image's size, whose palette indices are the classes."""
        assert self.problem == SEGMENTATION
        places: dict[Path, str] = {}
        for path in paths:
            for file in _images(path):
                name = Path(file).relative_to(path if path.is_dir() else path.parent)
                place = out / name.with_suffix(".png")
                if place.exists() or places.setdefault(place, file) != file:
                    raise InputError(f"the mask of {file} would replace {place}; use another --out")
        for place, file in places.items():
            logits = self._outputs(self.model.preprocess(file)[None])
            size = open_image(file, 1).size[::-1]
            logits = torch.nn.functional.interpolate(logits, size, mode="bilinear")
            mask = Image.fromarray(logits[0].argmax(dim=0).to(torch.uint8).numpy())
            mask.putpalette((255 * PALETTE).astype(np.uint8).tobytes())
            place.parent.mkdir(parents=True, exist_ok=True)
            with replacing(place) as stream:
                mask.save(stream, "PNG")
            yield {"file": file, "mask": str(place)}


def write_csv(predictions: Iterable[Prediction], out: Path) -> None:
    def cell(value: Any) -> Any:
        return re.sub(f"^(?={FORMULA_START})", "'", value) if isinstance(value, str) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for number, row in enumerate(predictions):
        if chances := row.pop("probabilities", None):
            row["probability"] = chances[row["class"]]
        writer.writerows([*([] if number else [row]), map(cell, row.values())])
    with replacing(out) as file:  # Excel needs the mark.
        file.write(text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig"))


def _images(path: Path) -> list[str]:
    files = image_files(path).tolist() if path.is_dir() else ([str(path)] if path.exists() else [])
    if not files:
        raise InputError(f"there is no image at {path}")
    return list(files)
