"""Write a model for another library."""

import os
from pathlib import Path
from typing import Any, Literal

from queuepretrain.commands.load import load
from queuepretrain.errors import UserError
from queuepretrain.files import atomic, require_empty


def export(
    run: str | os.PathLike[str], to: Literal["timm", "transformers", "open_clip", "onnx"], out: str | os.PathLike[str]
) -> dict[str, Any]:
    """`out` appears only once the target library has reloaded it and given the source's outputs."""
    out = require_empty(Path(out))
    import torch

    from queuepretrain.formats.source import Source

    model = load(run, "cpu")
    source = Source.of(model, to)
    with atomic(out) as folder, torch.no_grad():
        folder.mkdir()
        match to:
            case "timm":
                from queuepretrain.formats.timm import export_timm

                difference = export_timm(source, folder)
            case "transformers":
                from queuepretrain.formats.transformers import export_transformers

                difference = export_transformers(source, folder)
            case "open_clip":
                from queuepretrain.formats.open_clip import export_open_clip

                difference = export_open_clip(source, folder, out)
            case "onnx":
                from queuepretrain.formats.onnx import export_onnx

                difference = export_onnx(source, folder)
            case _:
                raise UserError(f"cannot export to '{to}': choose timm, transformers, open_clip or onnx")
    files = sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    return {"out": str(out), "files": files, "largest_difference": difference}
