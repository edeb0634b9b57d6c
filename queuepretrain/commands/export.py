"""Write a model for another library."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from queuepretrain.commands.load import load
from queuepretrain.errors import UserError
from queuepretrain.files import atomic, require_empty
from queuepretrain.formats.names import FORMAT_NAMES, FormatName
from queuepretrain.formats.placing import fit_to_place

if TYPE_CHECKING:
    from queuepretrain.formats.format import ModelParts


class Exported(TypedDict):
    out: str
    files: list[str]
    largest_difference: float


def export(
    run: str | os.PathLike[str], to: FormatName, out: str | os.PathLike[str], *, portable: bool = False
) -> Exported:
    """`out` is filled only once the target library has reloaded the export and given the source's outputs.

    `portable` is for an export that will be sent elsewhere: it names no path of this machine, even with no hub.
    """
    if to not in FORMAT_NAMES:
        raise UserError(f"cannot export to '{to}': choose among {', '.join(FORMAT_NAMES)}")
    out = require_empty(Path(out))
    import torch

    from queuepretrain.formats.choice import format_named
    from queuepretrain.formats.pieces.card import write_card

    model = _load_parts(run)
    with atomic(out) as folder, torch.no_grad():
        folder.mkdir()
        target = format_named(to)
        difference = target.write(model, folder)
        write_card(model, folder, target.library, target.usage(model))
        if not portable:
            fit_to_place(folder, out)
        files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {"out": str(out), "files": files, "largest_difference": difference}


def _load_parts(run: str | os.PathLike[str]) -> "ModelParts":
    from queuepretrain.formats.format import EmbeddingParts, FinetunedParts
    from queuepretrain.inference.embedder import Embedder
    from queuepretrain.inference.predictor import Predictor

    model = load(run, "cpu")
    if isinstance(model, Embedder):
        return EmbeddingParts(model.folder, model.description, model.image_tower, model.text_tower, model.tokenizer)
    assert isinstance(model, Predictor)
    return FinetunedParts(model.folder, model.description, model.image_tower, model.network, model.tokenizer)
