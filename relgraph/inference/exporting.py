"""Writes a trained model in torch's own operators, for use without relgraph."""

import copy
import importlib.util
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from relgraph.common.errors import InputError
from relgraph.common.files import replacing, write_text
from relgraph.common.problems import IMAGE_CLASSIFICATION
from relgraph.loaders.loader import view_of
from relgraph.loaders.pixels import IMAGENET_ZOOM
from relgraph.nn.calls import blank_inputs
from relgraph.nn.rewiring import unwire
from relgraph.runs.stored import StoredRun


def export_model(network: nn.Module, run: StoredRun, out: Path) -> Path:
    """`out` ends in `.pt2` or `.onnx`. Returns the file beside it that describes the input."""
    is_onnx = out.suffix.lower() == ".onnx"
    if is_onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError("ONNX export needs the onnx extra: pip install onnx onnxscript")
    example, problem = blank_inputs(run.fit.model, 2), run.fit.data.problem
    network = _with_stock_layers(network).eval()
    network.register_forward_hook(lambda _, inputs, outputs: run.normalization.in_units(outputs))
    program = torch.export.export(
        network,
        (example,),
        dynamic_shapes=({0: torch.export.Dim("batch")},),
    )
    for node in program.graph.nodes:  # These hold this machine's paths.
        for name in ("stack_trace", "from_node"):
            node.meta.pop(name, None)
    names = ("images", "logits") if problem == IMAGE_CLASSIFICATION else ("inputs", "outputs")
    with replacing(out) as file:
        file.write(_as_onnx(program, *names) if is_onnx else _as_pt2(program))
    description = out.with_name(f"{out.name}.json")
    write_text(description, json.dumps(_description(run), indent=2) + "\n")
    return description


def _with_stock_layers(network: nn.Module) -> nn.Module:
    unwire(network := copy.deepcopy(network), lambda layer: layer.to_dense())
    return network


def _as_pt2(program: torch.export.ExportedProgram) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def _as_onnx(program: torch.export.ExportedProgram, inputs: str, outputs: str) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They concern torch's internals.
        onnx: Any = torch.onnx.export(
            program, input_names=[inputs], output_names=[outputs], dynamo=True, verbose=False
        )
    return bytes(onnx.model_proto.SerializeToString())


def _description(run: StoredRun) -> dict[str, Any]:
    image, problem = run.fit.data.image, run.fit.data.problem
    scaling = {"mean": run.normalization.mean, "std": run.normalization.std}
    if not run.fit.data.problem.has_labelled_images:
        inputs = {
            "problem": problem.name,
            "input_shape": problem.shape,
            "input_dtype": problem.dtype,
        }
        columns = {"encoding": run.encoding} if run.encoding else {}
        return {"classes": run.classes, **inputs, **scaling, **columns}
    zoom = IMAGENET_ZOOM if view_of(run.fit.data).zoomed else 1
    return {
        "classes": run.classes,
        "image_shape": image,
        "resize_short_side": round(min(image.height, image.width) * zoom),
        **scaling,
    }
