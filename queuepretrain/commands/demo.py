"""Train on generated scenes and show what the model retrieves. Nothing is downloaded."""

import os
from pathlib import Path
from typing import Any

from queuepretrain.commands.evaluate import evaluate
from queuepretrain.commands.load import load
from queuepretrain.commands.pretrain import pretrain
from queuepretrain.config.data import ReadConfig
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.captions import read_pairs
from queuepretrain.files import atomic
from queuepretrain.generated.scenes import random_scenes, write_captioned

TRAIN_SCENES, VAL_SCENES, QUERIES, MATCHES = 4000, 400, 6, 5


def demo(out: str | os.PathLike[str] = "runs/demo", steps: int = 250) -> dict[str, Any]:
    from queuepretrain.generated.text_model import write_blank_text_model
    from queuepretrain.inference.search.contact_sheet import draw_matches

    out = Path(out)
    data = out / "scenes"
    if not data.exists():
        with atomic(data) as fresh:
            scenes = random_scenes(TRAIN_SCENES + VAL_SCENES, seed=0)
            write_captioned(fresh / "train.csv", scenes[:TRAIN_SCENES])
            seen = set(scenes[:TRAIN_SCENES])
            write_captioned(fresh / "val.csv", [scene for scene in scenes[TRAIN_SCENES:] if scene not in seen])
            write_blank_text_model(fresh / "text_model", (scene.caption for scene in scenes[:TRAIN_SCENES]))
    run = pretrain(
        "micro",
        data={"train": data / "train.csv", "val": data / "val.csv"},
        text={"model": str((data / "text_model").resolve())},
        train={"steps": steps},
        out=out,
    )

    model, val = load(run), read_pairs(data / "val.csv", ReadConfig(), Skips())
    best = (model.encode_texts(val.texts[:QUERIES]) @ model.encode_images(val.images).T).topk(MATCHES).indices
    right = set(map(tuple, val.rows.tolist()))
    rows = [[(val.images[image], (image, text) in right) for image in row] for text, row in enumerate(best.tolist())]
    draw_matches(out / "matches.png", list(zip(val.texts, rows, strict=False)))
    scores = evaluate(run, data / "val.csv")
    shown = {name: scores[name] for name in ("text_to_image_R@1", "image_to_text_R@1", "mean_recall")}
    chance = 100 * len(right) / (len(val.images) * len(val.texts))
    return shown | {"chance_R@1": chance, "picture": str(out / "matches.png"), "model": str(run.model)}
