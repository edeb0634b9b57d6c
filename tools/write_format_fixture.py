"""Write a very small model folder and checkpoint in today's format, for later releases to prove that they open them.

python tools/write_format_fixture.py tests/format_2
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import queuepretrain as qp
from queuepretrain.data.scenes import random_scenes, write_captioned
from queuepretrain.models.blank_text_model import write_blank_text_model

SETTINGS = """preset: micro
embed_dim: 4
image: {size: 16, options: {depth: 1, embed_dim: 8, num_heads: 2, patch_size: 8}}
queue: {size: 8}
data: {holdout: 0}
train: {batch_size: 4, steps: 4, precision: fp32, accelerator: cpu}
"""


def main(out: Path) -> None:
    scenes = random_scenes(8, 0, (16, 16))
    table = write_captioned(out / "pairs.csv", scenes)
    write_blank_text_model(out / "text", [scene.caption for scene in scenes], width=8, layers=1)
    (out / "settings.yaml").write_text(SETTINGS)
    settings = {"data.train": table, "text.model": str(out / "text"), "train.checkpoint_every": 2}
    with tempfile.TemporaryDirectory() as scratch:
        run = qp.pretrain(out / "settings.yaml", out=scratch, **settings)
        shutil.copytree(run.model, out / "model")
        shutil.copy(run.checkpoints / "previous.ckpt", out / "step_2.ckpt")
    vectors = qp.embed(out / "model", table)
    np.savez(out / "vectors.npz", image=vectors["image"], text=vectors["text"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
