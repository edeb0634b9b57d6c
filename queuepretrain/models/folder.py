"""The model folder: weights, architecture, preprocessing and tokenizer, complete in themselves."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from torch.overrides import TorchFunctionMode

from queuepretrain.errors import UserError
from queuepretrain.files import atomic
from queuepretrain.models.description import Description, format_version, parse_description
from queuepretrain.models.published.choice import read_published
from queuepretrain.models.published.hub import hub_folder, hub_name
from queuepretrain.models.published.source import Published, Tensors, reading

FORMAT_VERSION = 2  # the newest that is read
TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json", "tokenizing.json")
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"


def stored_text(description: Description) -> str:
    # 0.1.0 takes either key for a sign that the model has that part.
    absent = {part for part in ("text", "caption") if getattr(description, part, None) is None}
    fields = description.model_dump(mode="json", exclude=absent)
    return json.dumps({"format_version": format_version(description), **fields}, indent=2)


def save_model(folder: Path, network: nn.Module, description: Description, files: Mapping[str, str | bytes]) -> None:
    with atomic(folder) as fresh:
        fresh.mkdir()
        save_weights(network.state_dict(), fresh / WEIGHTS)
        for name, content in {**files, DESCRIPTION: stored_text(description)}.items():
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
    """A saved model, by its own folder, its run's, or its hub name. A published CLIP or SigLIP reads as one of ours."""

    description: Description

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.hub_name = hub_name(self.name)
        path = hub_folder(self.hub_name) if self.hub_name else Path(name).expanduser()
        is_run = not (path / DESCRIPTION).is_file() and (path / "model" / DESCRIPTION).is_file()
        self.path = path / "model" if is_run else path
        self._published: Published | None = None
        if (self.path / DESCRIPTION).is_file():
            self.description = _stored_description(self.path)
            self._tensors = Tensors(self.path / WEIGHTS)
            return
        with reading(self.name):
            self._published = read_published(path, self.hub_name)
        if self._published is None:
            unfinished = (path / "config.yaml").is_file()
            reason = "its training has not finished; run the same command again" if unfinished else "no model there"
            raise UserError(f"cannot load {path}: {reason}")
        self.description, self._tensors = self._published.description, self._published.tensors

    @property
    def is_published(self) -> bool:
        """Whether its files are another library's."""
        return self._published is not None

    @property
    def weight_files(self) -> list[Path]:
        return self._tensors.paths

    def weights(self, prefix: str = "") -> dict[str, torch.Tensor]:
        if self._published:
            found = self._published.weights(prefix)
        else:
            found = {name: self._tensors.read(name) for name in self._tensors.names if name.startswith(prefix)}
        return {name.removeprefix(prefix): value for name, value in found.items() if name.startswith(prefix)}

    def tokenizer_files(self) -> dict[str, str]:
        """For `Tokenizer.from_files`."""
        with reading(self.name):
            if self._published:
                return self._published.tokenizer_files()
            names = [name for name in TOKENIZER_FILES if name != "tokenizing.json" or (self.path / name).is_file()]
            return {name: (self.path / name).read_text(encoding="utf-8") for name in names}

    def restore[Network: nn.Module](self, build: Callable[[], Network], prefix: str = "") -> Network:
        with SkipRandomFills():
            network = build()
        try:
            network.load_state_dict(self.weights(prefix), assign=True)
        except RuntimeError as error:
            raise UserError(f"cannot load {self.name}: its weights do not fit its config. {error!s:.400}") from None
        return network.eval()


def _stored_description(folder: Path) -> Description:
    try:
        stored = json.loads((folder / DESCRIPTION).read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format {stored['format_version']}; upgrade queuepretrain, which reads {FORMAT_VERSION}"
            )
        return parse_description(stored)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{folder / DESCRIPTION} is damaged, or is from a newer release: {error}") from error


class SkipRandomFills(TorchFunctionMode):
    """Drawing weights that are about to be replaced is most of the time that a load takes."""

    FILLS = frozenset({"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "erfinv_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch's truncated normal draws again until every value is in range, which unwritten memory may never be.
        if func is torch.Tensor.normal_:
            return args[0].fill_(args[1] if len(args) > 1 else (kwargs or {}).get("mean", 0))
        if func is torch.Tensor.uniform_:
            return args[0].zero_()
        if getattr(func, "__name__", "") in self.FILLS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
