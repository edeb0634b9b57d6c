"""What the exporters are given, and the check that each one ends with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from queuepretrain.data.images import load_pixels
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.models.heads.base import VisionModel
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import TextTower

TOLERANCE = 1e-4
PROBE_TEXTS = ["a photo", "Two dogs run across a snowy field, 3 m apart.", "red <s> café", "x", "a blue shirt for men"]


@dataclass(frozen=True)
class Source:
    """A dual encoder has `text` and `tokenizer`; a fine-tuned model has `network`, and for `vqa` a tokenizer."""

    description: Any
    image: ImageTower
    text: TextTower | None = None
    tokenizer: Tokenizer | None = None
    network: VisionModel | None = None

    @classmethod
    def of(cls, model: Any, target: str) -> "Source":
        """Only ONNX can hold CoCa's poolers and causal text tower; timm and transformers get its image backbone."""
        description, image = model.folder.description, model.image_tower
        is_coca = bool(getattr(description, "caption", None))
        if is_coca and target == "open_clip":
            raise UserError("open_clip's CoCa has another architecture: export this one to timm, transformers or onnx")
        if is_coca and target != "onnx":
            return cls(description, ImageTower(image.backbone, image.description).eval())
        if model.task == "retrieval":
            return cls(description, image, model.text_tower, model.tokenizer)
        return cls(description, image, None, model.tokenizer, model.network)

    def probe_images(self, count: int = 3) -> tuple[list[Image.Image], Tensor]:
        """Pictures of another shape than the input's, so that preprocessing is compared too, and our pixels of them."""
        noise = np.random.default_rng(0).integers(256, size=(count, 9, 13, 3), dtype=np.uint8)
        images = [Image.fromarray(one).resize((301, 203), Image.Resampling.BICUBIC) for one in noise]
        return images, torch.from_numpy(np.stack([load_pixels(image, self.image.size) for image in images]))

    def save_tokenizer(self, folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast

        assert self.tokenizer
        PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer.backend.from_str(self.tokenizer.definition),
            model_max_length=self.tokenizer.max_tokens,
            model_input_names=["input_ids", "attention_mask"],
            split_special_tokens=True,
            **self.tokenizer.special_tokens,
        ).save_pretrained(folder)


def compare(what: str, theirs: Any, ours: Tensor) -> float:
    """The largest difference, relative to the largest value if that is above 1."""
    difference = float((torch.as_tensor(theirs) - ours).abs().max() / ours.abs().max().clamp(min=1))
    if not difference <= TOLERANCE:
        raise UserError(f"the exported {what} differs from the source by {difference:.1e}; nothing was written")
    return difference
