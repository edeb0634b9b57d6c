"""ONNX graphs with a dynamic batch and text length: one for each tower, or one for a fine-tuned model."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from queuepretrain.extras import require
from queuepretrain.formats.source import PROBE_TEXTS, Source, compare

RESIZE = "upright RGB, the whole image resized to `size` (height, width) with Pillow's bicubic filter"


class _TextGraph(nn.Module):
    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.tower(input_ids, attention_mask)


def export_onnx(source: Source, folder: Path) -> float:
    require("onnxscript", "onnx")
    frames = source.image.frames
    stills = source.probe_images(5)[1].float()
    pixels = {"pixels": torch.cat([stills.roll(frame, 0) for frame in range(frames)], 1)}
    layout = f"float32 [batch, {3 * frames}, height, width] from 0 to 255" + ", frame after frame" * (frames > 1)
    preprocessing = {"pixels": f"{layout}: {RESIZE}", "size": source.image.size}
    kept = ("task", "classes", "mask_values", "temperature")
    preprocessing |= {key: value for key, value in source.description if key in kept and value}
    (folder / "preprocessing.json").write_text(json.dumps(preprocessing, indent=2), encoding="utf-8")
    texts = {}
    if source.tokenizer:
        source.save_tokenizer(folder)
        tokens, mask, _ = source.tokenizer(PROBE_TEXTS)
        texts = {"input_ids": tokens, "attention_mask": mask.long()}
    if source.network:
        return _write(source.network, pixels | texts, source.network.output_names, folder / "model.onnx")
    assert source.text
    return max(
        _write(source.image, pixels, ("image_vectors",), folder / "image.onnx"),
        _write(_TextGraph(source.text).eval(), texts, ("text_vectors",), folder / "text.onnx"),
    )


def _write(module: nn.Module, inputs: dict[str, Tensor], outputs: tuple[str, ...], target: Path) -> float:
    """Traced on a corner of `inputs`, and checked on the whole and on one row, which proves the axes dynamic."""
    runtime = require("onnxruntime", "onnx")
    example = tuple((tensor[:2, :8] if tensor.ndim == 2 else tensor[:2]).clone() for tensor in inputs.values())
    axes = [{0: "batch", 1: "length"} if tensor.ndim == 2 else {0: "batch"} for tensor in example]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            example,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=axes,
            verbose=False,
        )
    assert program
    program.save(target)
    session, differences = runtime.InferenceSession(target, providers=["CPUExecutionProvider"]), []
    for rows in (slice(None), slice(1)):
        ours = module(*(tensor[rows] for tensor in inputs.values()))
        theirs = session.run(None, {name: tensor[rows].numpy() for name, tensor in inputs.items()})
        pairs = zip(theirs, ours if isinstance(ours, tuple) else (ours,), strict=True)
        differences += [compare(target.name, *pair) for pair in pairs]
    return max(differences)
