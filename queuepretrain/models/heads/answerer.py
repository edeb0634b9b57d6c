"""Visual question answering: a classifier over answers, on CoCa's multimodal layers."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.models.coca.poolers import PooledImageTower
from queuepretrain.models.coca.text_decoder import CausalTextTower, MultimodalLayers, at_designated
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.models.fast.packed_layers import Packing
from queuepretrain.models.heads.base import VisionModel

Questions = Sequence[Tensor]  # tokens, mask and places, as a text tower takes them


class Answerer(VisionModel[tuple[Questions, Tensor], Questions, Tensor]):
    image: PooledImageTower

    def __init__(self, tower: PooledImageTower, description: FinetunedDescription) -> None:
        assert description.text and description.caption
        super().__init__(tower)
        self.text = CausalTextTower.from_description(description.text, 0)
        self.decoder = MultimodalLayers.like(self.text, description.caption.layers, tower.width)
        self.linear = nn.Linear(self.text.width, len(description.classes))
        nn.init.normal_(self.linear.weight, std=0.01)

    def pretrained_layers(self) -> list[list[nn.Parameter]]:
        upper = [*self.image.added_parameters(), *self.text.parameters(), *self.decoder.parameters()]
        return [*self.image.layers(), upper]

    def forward(self, pixels: Tensor, tokens: Tensor, mask: Tensor, places: Tensor | None = None) -> Tensor:
        packing = Packing.of(mask.bool(), places, causal=True)
        image = self.decoder.read(self.image.context(pixels))
        states = self.decoder(self.text, self.text.states(tokens, packing), packing, image)
        return self.linear(at_designated(states, packing))

    def loss(self, pixels: Tensor, targets: tuple[Questions, Tensor]) -> Tensor:
        questions, answers = targets
        return functional.cross_entropy(self(pixels, *questions).float(), answers, label_smoothing=0.1)

    def predict(self, pixels: Tensor, given: Questions) -> list[Tensor]:
        return list(self(pixels, *(part.to(pixels.device) for part in given)).float().softmax(1).cpu())
