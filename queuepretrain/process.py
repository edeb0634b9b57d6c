"""Process tuning: for good in the command line and the server's jobs, and in a user's program only where it is safe."""

import atexit
import ctypes
import gc
import io
import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import GeneratorType
from typing import NoReturn

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# Importing torch makes half a million objects that live for good; scanning them often costs a second.
RARELY = (500_000, 50, 100)
MANY_MODULES = 100
# The resource tracker ends by itself when this process does.
IDLE_FINALISERS = ("regex.", "pytorch_lightning.profilers.base", "multiprocessing.resource_tracker")
# Those that ask a run for a checkpoint. The last is Windows' Ctrl-Break.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


def tune_process() -> None:
    gc.set_threshold(*RARELY)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages: far fewer page faults
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # what Apple's GPU has no kernel for runs on the CPU
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor goes back to the kernel when freed, and is faulted in again the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def leave_quickly(code: int) -> NoReturn:
    """Exit without taking torch's modules apart one by one."""
    atexit.register(_skip_teardown)
    sys.exit(code)


def _skip_teardown() -> None:
    gc.freeze()
    if "triton" in sys.modules and platform.libc_ver()[0] == "glibc":
        # Its bindings would list what was not taken apart as leaks, on C's stderr. Python's stays as it is.
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        if nowhere := libc.fopen(os.fsencode(os.devnull), b"w"):
            ctypes.c_void_p.in_dll(libc, "stderr").value = nowhere


@contextmanager
def rarely_collecting() -> Iterator[None]:
    """The command line's garbage collection, for the length of a call that may import torch."""
    before, modules = gc.get_threshold(), len(sys.modules)
    if before[0] >= RARELY[0] or not before[0]:  # within another such call, or the host has its own plan
        yield
        return
    gc.set_threshold(*RARELY)
    try:
        yield
    finally:
        if len(sys.modules) > modules + MANY_MODULES and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # which leaves the new objects in the oldest generation, without the three scans on the way
            atexit.unregister(_leave_quickly_if_safe)
            atexit.register(_leave_quickly_if_safe)
        gc.set_threshold(*before)


def _leave_quickly_if_safe() -> None:
    """Taking torch apart costs another second. But it is also when a script's unclosed files are written out."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    if not any(_has_last_words(one) for one in objects if type(one) in kinds):
        _skip_teardown()


def _has_last_words(thing: object) -> bool:
    """For an object with a finaliser."""
    if not isinstance(thing, io.IOBase):
        return not isinstance(thing, GeneratorType) and not type(thing).__module__.startswith(IDLE_FINALISERS)
    try:
        return not thing.closed and thing.writable() and thing.fileno() > 2  # Python flushes stdout and stderr itself
    except OSError, ValueError, AttributeError:  # it has no file of this machine, but may stand for a remote one
        return not isinstance(thing, io.BytesIO | io.StringIO)
