"""Real architectures with random weights and generated JPEGs, for benchmarks that use no network."""

from pathlib import Path
from typing import NamedTuple

from queuepretrain.generated.scenes import random_scenes
from queuepretrain.generated.text_model import write_blank_text_model
from tools.benchmarks.shared.tracks import Track, write_pairs


class Shape(NamedTuple):
    image_model: str
    image_size: int
    text_width: int
    text_layers: int
    vocabulary: int
    embed_dim: int


SHAPES = {
    "deit_roberta": Shape("deit_small_distilled_patch16_224", 224, 768, 12, 50_265, 256),
    "vit_b_32": Shape("vit_base_patch32_224", 224, 512, 12, 49_408, 512),  # CLIP's sizes, on RoBERTa's layers
    "toy": Shape("test_vit", 32, 64, 1, 1000, 32),
}


def write_generated_track(
    work: Path, pairs: int, photos: int = 1024, shape_name: str = "deit_roberta"
) -> tuple[Track, Path, list[str]]:
    """The track, its table, and the settings that turn our preset into it."""
    from transformers import AutoConfig

    scenes, shape = random_scenes(photos, 0, (400, 300)), SHAPES[shape_name]
    (work / "photos").mkdir(parents=True, exist_ok=True)
    for index, scene in enumerate(scenes):
        scene.image().save(work / f"photos/{index}.jpg", quality=90)
    rows = [(str(work / f"photos/{row % photos}.jpg"), scenes[row % photos].caption) for row in range(pairs)]
    captions = (scene.caption for scene in scenes)
    text = write_blank_text_model(work / "roberta", captions, shape.text_width, shape.text_layers)
    AutoConfig.from_pretrained(text, vocab_size=shape.vocabulary).save_pretrained(text)
    track = Track("deit_roberta", shape.image_model, shape.image_size, str(text), shape.embed_dim, False, pairs)
    settings = [f"image.model={shape.image_model}", f"image.size={shape.image_size}", f"embed_dim={shape.embed_dim}"]
    # The photos repeat, so a cache of decoded images would flatter us.
    settings += ["image.pretrained=false", "text.pretrained=false", "data.cache_mb=0"]
    return track, write_pairs(work / "generated.csv", rows), settings
