"""A linear layer on the encoder's pooled features, or on a new attentional pooler."""

from timm.layers import AttentionPoolLatent
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.errors import UserError
from queuepretrain.models.heads.base import VisionModel
from queuepretrain.models.towers.image import ImageTower


class Classifier(VisionModel[Tensor, None, Tensor]):
    def __init__(self, tower: ImageTower, classes: int, pooler: str) -> None:
        super().__init__(tower)
        width = tower.width
        self.pooler = None
        if pooler == "attention":
            width = tower.map_width
            if tower.frames > 1 and width != tower.width:
                raise UserError("this architecture has layers after its pooling: use head.pooler=encoder for clips")
            heads = width // 64 if width % 64 == 0 else 1
            self.pooler = AttentionPoolLatent(width, num_heads=heads, mlp_ratio=2, norm_layer=nn.LayerNorm)
        self.linear = nn.Linear(width, classes)
        nn.init.normal_(self.linear.weight, std=0.01)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.pooler:
            return self.linear(self.pooler(self.image.patch_tokens(pixels)))
        return self.linear(self.image.pooled(pixels))

    def loss(self, pixels: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self(pixels).float(), targets, label_smoothing=0.1)

    def predict(self, pixels: Tensor, given: None) -> list[Tensor]:
        return list(self(pixels).float().softmax(1).cpu())


class Tagger(Classifier):
    """Each class has a chance of its own. Targets are flags [B, classes]."""

    def start_at(self, shares: Tensor) -> None:
        """From each class's share of the images, so that the first steps need not learn that most labels are absent."""
        self.linear.bias.data.copy_(shares.logit(1e-4))

    def loss(self, pixels: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(self(pixels).float(), targets, reduction="sum") / len(pixels)

    def predict(self, pixels: Tensor, given: None) -> list[Tensor]:
        return list(self(pixels).float().sigmoid().cpu())
