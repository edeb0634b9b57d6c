"""Training ours and the peer as timed processes, the peer's best flags, and scoring either's vectors."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import queuepretrain as qp
from tools.benchmarks.peers import peer
from tools.benchmarks.shared.machine import this_machine
from tools.benchmarks.shared.measure import OURS, steady, timed
from tools.benchmarks.shared.tracks import Track

ADAMW = "--opt-kwargs fused=True"
MUON = "--opt timm/muon --opt-kwargs adjust_lr_fn=match_rms_adamw --opt-fallback-list *embeddings*"
GRAPHS = "--torchcompile --torchcompile-mode reduce-overhead --text-pad-multiple 16"
BEST_RECALL = {"scratch": f"--lr 2e-3 {MUON}", "pretrained": f"--lr 1e-4 {ADAMW}"}
FASTEST = {"scratch": f"--lr 2.5e-4 {ADAMW}", "pretrained": f"--lr 1e-4 {ADAMW}"}


def short_run_steps(track: str) -> int:
    """A GPU takes what one pass over the track's table allows."""
    on_cpu, on_gpu = {"scratch": (50, 240), "pretrained": (15, 180)}[track]
    return on_cpu if this_machine().device == "cpu" else on_gpu


def tuned(flags: str) -> peer.Recipe:
    device, precision, workers = this_machine()
    return peer.Recipe(f"--precision {precision} --workers {workers} --grad-clip-norm 1 {flags}", device=device)


def train_ours(track: Track, table: Path, out: Path, seed: int, settings: Sequence[str]) -> dict[str, float]:
    shutil.rmtree(out, ignore_errors=True)
    fixed = [f"data.train={table}", "data.holdout=0", f"out={out}", f"train.seed={seed}"]
    fixed.append(f"train.log_every={this_machine().log_every}")
    result = timed([*OURS, "pretrain", *track.words, *fixed, *settings])
    run = qp.Run(out)
    rate = steady([line["train/pairs_per_second"] for line in run.history()])
    return result | {"pairs_per_second": rate, "batch_size": run.started_with()["settings"]["train.batch_size"]}


def peer_model(track: Track, work: Path, recipe: peer.Recipe) -> Path:
    """The folder that describes the track's model to open_clip, written on first use."""
    model = work / f"open_clip-{track.preset}{'-coca' * bool(track.decoder)}-{'tuned' if recipe.tuned else 'default'}"
    if not model.exists():
        timed([*peer.COMMAND, "folder", json.dumps(vars(track)), model, recipe.tuned, bool(recipe.environment)])
    return model


def train_peer(track: Track, table: Path, out: Path, seed: int, recipe: peer.Recipe) -> dict[str, float]:
    shutil.rmtree(out, ignore_errors=True)
    model = peer_model(track, out.parent, recipe)
    result = timed(peer.train_command(track, model, table, out, seed, recipe), recipe.environment)
    # Each line of its log has the mean time of a step, loading included, since the line before.
    times = re.findall(r"Batch \(t\): ([\d.]+)", (out / "out.log").read_text())
    rates = [recipe.batch_size / float(seconds) for seconds in times]
    shutil.copytree(model, out / "model")
    return result | {"pairs_per_second": steady(rates)}


def recall_of(table: Path, vectors: Path, scorer: Path | None) -> float:
    """The mean recall, from a process of its own."""
    command = [scorer] if scorer else ["-m", "tools.benchmarks.shared.score"]
    return json.loads(subprocess.check_output([sys.executable, *command, table, vectors]))["mean_recall"]
