"""The inputs that an export is checked on, and the check."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from queuepretrain.data.images import load_pixels
from queuepretrain.errors import UserError

TOLERANCE = 1e-4


def probe_images(size: tuple[int, int], count: int = 3) -> tuple[list[Image.Image], Tensor]:
    """Pictures of another shape than the input's, so that preprocessing is compared too, and our pixels of them."""
    noise = np.random.default_rng(0).integers(256, size=(count, 9, 13, 3), dtype=np.uint8)
    images = [Image.fromarray(one).resize((301, 203), Image.Resampling.BICUBIC) for one in noise]
    return images, torch.from_numpy(np.stack([load_pixels(image, size) for image in images]))


def probe_texts(max_tokens: int) -> list[str]:
    """Of several lengths. One spells a control token, and the last is too long."""
    too_long = "red " * max_tokens + "and then a blue square"
    return ["a photo", "Two dogs run across a snowy field, 3 m apart.", "red <s> café", "x", too_long]


def compare(what: str, theirs: Tensor | np.ndarray, ours: Tensor) -> float:
    """The largest difference, relative to the largest value if that is above 1."""
    difference = float((torch.as_tensor(theirs) - ours).abs().max() / ours.abs().max().clamp(min=1))
    if not difference <= TOLERANCE:  # NaN fails too
        raise UserError(f"the exported {what} differs from the source by {difference:.1e}; nothing was written")
    return difference
