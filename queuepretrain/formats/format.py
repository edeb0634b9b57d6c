"""What a format does, and what it is given to write."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from queuepretrain.config.schema import Options
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.models.description import DualEncoderDescription, FinetunedDescription
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.heads.base import VisionModel
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import TextTower


@dataclass(frozen=True)
class EmbeddingParts:
    """A dual encoder or a CoCa, on the CPU and in eval mode."""

    folder: ModelFolder
    description: DualEncoderDescription
    image: ImageTower
    text: TextTower
    tokenizer: Tokenizer


@dataclass(frozen=True)
class FinetunedParts:
    """A fine-tuned model, on the CPU and in eval mode. Only one that answers questions has a tokenizer."""

    folder: ModelFolder
    description: FinetunedDescription
    image: ImageTower
    network: VisionModel
    tokenizer: Tokenizer | None


ModelParts = EmbeddingParts | FinetunedParts


class Format(ABC):
    """Every format is asked whether it recognises a folder, so each imports its slow libraries only to use them."""

    library: str  # as the Hugging Face hub names it

    @abstractmethod
    def recognises(self, folder: Path) -> bool:
        """From its files alone. No two formats recognise the same folder."""

    @abstractmethod
    def read(self, folder: Path, options: Options) -> ImageTower:
        """The image encoder, at its own input size and without a projection. `options` are `image.options`."""

    @abstractmethod
    def usage(self, model: ModelParts) -> str:
        """For the card: how to open the export of `model`, in Markdown."""

    @abstractmethod
    def write(self, model: ModelParts, folder: Path) -> float:
        """Fill the empty `folder`, reload it as its users would, and return what `probes.compare` finds."""


def refuse_options(folder: Path, options: Options) -> None:
    """For a format whose weights fit one architecture only."""
    if options:
        raise UserError(f"init={folder} has its own architecture: leave out image.options.{min(options)}")
