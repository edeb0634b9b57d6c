"""Whole-process tuning, for the command line and the server's jobs: a library must leave its host alone."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from typing import NoReturn

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # Importing torch makes millions of objects that live for good; scanning them often costs a second.
    gc.set_threshold(500_000, 50, 100)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages: far fewer page faults
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor goes back to the kernel when freed, and is faulted in again the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def leave_quickly(code: int) -> NoReturn:
    """Exit without taking torch's modules apart one by one."""
    atexit.register(gc.freeze)
    sys.exit(code)
