"""`image/` and `text/` folders for `AutoModel`, and the projections beside them."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from queuepretrain.formats.source import PROBE_TEXTS, Source, compare
from queuepretrain.formats.timm import write_timm_folder


def export_transformers(source: Source, folder: Path) -> float:
    write_timm_folder(source, folder / "image", with_head=False)  # transformers opens timm's own format
    images, pixels = source.probe_images()
    inputs = AutoImageProcessor.from_pretrained(folder / "image")(images, return_tensors="pt")
    pooled = {"image": AutoModel.from_pretrained(folder / "image")(**inputs).pooler_output}
    if source.text is None or source.tokenizer is None:
        return compare("image model", pooled["image"], source.image.pooled(pixels))

    source.text.backbone.save_pretrained(folder / "text")
    source.save_tokenizer(folder / "text")
    projections: dict[str, Tensor] = {}
    for side, tower in (("image", source.image), ("text", source.text)):
        weight = tower.projection.weight
        projections |= {f"{side}.weight": weight, f"{side}.bias": -weight @ tower.projection.center}
    save_file(projections, folder / "projections.safetensors")

    inputs = AutoTokenizer.from_pretrained(folder / "text")(
        PROBE_TEXTS, padding=True, truncation=True, return_tensors="pt"
    )
    hidden, mask = AutoModel.from_pretrained(folder / "text")(**inputs)[0], inputs["attention_mask"][..., None]
    pooled["text"] = (hidden * mask).sum(1) / mask.sum(1)
    saved, ours = load_file(folder / "projections.safetensors"), {"image": source.image(pixels)}
    ours["text"] = source.text(*source.tokenizer(PROBE_TEXTS))
    theirs = {side: functional.linear(pooled[side], saved[f"{side}.weight"], saved[f"{side}.bias"]) for side in ours}
    return max(compare(f"{side} model", functional.normalize(theirs[side]), ours[side]) for side in ours)
