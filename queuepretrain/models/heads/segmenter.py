"""A class for each pixel."""

import torch
from torch import Tensor, nn

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.models.heads.base import Sizes, VisionModel
from queuepretrain.models.heads.neck import DETAIL_WIDTH, WIDTH, Neck, Rarity, convolution, hidden_kernels, resized
from queuepretrain.models.towers.image import ImageTower

SCORES_AT_ONCE = 2**21


class BaseSegmenter(VisionModel[Tensor, Sizes, Tensor]):
    """`forward` gives logits [B, classes, H / 4, W / 4]."""

    def predict(self, pixels: Tensor, sizes: Sizes) -> list[Tensor]:
        return [_likeliest(logits, size).cpu() for logits, size in zip(self(pixels), sizes, strict=True)]


class Segmenter(BaseSegmenter):
    """The fused map gives coarse logits, and the pixels' detail corrects them."""

    def __init__(self, tower: ImageTower, classes: int) -> None:
        super().__init__(tower)
        self.neck, self.rarity = Neck(tower), Rarity(classes)
        self.coarse = nn.Conv2d(WIDTH, classes, 1)
        self.narrow = convolution(WIDTH, DETAIL_WIDTH, 1)
        self.fine = nn.Sequential(convolution(DETAIL_WIDTH, DETAIL_WIDTH, 3), nn.Conv2d(DETAIL_WIDTH, classes, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        normalised = self.image.normalise(pixels)
        detail, fused = self.neck(normalised, self.image.feature_maps(normalised))
        fine = self.fine(detail + resized(self.narrow(fused), detail.shape[2:]))
        return fine.float() + resized(self.coarse(fused).float(), detail.shape[2:])

    def loss(self, pixels: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy and Dice. At half size, for a quarter of the work: a cell answers for two opposite corners."""
        height, width = (side // 2 for side in targets.shape[2:])
        corners = [targets[:, :, start::2, start::2][:, :, :height, :width] for start in (0, 1)]
        masks = torch.cat(corners, 1).long()  # [B, 2, H / 2, W / 2]
        logits = resized(self(pixels), (height, width))
        with torch.autocast(pixels.device.type, enabled=False):
            return _mask_loss(logits.log_softmax(1), masks, self.rarity)

    def hidden_kernels(self) -> list[nn.Parameter]:
        return hidden_kernels(self.neck, self.narrow, self.fine)


def _mask_loss(log_chances: Tensor, masks: Tensor, rarity: Rarity) -> Tensor:
    is_known = masks != IGNORED
    classes, known = masks * is_known, is_known.float()

    def by_class(values: Tensor) -> Tensor:
        return values.new_zeros(log_chances.shape[1]).index_add(0, classes.flatten(), (values * known).flatten())

    of_truth, areas = log_chances.gather(1, classes), by_class(known)
    weights = rarity(areas)
    cross_entropy = -(by_class(of_truth) * weights).sum() / (areas * weights).sum().clamp(min=1)
    guessed = (log_chances.exp() * known.sum(1, keepdim=True)).sum((0, 2, 3))
    dice = 1 - 2 * by_class(of_truth.exp()) / (guessed + areas + 1)
    return cross_entropy + (dice * (areas > 0)).sum() / (areas > 0).sum().clamp(min=1)


def _likeliest(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """uint8 [height, width]. Only classes that win somewhere nearby are enlarged, a band of rows at a time."""
    (width, height), last_row = size, logits.shape[1] - 1
    candidates = logits.topk(2, dim=0).indices.unique()
    logits, classes = logits[None, candidates].contiguous(memory_format=torch.channels_last), candidates.byte()
    # Where each row of the mask lies among those of the logits, as in bilinear resizing.
    places = ((torch.arange(height) + 0.5) * (logits.shape[2] / height) - 0.5).clamp(0, last_row)
    mask, rows = classes.new_empty(height, width), max(1, SCORES_AT_ONCE // (width * len(classes)))
    for band, own in zip(mask.split(rows), places.split(rows), strict=True):
        first, last = int(own[0]), min(int(own[-1]) + 1, last_row)
        widened = resized(logits[:, :, first : last + 1], (last + 1 - first, width))[0].permute(1, 2, 0)
        own = own.to(logits.device) - first
        above, below = own.long(), (own.long() + 1).clamp(max=last - first)
        scores = widened.index_select(0, above).lerp_(widened.index_select(0, below), own.frac()[:, None, None])
        band.copy_(classes[scores.max(2).indices])
    return mask
