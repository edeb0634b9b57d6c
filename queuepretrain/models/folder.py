"""The model folder: weights, architecture, preprocessing and tokenizer, complete in themselves."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn
from torch.overrides import TorchFunctionMode

from queuepretrain.errors import UserError
from queuepretrain.files import atomic
from queuepretrain.models.description import Description, parse_description

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"

Network = TypeVar("Network", bound=nn.Module)


def save_model(folder: Path, network: nn.Module, description: Description, files: Mapping[str, str | bytes]) -> None:
    stored = {"format_version": FORMAT_VERSION, **description.model_dump(mode="json")}
    with atomic(folder) as fresh:
        fresh.mkdir()
        save_weights(network.state_dict(), fresh / WEIGHTS)
        for name, content in {**files, DESCRIPTION: json.dumps(stored, indent=2)}.items():
            (fresh / name).write_bytes(content.encode() if isinstance(content, str) else content)


def save_weights(weights: Mapping[str, torch.Tensor], target: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, target, {"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(f"cannot write {target.name}: {error}") from error


def model_card(title: str, facts: dict[str, str], scores: dict[str, float]) -> dict[str, str]:
    rows = facts | {f"Validation {name}": f"{score:.4g}" for name, score in scores.items()}
    table = "".join(f"| {name} | {value} |\n" for name, value in rows.items())
    return {"README.md": f"# {title}\n\nOpen this folder with `queuepretrain.load`.\n\n| | |\n|---|---|\n{table}"}


class ModelFolder:
    """A saved model, named by its own folder or by its run's."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        self.path = path if (path / DESCRIPTION).is_file() else path / "model"
        if not (self.path / DESCRIPTION).is_file():
            unfinished = (path / "config.yaml").is_file()
            reason = "its training has not finished; run the same command again" if unfinished else "no model there"
            raise UserError(f"cannot load {path}: {reason}")
        try:
            stored = json.loads((self.path / DESCRIPTION).read_bytes())
            if (version := stored["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format {version}; upgrade queuepretrain, which reads {FORMAT_VERSION}"
                )
            self.description = parse_description(stored)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(f"{self.path / DESCRIPTION} is damaged, or is from a newer release: {error}") from error
        try:  # held open, so that a tower can be read later even if the folder has moved
            self._weights = safe_open(self.path / WEIGHTS, "pt")
        except (SafetensorError, OSError) as error:
            raise UserError(f"{self.path / WEIGHTS} is damaged or missing: {error}") from error

    def weights(self, prefix: str = "") -> dict[str, torch.Tensor]:
        names = [name for name in self._weights.keys() if name.startswith(prefix)]  # noqa: SIM118
        return {name.removeprefix(prefix): self._weights.get_tensor(name) for name in names}

    def restore(self, build: Callable[[], Network], prefix: str = "") -> Network:
        with SkipRandomFills():
            network = build()
        network.load_state_dict(self.weights(prefix), assign=True)
        return network.eval()


class SkipRandomFills(TorchFunctionMode):
    """Drawing weights that are about to be replaced is most of the time that a load takes."""

    FILLS = frozenset({"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "erfinv_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self.FILLS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
