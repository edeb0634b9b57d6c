"""A published model's files, and what a reader makes of them."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from queuepretrain.errors import UserError
from queuepretrain.models.description import DualEncoderDescription, ImageDescription
from queuepretrain.models.published.names import Link

Json = dict[str, Any]
BACKBONE = "image.backbone."
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")


class UnsupportedError(Exception):
    """Names the part of a model that has no equal here."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns what a reader finds wrong into a message for the user."""
    try:
        yield
    except UnsupportedError as error:
        raise UserError(f"cannot load {name}: {error}, which is not supported") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, FileNotFoundError) as error:
        raise UserError(f"cannot load {name}: its files are damaged or incomplete: {error!r:.300}") from error


def read_json(path: Path) -> Json:
    return json.loads(path.read_bytes())


class Tensors:
    """A safetensors file, or its shards. They are mapped and held open, so a tensor costs nothing until it is used."""

    def __init__(self, path: Path) -> None:
        index = path.with_name(path.name + ".index.json")
        self.paths = [path]
        if index.is_file() and not path.is_file():
            self.paths = [path.with_name(name) for name in sorted(set(read_json(index)["weight_map"].values()))]
        elif not path.is_file() and any(any(path.parent.glob(pattern)) for pattern in PICKLES):
            raise UserError(f"{path.parent} has only pickled weights, which can run code: save them as {path.name}")
        try:
            files = [safe_open(one, "pt") for one in self.paths]
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged or missing: {error}") from error
        self._file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.names = self._file_of.keys()

    def read(self, name: str) -> Tensor:
        return self._file_of[name].get_tensor(name)

    def in_fp32(self, name: str) -> Tensor:
        return self.read(name).float()

    def linked(self, links: list[Link], prefix: str = "") -> dict[str, Tensor]:
        """Under our names, those that start with `prefix`."""
        wanted = [link for link in links if link.ours[0].startswith(prefix)]
        return {name: value for link in wanted for name, value in link.imported(self.in_fp32).items()}

    def check(self, links: list[Link]) -> None:
        missing = [name for link in links for name in link.theirs if name not in self.names]
        if missing:
            raise UnsupportedError(f"its weights lack {missing[0]}")

    def scoring(self) -> Json:
        """The temperature and the bias, which both libraries store under the same names."""
        bias = self.read("logit_bias").item() if "logit_bias" in self.names else None
        return {"temperature": math.exp(-self.read("logit_scale").item()), "bias": bias}


class ImageEncoder(NamedTuple):
    description: ImageDescription
    weights: Callable[[], dict[str, Tensor]]  # of the timm backbone

    @classmethod
    def linked(cls, description: ImageDescription, tensors: Tensors, links: list[Link]) -> "ImageEncoder":
        def weights() -> dict[str, Tensor]:
            return {name.removeprefix(BACKBONE): value for name, value in tensors.linked(links, BACKBONE).items()}

        return cls(description, weights)


@dataclass(frozen=True)
class Published:
    description: DualEncoderDescription
    tensors: Tensors
    links: list[Link]
    tokenizer_files: Callable[[], dict[str, str]]

    def weights(self, prefix: str) -> dict[str, Tensor]:
        """A side with no projection of its own gets the identity, and a projection's bias becomes its centre."""
        weights = self.tensors.linked(self.links, prefix)
        for side in ("image", "text"):
            stem = f"{side}.projection."
            if stem.startswith(prefix):
                weight = weights.setdefault(stem + "weight", torch.eye(self.description.embed_dim))
                weights[stem + "center"] = _center_for(weight, weights.pop(stem + "bias", None))
        return weights


def _center_for(weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.zeros(weight.shape[1])
    return torch.linalg.lstsq(weight.double(), -bias.double()[:, None], driver="gelsd").solution[:, 0].float()
