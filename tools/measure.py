"""Timing whole processes, and the commands that both toolkits are timed on."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import peer
from tracks import Track

OURS = [sys.executable, "-m", "queuepretrain"]


def timed(command: Sequence[Any], environment: dict[str, str] | None = None) -> dict[str, float]:
    """Wall seconds and peak memory of a process, start-up included."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=os.environ | (environment or {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(output.read().decode(errors="replace")[-3000:])
    return {"seconds": seconds, "peak_mb": usage.ru_maxrss / 1024}


def train_ours(preset: str, table: Path, out: Path, seed: int, settings: Sequence[str]) -> dict[str, float]:
    shutil.rmtree(out, ignore_errors=True)
    fixed = [f"data.train={table}", "data.holdout=0", f"out={out}", f"train.seed={seed}", "train.log_every=5"]
    result = timed([*OURS, "pretrain", preset, *fixed, *settings])
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return result | {"pairs_per_second": steady([line["train/pairs_per_second"] for line in lines])}


def train_peer(track: Track, table: Path, out: Path, seed: int, recipe: peer.Recipe) -> dict[str, float]:
    shutil.rmtree(out, ignore_errors=True)
    model = out.with_name(
        f"open_clip-{track.preset}{'-coca' * bool(track.decoder)}-{'tuned' if recipe.tuned else 'default'}"
    )
    eager = bool(recipe.environment)
    if not model.exists():
        timed([sys.executable, peer.__file__, "folder", json.dumps(vars(track)), model, recipe.tuned, eager])
    result = timed(peer.train_command(track, model, table, out, seed, recipe), recipe.environment)
    # Each line of its log has the mean time of a step, loading included, since the line before.
    times = re.findall(r"Batch \(t\): ([\d.]+)", (out / "out.log").read_text())
    rates = [recipe.batch_size / float(seconds) for seconds in times]
    shutil.copytree(model, out / "model")
    return result | {"pairs_per_second": steady(rates)}


def steady(rates: list[float]) -> float:
    """The rate over the run without its first quarter, in which kernels are still being built."""
    return statistics.harmonic_mean(rates[max(1, len(rates) // 4) :] or rates)


def spread(values: Iterable[float], digits: int = 1) -> str:
    values = list(values)
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
