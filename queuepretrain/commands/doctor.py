"""What this machine can run, and the install lines that would mend the rest."""

import os
import platform
import shutil
import sys
from importlib import metadata
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement

import queuepretrain
from queuepretrain.extras import install_line
from queuepretrain.files import user_cache

if TYPE_CHECKING:
    import torch

NOT_FOR_USERS = ("dev", "benchmark")
SHARED_MEMORY, LEAST_SHARED_MB = "/dev/shm", 512  # batches reach the GPU's process through it


def doctor() -> dict[str, Any]:
    """The `device` and `precision` that a run would take, the optional `features`, and `problems` with their fixes."""
    report: dict[str, Any] = {
        "queuepretrain": queuepretrain.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "cache": str(user_cache("")),
    }
    problems = [f'{need.name} {lack}: pip install "{need}"' for need, lack in _unmet("")]
    features = {extra: _feature(extra) for extra in _extras()}
    try:
        import torch
        import torchvision  # noqa: F401  # fails beside a torch of another version or build
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        problems.append(f"torch does not load ({error!s:.200}): pip install --force-reinstall torch torchvision")
        return report | {"features": features, "problems": problems}
    from queuepretrain.models.hardware import DTYPES, best_device, choose_dtype
    from queuepretrain.models.installation import compile_problem, nvidia_cards

    device, passed_over = best_device()
    dtype, lack = choose_dtype("auto", device), compile_problem(device)
    report |= {"torch": str(torch.__version__), "gpus": _usable_gpus(device) or [card.name for card in nvidia_cards()]}
    report |= {"device": device.type, "precision": next(name for name in DTYPES if DTYPES[name] == dtype)}
    problems += filter(None, [passed_over, _trial_problem(device, dtype), _shared_memory_problem(device)])
    return report | {"features": {"train.compile": f"no: {lack}" if lack else "yes", **features}, "problems": problems}


def _extras() -> list[str]:
    return [name for name in _declared("Provides-Extra") if name not in NOT_FOR_USERS]


def _declared(field: str) -> list[str]:
    """Nothing, in a clone that is not installed."""
    installed = next(iter(metadata.distributions(name="queuepretrain")), None)
    return installed.metadata.get_all(field, []) if installed else []


def _unmet(extra: str) -> list[tuple[Requirement, str]]:
    """The requirements of an extra, or with "" the project's own, that the installed packages do not meet."""
    unmet = []
    for need in map(Requirement, _declared("Requires-Dist")):
        is_extra = "extra" in str(need.marker)
        if is_extra != bool(extra) or (need.marker and not need.marker.evaluate({"extra": extra})):
            continue
        need.marker = None
        try:
            if not need.specifier.contains(found := metadata.version(need.name), prereleases=True):
                unmet.append((need, f"is at {found}"))
        except metadata.PackageNotFoundError:
            unmet.append((need, "is missing"))
    return unmet


def _feature(extra: str) -> str:
    return f"no: {install_line(extra)}" if _unmet(extra) else "yes"


def _usable_gpus(device: "torch.device") -> list[str]:
    import torch

    if device.type == "mps":
        return [f"Apple's, {torch.mps.recommended_max_memory() / 2**30:.0f} GB"]
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if device.type == "cuda" else 0))
    return [f"{card.name}, {card.total_memory / 2**30:.0f} GB" for card in cards]


def _trial_problem(device: "torch.device", dtype: "torch.dtype") -> str | None:
    """A convolution and a matmul, forward and backward, load the libraries that a step needs."""
    import torch

    try:
        weight = torch.ones(8, 8, 1, 1, device=device, dtype=dtype, requires_grad=True)
        with torch.enable_grad():
            maps = torch.conv2d(torch.ones(1, 8, 8, 8, device=device, dtype=dtype), weight)
            (gradient,) = torch.autograd.grad((maps @ maps).mean(), weight)
        gradient.cpu()
    except RuntimeError as error:
        return f"a trial step on {device.type} failed: {error!s:.200}"
    return None


def _shared_memory_problem(device: "torch.device") -> str | None:
    if device.type != "cuda" or sys.platform != "linux" or not os.path.isdir(SHARED_MEMORY):
        return None
    megabytes = shutil.disk_usage(SHARED_MEMORY).free >> 20
    advice = "give Docker --shm-size=2g, or set data.workers=0"
    return f"{SHARED_MEMORY} has {megabytes} MB for loader workers: {advice}" if megabytes < LEAST_SHARED_MB else None
