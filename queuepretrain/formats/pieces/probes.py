"""The inputs that an export is checked on, and the check."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from queuepretrain.data.images import load_pixels
from queuepretrain.data.preprocessing import size_before_cropping
from queuepretrain.errors import UserError
from queuepretrain.models.towers.image import ImageTower

TOLERANCE = 1e-4
RESIZER_TOLERANCE = 2.5  # of 255: torch and Pillow may each round a pixel the other way, once in each direction
PROBE_WIDTH, PROBE_HEIGHT = 301, 203


def probe_images(tower: ImageTower, count: int = 3) -> tuple[list[Image.Image], Tensor]:
    """Pictures of another shape than the input's, so that preprocessing is compared too, and our pixels of them."""
    noise = np.random.default_rng(0).integers(256, size=(count, 9, 13, 3), dtype=np.uint8)
    shape = _probe_width(tower), PROBE_HEIGHT
    images = [Image.fromarray(one).resize(shape, Image.Resampling.BICUBIC) for one in noise]
    return images, torch.from_numpy(np.stack([load_pixels(image, tower.size, tower.preprocessing) for image in images]))


def _probe_width(tower: ImageTower) -> int:
    """One whose centre crop has equal margins, since the libraries place any other a pixel apart."""

    if not tower.preprocessing.keeps_aspect:
        return PROBE_WIDTH

    def has_equal_margins(width: int) -> bool:
        resized = size_before_cropping((width, PROBE_HEIGHT), tower.size, tower.preprocessing)[0]
        return (resized - tower.size[1]) % 2 == 0

    return next(filter(has_equal_margins, range(PROBE_WIDTH, 2 * PROBE_WIDTH)), PROBE_WIDTH)


def as_pixels(tower: ImageTower, theirs: Tensor, ours: Tensor) -> Tensor:
    """Another library's normalised inputs as pixels for `tower`, if they are `ours` but for a resizer's rounding."""
    pixels = (theirs * tower.std + tower.mean).round()
    if pixels.shape != ours.shape or not (pixels - ours).abs().max() <= RESIZER_TOLERANCE:
        raise UserError("the exported image preprocessing differs from the source; nothing was written")
    return pixels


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
