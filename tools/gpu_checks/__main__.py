"""Check this machine's GPU against its CPU, with no network and within 8 minutes. Run it from the project's folder.

    training   every objective and task in every precision, a resume, steps that never wait, and train.memory_gb
    graphs     steps that are replayed as CUDA graphs, against steps that are not
    compile    train.compile against the CPU, and its memory
    track      a short run of the GPU benchmark

It prints a row for each check, and exits with 1 if one fails or the time runs out.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

# Seconds from the start by which each must end. The first three run side by side, and the timed one alone.
DEADLINES = {"training": 280, "graphs": 280, "compile": 280, "track": 460}
STAGES = (("training", "graphs", "compile"), ("track",))
SLOWER_ON_A_CPU = 4


def command_of(part: str, device: str, work: Path) -> list[str]:
    """A process for each part: a CUDA error spoils its process, and a hang must not pass the deadline."""
    if part != "track":
        return [sys.executable, "-m", "tools.gpu_checks.checks", part, device, str(work)]
    size = ["--steps", "40", "--shapes", "deit_roberta"] if device == "cuda" else ["--cpu"]
    return [sys.executable, "-m", "tools.benchmarks", "gpu", "--eager-only", "--seeds", "1", "--work", str(work), *size]


def why_skipped(part: str, device: str) -> str | None:
    if part == "track" and device == "mps":
        return "it needs CUDA's memory cap"
    return 'it needs pip install ".[open_clip]"' if part == "track" and not find_spec("open_clip") else None


def outcome_of(process: subprocess.Popen, deadline: float) -> str:
    try:
        return "FAILED" if process.wait(max(0, deadline - time.monotonic())) else "ok"
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"


def end(process: subprocess.Popen) -> None:
    if process.poll() is None and sys.platform == "win32":
        subprocess.run(["taskkill", "/f", "/t", "/pid", str(process.pid)], capture_output=True)
    elif process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_parts(parts: list[str], device: str, work: Path, started: float) -> dict[str, str]:
    outcomes = {part: f"skipped: {reason}" for part in parts if (reason := why_skipped(part, device))}
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "QUEUEPRETRAIN_CACHE": str(work / "cache")}
    stretch = SLOWER_ON_A_CPU if device == "cpu" else 1
    for stage in STAGES:
        running = {
            part: subprocess.Popen(command_of(part, device, work / part), env=environment, start_new_session=True)
            for part in stage
            if part in parts and part not in outcomes
        }
        try:
            outcomes |= {part: outcome_of(one, started + stretch * DEADLINES[part]) for part, one in running.items()}
        finally:
            for process in running.values():
                end(process)
    return outcomes


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(
        "python -m tools.gpu_checks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cpu", action="store_true", help="let the CPU stand in, which checks this script and no GPU")
    parser.add_argument("--only", nargs="+", choices=DEADLINES, default=list(DEADLINES))
    options = parser.parse_args()
    from queuepretrain.models.hardware import best_device

    found, problem = best_device()
    if found.type == "cpu" and not options.cpu:
        parser.exit(2, f"error: {problem or 'torch sees no GPU'}. --cpu checks the script alone\n")
    device = "cpu" if options.cpu else found.type
    print(f"| Check, on {device} | Result | Errors |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        outcomes = run_parts(options.only, device, Path(work), started)
    print("", *(f"{part}: {outcome}" for part, outcome in outcomes.items()), sep="\n")
    print(f"{time.monotonic() - started:.0f} s" + (". The CPU stood in: no GPU was checked" if options.cpu else ""))
    return int(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
