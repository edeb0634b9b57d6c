"""Timing whole processes, running many at once, and printing the figures."""

import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

OURS = [sys.executable, "-m", "queuepretrain"]
ONE_CORE = {"OMP_NUM_THREADS": "1"}


def timed(command: Sequence[Any], environment: dict[str, str] | None = None) -> dict[str, float]:
    """Wall seconds and peak memory of a process, start-up included."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=os.environ | (environment or {})
        )
        peak_mb = _wait(process)
        seconds = time.perf_counter() - started
        if process.returncode:
            output.seek(0)
            raise RuntimeError(output.read().decode(errors="replace")[-3000:])
    return {"seconds": seconds, "peak_mb": peak_mb}


def _wait(process: subprocess.Popen) -> float:
    """Gives its peak memory in MB, which Windows does not report."""
    if sys.platform == "win32":
        process.wait()
        return math.nan
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def side_by_side[Job, Result](run: Callable[[Job], Result], jobs: Sequence[Job], at_once: int) -> dict[Job, Result]:
    """For runs that are not timed, each of which starts a process with ONE_CORE."""
    with ThreadPoolExecutor(at_once) as pool:
        return dict(zip(jobs, pool.map(run, jobs), strict=True))


def steady(rates: list[float]) -> float:
    """The rate over the run without its first quarter, in which kernels are still being built."""
    return statistics.harmonic_mean(rates[max(1, len(rates) // 4) :] or rates)


def spread(values: Iterable[float], digits: int = 1) -> str:
    values = list(values)
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):  # each as soon as it is measured
        print(f"| {' | '.join(map(str, row))} |", flush=True)
