"""Write a very small model, checkpoint and server folder in today's format, for later releases to open.

python tools/write_format_fixture.py tests/format_2
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import queuepretrain as qp
from queuepretrain.config.loader import merge, read_settings
from queuepretrain.generated.scenes import random_scenes, write_captioned
from queuepretrain.generated.text_model import write_blank_text_model
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.limits import Limits
from queuepretrain.server.plans import JobRequest
from queuepretrain.server.runner import Worker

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


def write_server_folder(out: Path) -> None:
    """A finished CoCa job with what its model gives, and a job that is still waiting."""
    write_blank_text_model(out / "server/text", [s.caption for s in random_scenes(8, 0)], width=8, layers=2)
    preset = merge(read_settings(out / "settings.yaml"), {"objective": "coca", "text.model": "../../text"})
    jobs = Jobs(out / "server", {"small": preset | {"caption.queries": 2}}, Limits())
    ids = []
    for name in ("finished", "waiting"):
        upload = jobs.new_upload()
        shutil.copy(out / "pairs.csv", jobs.uploads.folder(upload))
        shutil.make_archive(str(jobs.uploads.folder(upload) / "pairs"), "zip", out, "pairs")
        ids.append(jobs.create(JobRequest(upload=upload, name=name))["id"])
    folder = jobs.store.folder(ids[0])
    Worker(folder, "train").result()
    jobs.store.move(ids[0], ("queued",), "finished")
    for path in [*(folder / "run").iterdir(), *(out / "server").glob("jobs/*/log.txt"), out / "server/training.lock"]:
        if path.name not in ("model", "metrics.jsonl"):  # the rest is large, or names this machine's folders
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    model = qp.load(folder / "run")
    answers = {"text": model.encode_texts("a red circle").tolist(), "captions": model.caption(out / "pairs/00000.png")}
    (out / "server/answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    write_server_folder(Path(sys.argv[1]).resolve())
