"""ONNX graphs with a dynamic batch and text length: one for each tower, or one for a fine-tuned model."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.schema import Options
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.extras import require
from queuepretrain.formats.format import FinetunedParts, Format, ModelParts
from queuepretrain.formats.pieces.probes import compare, probe_images, probe_texts
from queuepretrain.formats.pieces.tokenizer_files import write_tokenizer
from queuepretrain.models.description import ImageDescription
from queuepretrain.models.towers.image import ImageTower

PREPROCESSING = "preprocessing.json"
USAGE = """
`preprocessing.json` says how to prepare images, and `tokenizer.json` prepares texts. Open each graph with
`onnxruntime.InferenceSession`. The batch and the text length may be of any size.
"""
PROBE_ROWS = 5  # as many as there are probe texts

Inputs = dict[str, Tensor]


class OnnxFormat(Format):
    library = "onnx"

    def recognises(self, folder: Path) -> bool:
        return (folder / PREPROCESSING).is_file() and any(folder.glob("*.onnx"))

    def read(self, folder: Path, options: Options) -> ImageTower:
        raise UserError(f"{folder} is an ONNX export, which cannot be trained: start from the run that it came from")

    def usage(self, model: ModelParts) -> str:
        return USAGE

    def write(self, model: ModelParts, folder: Path) -> float:
        require("onnxscript", "onnx")
        (folder / PREPROCESSING).write_text(json.dumps(_preprocessing(model), indent=2), encoding="utf-8")
        stills = probe_images(model.image, PROBE_ROWS)[1].float()
        pixels = {"pixels": torch.cat([stills.roll(frame, 0) for frame in range(model.image.frames)], 1)}
        if model.tokenizer:
            write_tokenizer(_with_mask(model.tokenizer, model.tokenizer.max_tokens), folder)
        if isinstance(model, FinetunedParts):
            return _write_graph(
                model.network, pixels, model.tokenizer, model.network.output_names, folder / "model.onnx"
            )
        return max(
            _write_graph(model.image, pixels, None, ("image_vectors",), folder / "image.onnx"),
            _write_graph(model.text, {}, model.tokenizer, ("text_vectors",), folder / "text.onnx"),
        )


class _Graph(nn.Module):
    """With a tokenizer, the last two inputs are a text's tokens and mask [B, L]."""

    def __init__(self, module: nn.Module, tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self.module = module
        self.max_tokens = self.closing_tokens = 0
        self.pad_to, self.pad_id = (tokenizer.pad_to, tokenizer.pad_id) if tokenizer else (None, 0)
        if tokenizer:
            self.max_tokens = tokenizer.max_tokens
            self.closing_tokens = tokenizer.backend.encode("a").special_tokens_mask[::-1].index(0)

    def forward(self, inputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        if not self.max_tokens:
            return self.module(*inputs)
        # transformers' tokenizers cut a long text only when asked to, so the graph cuts too, keeping the end token.
        *others, tokens, mask = inputs
        excess = (mask.sum(1, keepdim=True) - self.max_tokens).clamp(min=0)
        places = torch.arange(torch.sym_min(tokens.shape[1], self.max_tokens))
        places = torch.where(places < self.max_tokens - self.closing_tokens, places, places + excess)
        tokens, mask = tokens.gather(1, places), mask.gather(1, places)
        if self.pad_to:  # SigLIP reads a fixed length, padding and all
            tokens = functional.pad(tokens, (0, self.pad_to), value=self.pad_id)[:, : self.pad_to]
            mask = torch.ones_like(tokens)
        return self.module(*others, tokens, mask)


def _with_mask(tokenizer: Tokenizer, max_tokens: int) -> Tokenizer:
    """Every text graph takes the same inputs: tokens padded to the longest text, and their mask."""
    return Tokenizer(tokenizer.definition, tokenizer.special_tokens, max_tokens, repairs=tokenizer.repairs)


def _resizing(image: ImageDescription) -> str:
    preprocessing = image.preprocessing
    library = "Pillow's" if preprocessing.resizer == "pillow" else "torchvision's antialiased"
    how = f"with {library} {preprocessing.filter} filter"
    if not preprocessing.crops:
        return f"the whole image resized to `size` (height, width) {how}"
    high, wide = (round(side * preprocessing.zoom) for side in image.size)
    target = f"cover {wide}x{high} px in its own proportions" if preprocessing.keeps_aspect else f"{wide}x{high} px"
    return f"resized to {target} {how}, then its centre cropped to `size` (height, width)"


def _preprocessing(model: ModelParts) -> dict[str, object]:
    layout = f"float32 [batch, {3 * model.image.frames}, height, width] from 0 to 255"
    if model.image.frames > 1:
        layout += ", frame after frame"
    facts: dict[str, object] = {
        "pixels": f"{layout}: upright RGB, {_resizing(model.image.description)}",
        "size": model.image.size,
    }
    facts["preprocessing"] = model.image.preprocessing.model_dump(exclude={"reduced_jpeg"})
    facts["task"] = model.description.task
    if isinstance(model, FinetunedParts):
        facts["classes"] = model.description.classes
        if model.description.mask_values:
            facts["mask_values"] = model.description.mask_values
        facts |= model.description.model_dump(include={"min_score", "tile"}, exclude_none=True)
    else:
        facts["temperature"], facts["bias"] = model.description.temperature, model.description.bias
    return facts


def _write_graph(
    module: nn.Module, pixels: Inputs, tokenizer: Tokenizer | None, outputs: tuple[str, ...], target: Path
) -> float:
    """Checked on several rows with their texts uncut, and on one row, which proves the axes dynamic."""
    runtime = require("onnxruntime", "onnx")
    ours = cut = uncut = pixels
    if tokenizer:
        texts = probe_texts(tokenizer.max_tokens)
        ours = pixels | _text_inputs(tokenizer, texts)
        cut, uncut = (pixels | _text_inputs(_with_mask(tokenizer, n * tokenizer.max_tokens), texts) for n in (1, 2))
    _trace(_Graph(module, tokenizer).eval(), cut, outputs).save(target)
    session = runtime.InferenceSession(target, providers=["CPUExecutionProvider"])
    differences = []
    for rows, given in ((PROBE_ROWS, uncut), (1, cut)):
        expected = module(*(tensor[:rows] for tensor in ours.values()))
        found = session.run(None, {name: tensor[:rows].numpy() for name, tensor in given.items()})
        pairs = zip(found, expected if isinstance(expected, tuple) else [expected], strict=True)
        differences += [compare(target.name, *pair) for pair in pairs]
    return max(differences)


def _text_inputs(tokenizer: Tokenizer, texts: list[str]) -> Inputs:
    batch = tokenizer(texts)
    return {"input_ids": batch.tokens, "attention_mask": batch.mask.long()}


def _trace(graph: nn.Module, inputs: Inputs, outputs: tuple[str, ...]) -> "torch.onnx.ONNXProgram":
    """On a corner of `inputs`, so that the check runs at other shapes."""
    corner = [(tensor[:2] if name == "pixels" else tensor[:2, :8]).clone() for name, tensor in inputs.items()]
    axes = [{0: "batch"} if name == "pixels" else {0: "batch", 1: "length"} for name in inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            (corner,),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(axes,),
            verbose=False,
        )
    assert program
    return program
