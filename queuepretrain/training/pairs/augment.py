"""A pretraining batch's augmentation: a user's own, then the configured crops and flips."""

from collections.abc import Callable

import torch
from torch import Tensor

from queuepretrain.config.pretraining import ImageConfig
from queuepretrain.data.batching.augment import apply_views, random_views
from queuepretrain.errors import UserError

# One image's uint8 pixels [3, H, W] to others like them. A clip comes whole, as [F, 3, H, W].
Augment = Callable[[Tensor], Tensor]


def augmented(pixels: Tensor, config: ImageConfig, own: Augment | None, given: Tensor | None = None) -> Tensor:
    """`given` [n, 2, 3] are the views of the first images, where a teacher has seen only some."""
    if own is not None:
        images = pixels if pixels.shape[1] == 3 else pixels.unflatten(1, (-1, 3))
        with torch.autocast(pixels.device.type, enabled=False):
            pixels = torch.stack([_checked(own(image), image) for image in images]).reshape(pixels.shape)
    if config.is_augmented:
        views = random_views(len(pixels), config.min_crop, config.flip, pixels.device)
        if given is not None:
            views[: len(given)] = given
        pixels = apply_views(pixels, views)
    return pixels


def _checked(changed: Tensor, image: Tensor) -> Tensor:
    """Pixels scaled to 0..1 or normalised would be normalised again, and train a model that inference misfeeds."""
    if not isinstance(changed, Tensor) or changed.shape != image.shape or changed.dtype != image.dtype:
        raise UserError(f"augment must return uint8 pixels of the shape that it is given, {list(image.shape)}")
    return changed
