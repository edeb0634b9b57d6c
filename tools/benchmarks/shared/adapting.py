"""The adapt track's contenders: each trains as one timed process, and embeds with its own library."""

import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tools.benchmarks.peers import peer, sentence_peer
from tools.benchmarks.shared.contenders import ADAMW, tuned
from tools.benchmarks.shared.machine import this_machine
from tools.benchmarks.shared.measure import OURS, timed
from tools.benchmarks.shared.tracks import read_pairs

Costs = dict[str, float]

# open_clip counts the projection as the first of the unlocked groups, so 3 leaves it and two blocks.
LOCKED = "--lock-image --lock-image-unlocked-groups 3 --lock-text --lock-text-unlocked-layers 3"


@dataclass(frozen=True)
class Job:
    model: str
    table: Path
    out: Path
    seed: int

    def exported(self, to: str) -> Path:
        """The starting model in a peer's format, made once and outside the timing. Its library checks each export."""
        folder = self.out.parent / f"start-{to}"
        if not folder.exists():
            timed([*OURS, "export", self.model, "--to", to, "--out", folder])
        return folder


def train_ours(job: Job, settings: str) -> Costs:
    """From an empty feature cache, with the model already downloaded."""
    timed([sys.executable, "-c", "import sys, queuepretrain; queuepretrain.load(sys.argv[1])", job.model])
    cache = job.out.with_name("features")
    shutil.rmtree(cache, ignore_errors=True)
    fixed = [f"init={job.model}", f"data.train={job.table}", f"out={job.out}", f"cache.folder={cache}"]
    costs = timed([*OURS, "pretrain", "adapt", *fixed, f"train.seed={job.seed}", *settings.split()])
    cached = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    shutil.rmtree(cache, ignore_errors=True)
    return costs | {"cache_mb": cached / 2**20}


def train_open_clip(job: Job, lr: float, batch_size: int, flags: str) -> Costs:
    start = job.exported("open_clip")
    stored = json.loads((start / "open_clip_config.json").read_bytes())
    stored["model_cfg"]["text_cfg"]["variable_text"] = True  # pad each batch to its longest text, and not to 77
    (start / "open_clip_config.json").write_text(json.dumps(stored))
    recipe = replace(tuned(f"--lr {lr} {ADAMW} {flags}"), batch_size=batch_size, epochs=1)
    warmup = len(read_pairs(job.table)) // batch_size // 10
    words = peer.train_flags(start, job.table, job.out, job.seed, recipe, warmup)
    costs = timed([sys.executable, "-m", "open_clip_train.main", *words], recipe.environment)
    (job.out / "model").symlink_to(Path("..", start.name))
    return costs


def train_sentence_transformers(job: Job, lr: float, batch_size: int, scale: float) -> Costs:
    arguments = {"learning_rate": lr, "per_device_train_batch_size": batch_size, "scale": scale, "seed": job.seed}
    arguments["bf16"] = this_machine().precision == "amp_bf16"
    return timed(
        [*sentence_peer.COMMAND, "train", job.exported("transformers"), job.table, job.out, json.dumps(arguments)]
    )


def train(contender: str, job: Job, settings: dict) -> Costs:
    match contender:
        case "ours":
            return train_ours(job, **settings)
        case "open_clip":
            return train_open_clip(job, **settings)
        case "open_clip_locked":
            return train_open_clip(job, **settings | {"flags": f"{LOCKED} {settings['flags']}"})
        case "sentence_transformers":
            return train_sentence_transformers(job, **settings)
    job.out.mkdir()  # the untouched model only needs a place for its vectors
    return {}


def embed(contender: str, model: str, run: Path, table: Path, out: Path) -> None:
    match contender:
        case "untouched" | "ours":
            timed([*OURS, "embed", run if contender == "ours" else model, table, "--out", out])
        case "open_clip" | "open_clip_locked":
            timed([*peer.COMMAND, "embed", run, table, out])
        case "sentence_transformers":
            timed([*sentence_peer.COMMAND, "embed", run, table, out])
