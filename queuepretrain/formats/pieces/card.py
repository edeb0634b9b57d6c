"""An export's README.md: the models that it descends from, how to open it, and what its run recorded."""

from pathlib import Path

import yaml

from queuepretrain.formats.format import EmbeddingParts, ModelParts

CARD = "README.md"


def write_card(model: ModelParts, folder: Path, library: str, usage: str) -> None:
    """The head is the metadata that the Hugging Face hub reads."""
    described = model.description
    bases = {"image": described.image.base} | ({"text": described.text.base} if described.text else {})
    named = list(dict.fromkeys(_hub_name(side, base) for side, base in bases.items() if base))
    head = {"library_name": library, **({"base_model": named} if named else {})}
    title = "An image-text model" if isinstance(model, EmbeddingParts) else f"An image {described.task} model"
    origins = [f"- The {side} tower began as {_origin(side, base)}." for side, base in bases.items()]
    if named:
        origins.append("- The licence of each base model applies to this one too.")
    if isinstance(model, EmbeddingParts) and model.description.images_only:
        origins.append("- It learned from images with no text, so use it to compare images only.")
    parts = [f"---\n{yaml.safe_dump(head)}---", f"# {title}", "\n".join(origins), usage.strip(), _facts_of_run(model)]
    (folder / CARD).write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")


def _hub_name(side: str, base: str) -> str:
    """A bare timm name is a repository of `timm`."""
    return f"timm/{base}" if side == "image" and "/" not in base else base.removeprefix("hf-hub:")


def _origin(side: str, base: str | None) -> str:
    return f"`{_hub_name(side, base)}`" if base else "random weights or a local folder"


def _facts_of_run(model: ModelParts) -> str:
    """The table in our own folder's card."""
    card = model.folder.path / CARD
    if model.folder.is_published or not card.is_file():
        return ""
    lines = card.read_text(encoding="utf-8", errors="replace").splitlines()
    return "\n".join(line for line in lines if line.startswith("|"))
