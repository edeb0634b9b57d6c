"""Which reader a published folder needs."""

from pathlib import Path

from queuepretrain.models.published import open_clip, transformers_clip
from queuepretrain.models.published.hub import hub_file, hub_folder, hub_name
from queuepretrain.models.published.source import ImageEncoder, Published, read_json, reading
from queuepretrain.models.published.transformers_vit import read_transformers_vit

ALIGNED_TYPES = ("clip", "siglip", "siglip2")  # transformers' names


def read_published(folder: Path, base: str | None) -> Published | None:
    """`base` is its hub name, if it came by one. None if `folder` is in neither library's format."""
    if _is_open_clip(folder):
        published = open_clip.read_open_clip(folder, base)
    elif (folder / transformers_clip.CONFIG).is_file():
        published = transformers_clip.read_transformers_clip(folder, base)
    else:
        return None
    published.tensors.check(published.links)
    return published


def read_image_encoder(name: str) -> ImageEncoder | None:
    """That of a folder or a hub model in open_clip's or transformers' format. None for any other, such as timm's."""
    base = hub_name(name)
    with reading(name):
        if base and not (_model_type(hub_file(base, transformers_clip.CONFIG)) or hub_file(base, open_clip.CONFIG)):
            return None
        folder = hub_folder(base) if base else Path(name).expanduser()
        if _is_open_clip(folder):
            return open_clip.read_image_encoder(folder, base)
        match _model_type(folder / transformers_clip.CONFIG):
            case None:
                return None
            case kind if kind in ALIGNED_TYPES:
                published = transformers_clip.read_transformers_clip(folder, base)
                return ImageEncoder.linked(published.description.image, published.tensors, published.links)
        return read_transformers_vit(folder, base)


def is_aligned_model(name: str) -> bool:
    """Whether a folder or a hub model is another library's CLIP or SigLIP, by its config alone."""
    base = hub_name(name)

    def file(called: str) -> Path | None:
        path = hub_file(base, called) if base else Path(name).expanduser() / called
        return path if path and path.is_file() else None

    with reading(name):
        return bool(file(open_clip.CONFIG)) or _model_type(file(transformers_clip.CONFIG)) in ALIGNED_TYPES


def _is_open_clip(folder: Path) -> bool:
    """Some hub repositories hold both formats, with safetensors for only one."""
    if not (folder / open_clip.CONFIG).is_file():
        return False
    return (folder / open_clip.WEIGHTS).is_file() or not _model_type(folder / transformers_clip.CONFIG)


def _model_type(config: Path | None) -> str | None:
    """timm's config has the same name, and an `architecture`."""
    settings = read_json(config) if config and config.is_file() else {}
    return None if "architecture" in settings else settings.get("model_type")
