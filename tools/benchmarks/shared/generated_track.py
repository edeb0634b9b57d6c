"""`deit_roberta`'s architecture with random weights and generated JPEGs, for benchmarks that use no network."""

from pathlib import Path

from queuepretrain.generated.scenes import random_scenes
from queuepretrain.generated.text_model import write_blank_text_model
from tools.benchmarks.shared.tracks import Track, write_pairs

ROBERTA_VOCABULARY = 50_265


def write_generated_track(work: Path, pairs: int, photos: int = 1024) -> tuple[Track, Path, list[str]]:
    """The track, its table, and the settings that turn our preset into it."""
    from transformers import AutoConfig

    scenes = random_scenes(photos, 0, (400, 300))
    (work / "photos").mkdir(parents=True, exist_ok=True)
    for index, scene in enumerate(scenes):
        scene.image().save(work / f"photos/{index}.jpg", quality=90)
    rows = [(str(work / f"photos/{row % photos}.jpg"), scenes[row % photos].caption) for row in range(pairs)]
    text = write_blank_text_model(work / "roberta", (scene.caption for scene in scenes), width=768, layers=12)
    AutoConfig.from_pretrained(text, vocab_size=ROBERTA_VOCABULARY).save_pretrained(text)
    track = Track("deit_roberta", "deit_small_distilled_patch16_224", 224, str(text), 256, False, pairs)
    # The photos repeat, so a cache of decoded images would flatter us.
    settings = ["image.pretrained=false", "text.pretrained=false", f"text.model={text}", "data.cache_mb=0"]
    return track, write_pairs(work / "generated.csv", rows), settings
