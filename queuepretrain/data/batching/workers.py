"""Loader workers that outlast a signal to stop, and that never run the user's script."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing import connection, resource_tracker, util
from types import ModuleType
from typing import Any

from queuepretrain.process import STOP_SIGNALS

MOST_WORKERS = {"fork": 8, "spawn": 4}  # a spawned worker imports a torch of its own


def start_method() -> str:
    """Linux forks unless the program asks for spawning.

    Never a fork server, Python's default: each worker would get a copy of the data set's lists, and the server would
    hand our blocked signals on to the host's other processes.
    """
    return "fork" if sys.platform == "linux" and multiprocessing.get_start_method() != "spawn" else "spawn"


def default_workers(ranks_here: int) -> int:
    """Beside a GPU. SLURM and containers may allow fewer cores than the machine has."""
    cores = (os.cpu_count() or 2) // ranks_here
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    return min(MOST_WORKERS[start_method()], max(1, cores - 1))


@contextmanager
def starting_workers() -> Iterator[None]:
    with _stop_signals_blocked(), _script_hidden():
        yield


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """SLURM, systemd and Ctrl-C signal every process, and the run needs its batches until it has a checkpoint.

    A worker inherits the mask, so it is safe from its first instant.
    """
    if sys.platform == "win32":
        yield
        return
    if start_method() == "spawn":
        resource_tracker.ensure_running()  # starting it unblocks them
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _script_hidden() -> Iterator[None]:
    """A spawned process runs `__main__` again. Ours need nothing from it, so it needs no guard."""
    script = sys.modules["__main__"]
    if start_method() == "spawn":
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


@cache
def exit_notice(process: int) -> Any:
    """A pipe that becomes readable when this process exits. Python would send SIGTERM, and then wait for good."""
    notice, sender = multiprocessing.Pipe(duplex=False)
    util.Finalize(None, sender.send_bytes, (b"",), exitpriority=0)
    return notice


def settle_in(notice: Any, worker: int) -> None:
    """Runs first in each worker."""
    parent = multiprocessing.parent_process()
    assert parent

    def leave_on_notice() -> None:
        connection.wait([notice, parent.sentinel])
        os._exit(0)

    threading.Thread(target=leave_on_notice, daemon=True).start()
    for number in STOP_SIGNALS:  # Windows has no mask
        signal.signal(number, signal.SIG_IGN)
