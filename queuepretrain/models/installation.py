"""Why the installed torch cannot use this machine's GPU or compile for it, and the install line that mends it."""

import csv
import os
import re
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import torch

Capability = tuple[int, int]

BUILDS_AT = "https://download.pytorch.org/whl"
COMPILERS = {"win32": "cl", "darwin": "clang++"}
OLDEST_FOR_TRITON = (7, 0)


class Card(NamedTuple):
    name: str
    capability: Capability
    driver: int  # its major version


class Build(NamedTuple):
    """One of torch's CUDA builds, the cards that it has kernels for, and the driver that it needs."""

    tag: str
    oldest: Capability
    newest: Capability
    driver: int


BUILDS = (Build("cu130", (7, 5), (12, 9), 580), Build("cu126", (5, 0), (9, 9), 525))  # newest first


def nvidia_cards() -> list[Card]:
    """As the driver lists them, whether or not torch can use them."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout
        return [_card(row) for row in csv.reader(listing.strip().splitlines())]
    return []


def _card(row: list[str]) -> Card:
    name, capability, driver = row
    major, minor = capability.split(".")
    return Card(name, (int(major), int(minor)), int(driver.partition(".")[0]))


def cuda_problem() -> str | None:
    """None if torch can use the first card, or if there is no card to use."""
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    with warnings.catch_warnings(action="ignore"):  # torch says the same at length
        is_seen = torch.cuda.is_available()
        capability = torch.cuda.get_device_capability(0) if is_seen else None
    if capability and has_kernels(capability, torch.cuda.get_arch_list()):
        return None
    cards, ours = nvidia_cards(), f"torch {torch.__version__}"
    if capability:
        card = Card(torch.cuda.get_device_name(0), capability, cards[0].driver if cards else BUILDS[0].driver)
        return f"{ours} has no kernels for the {card.name}. {_remedy(card)}"
    if not cards:
        return None
    card = cards[0]
    if torch.version.cuda is None:
        return f"{ours} was built without CUDA, so it cannot use the {card.name}. {_remedy(card)}"
    if torch.version.cuda.startswith("13") and card.driver < BUILDS[0].driver:
        return f"{ours} needs a newer NVIDIA driver than the {card.name}'s {card.driver}. {_remedy(card)}"
    return f"{ours} cannot open the {card.name}. Check CUDA_VISIBLE_DEVICES, and update NVIDIA's driver"


def has_kernels(capability: Capability, architectures: list[str]) -> bool:
    """sm_86 runs on 8.6 to 8.9. compute_86 is compiled anew for any later card."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _remedy(card: Card) -> str:
    fitting = [build for build in BUILDS if build.oldest <= card.capability <= build.newest]
    if not fitting:
        return "No known build of torch has kernels for that card: see https://pytorch.org/get-started/locally"
    build = next((build for build in fitting if build.driver <= card.driver), fitting[-1])
    # With its tag, pip replaces an installed build of the same version.
    names = " ".join(f"{name}=={version(name).partition('+')[0]}+{build.tag}" for name in ("torch", "torchvision"))
    first = "Run" if build.driver <= card.driver else f"Update NVIDIA's driver to {build.driver} or newer, and run"
    return f"{first}: pip install {names} --index-url {BUILDS_AT}/{build.tag}"


def compile_problem(device: torch.device) -> str | None:
    """What `torch.compile` would lack on this device."""
    if device.type == "mps":
        return "torch's compiler for Apple's GPUs is a prototype"
    if device.type == "cpu":
        compiler = os.environ.get("CXX") or COMPILERS.get(sys.platform, "g++")
        return None if shutil.which(compiler) else f"it needs a C++ compiler: install {compiler}"
    if torch.cuda.get_device_capability(device) < OLDEST_FOR_TRITON:
        return f"Triton does not support the {torch.cuda.get_device_name(device)}"
    if not find_spec("triton"):
        return f"it needs Triton: pip install {'triton-windows' if sys.platform == 'win32' else 'triton'}"
    if sys.platform == "linux" and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler: install gcc"
    return None
