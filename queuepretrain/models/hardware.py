"""The device and the number format that suit this machine."""

import ctypes
import logging
import platform
import sys
from functools import cache

import torch

from queuepretrain.config.schema import InferencePrecision
from queuepretrain.errors import UserError
from queuepretrain.models.installation import cuda_problem

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return _announced_device()
    if name.startswith("cuda") and ((problem := cuda_problem()) or not torch.cuda.is_available()):
        raise UserError(problem or "a CUDA GPU was asked for, but torch sees none")
    if name.startswith("mps") and not torch.backends.mps.is_available():
        raise UserError("Apple's GPU was asked for, but torch sees none")
    return torch.device(name)


def best_device() -> tuple[torch.device, str | None]:
    """And the problem, if a card had to be passed over."""
    problem = cuda_problem()
    if not problem and torch.cuda.is_available():
        return torch.device("cuda"), None
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu"), problem


@cache
def _announced_device() -> torch.device:
    device, problem = best_device()
    if problem:
        log.warning("using the CPU, since %s", problem)
    return device


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_dtype(precision: InferencePrecision, device: torch.device) -> torch.dtype:
    if precision == "int8" and not (device.type == "cpu" and torch.cpu._is_avx2_supported()):
        place = "this CPU" if device.type == "cpu" else device.type
        raise UserError(f"int8 needs an x86 CPU with AVX2, and cannot run on {place}")
    if precision != "auto":
        return DTYPES[precision]
    if has_native_bf16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def training_dtype(precision: InferencePrecision, device: torch.device) -> torch.dtype:
    """For every part of a run. Lightning trains a CPU in bf16 when asked for fp16."""
    return choose_dtype("bf16" if (precision, device.type) == ("fp16", "cpu") else precision, device)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


def active_dtype(device_type: str) -> torch.dtype:
    """The dtype that `autocast` was entered with; fp32 outside it."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32


def return_free_memory() -> None:
    """glibc keeps the heap that a step's activations used, and whatever comes next would be piled on top of it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def peak_memory_mb(device: torch.device) -> float:
    """Of the GPU if there is one, else of this process; 0 on Windows, which has no `resource`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**20
    if device.type == "mps":  # it keeps no peak, but frees little
        return torch.mps.driver_allocated_memory() / 2**20
    if sys.platform == "win32":
        return 0.0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def is_out_of_memory(error: RuntimeError) -> bool:
    """On a GPU. MPS and some of CUDA's libraries raise a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
