"""Write a model for another library."""

import io
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

from queuepretrain.commands.load import load
from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import load_config
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.files import atomic, require_empty
from queuepretrain.formats.names import FORMAT_NAMES, FormatName
from queuepretrain.formats.placing import fit_to_place

if TYPE_CHECKING:
    from queuepretrain.data.pairs import Pairs
    from queuepretrain.formats.format import ModelParts
    from queuepretrain.inference.int8_check import Int8Report
    from queuepretrain.inference.loaded import LoadedModel

log = logging.getLogger(__name__)

GENERATED_SCENES = 200


class Exported(TypedDict):
    out: str
    files: list[str]
    largest_difference: float  # before any quantising
    int8: NotRequired["Int8Report"]


def export(
    run: str | os.PathLike[str],
    to: FormatName,
    out: str | os.PathLike[str],
    *,
    int8: bool = False,
    data: object = None,
    portable: bool = False,
) -> Exported:
    """`out` is filled only once the target library has reloaded the export and given the source's outputs.

    `int8` quantises an ONNX export and reports the recall that it loses on `data`. The default is the run's validation
    data if that is still there, else generated scenes.

    `portable` is for an export that will be sent elsewhere: it names no path of this machine, even with no hub.
    """
    if to not in FORMAT_NAMES:
        raise UserError(f"cannot export to '{to}': choose among {', '.join(FORMAT_NAMES)}")
    if int8 and to != "onnx":
        raise UserError("--int8 is for --to onnx")
    if data is not None and not int8:
        raise UserError("--data is what --int8 is checked on: add --int8, or leave it out")
    out = require_empty(Path(out))
    import torch

    from queuepretrain.formats.choice import format_named
    from queuepretrain.formats.pieces.card import write_card

    model, target = load(run, "cpu"), format_named(to)
    checked_on = _pairs_to_check(model, data) if int8 else None  # first, since tracing is slow
    parts = _parts_of(model)
    with atomic(out) as folder, torch.no_grad():
        folder.mkdir()
        result: Exported = {"out": str(out), "files": [], "largest_difference": target.write(parts, folder)}
        usage = target.usage(parts)
        if checked_on:
            result["int8"], summary = _quantise(model, folder, *checked_on)
            usage += f"\n{summary}"
        write_card(parts, folder, target.library, usage)
        if not portable:
            fit_to_place(folder, out)
        result["files"] = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return result


def _parts_of(model: "LoadedModel") -> "ModelParts":
    from queuepretrain.formats.format import EmbeddingParts, FinetunedParts
    from queuepretrain.inference.embedder import Embedder
    from queuepretrain.inference.predictor import Predictor

    if isinstance(model, Embedder):
        return EmbeddingParts(model.folder, model.description, model.image_tower, model.text_tower, model.tokenizer)
    assert isinstance(model, Predictor)
    return FinetunedParts(model.folder, model.description, model.image_tower, model.network, model.tokenizer)


def _quantise(model: "LoadedModel", folder: Path, pairs: "Pairs", origin: str) -> tuple["Int8Report", str]:
    from queuepretrain.formats.pieces.int8 import quantise
    from queuepretrain.inference.embedder import Embedder
    from queuepretrain.inference.int8_check import in_words, int8_report, text_inputs
    from queuepretrain.models.fast.int8 import ORDINARY_TEXTS

    assert isinstance(model, Embedder)
    ordinary = ORDINARY_TEXTS if model.text_tower.has_large_channels else ()
    quantise(folder / "image.onnx")
    quantise(folder / "text.onnx", [text_inputs(model, [text]) for text in ordinary])
    log.info("checking recall on %s", origin)
    report = int8_report(model, folder, pairs, origin)
    log.info("%s", in_words(report))
    return report, in_words(report)


def _pairs_to_check(model: "LoadedModel", data: object) -> tuple["Pairs", str]:
    """And what they are, in words that name no folder, since they go into the card."""
    from queuepretrain.data.skips import Skips
    from queuepretrain.data.sources.captions import read_pairs
    from queuepretrain.inference.embedder import Embedder

    if not (isinstance(model, Embedder) and model.reads_text):
        raise UserError("--int8 checks itself on recall, so it needs a model that matches images with texts")
    if data is not None:
        reading = ReadConfig()
        pairs = read_pairs(as_source(data), reading, Skips(reading.max_skipped))
        return pairs, Path(data).name if isinstance(data, str | os.PathLike) else "the given data"
    own = _validation_pairs(model.folder.path.parent)
    if own:
        return own, "the run's validation data"
    log.warning("there is no validation data to check int8 on. For a figure that holds for your images, add --data")
    return _generated_pairs(), "generated scenes"


def _validation_pairs(run: Path) -> "Pairs | None":
    from queuepretrain.data.splits import read_splits

    if not (run / "run.json").is_file():
        return None
    try:
        return read_splits(load_config(PretrainConfig, run / "config.yaml", {"out": run})).val
    except UserError as error:
        log.warning("the run's data cannot be read: %s", error)
        return None


def _generated_pairs() -> "Pairs":
    from queuepretrain.data.pairs import Pairs
    from queuepretrain.data.refs import ImageBytes
    from queuepretrain.generated.scenes import random_scenes

    scenes, images = random_scenes(GENERATED_SCENES, seed=0, size=(128, 128)), []
    for number, scene in enumerate(scenes):
        encoded = io.BytesIO()
        scene.image().save(encoded, "PNG")
        images.append(ImageBytes(f"scene_{number}.png", encoded.getvalue()))
    return Pairs.of(images, [scene.caption for scene in scenes])
