"""What every fine-tuning model has: an image tower, a loss and predictions."""

from collections.abc import Sequence

from torch import Tensor, nn

from queuepretrain.models.towers.image import ImageTower

Sizes = Sequence[tuple[int, int]]  # the original images' widths and heights


class VisionModel[Targets, Given, Prediction](nn.Module):
    """`forward` takes pixels from 0 to 255 and gives the dense outputs that `output_names` names.

    `Targets` are a training batch's, `Given` is what a prediction needs beside the pixels, and a `Prediction` is
    one image's.
    """

    output_names: tuple[str, ...] = ("logits",)

    def __init__(self, tower: ImageTower) -> None:
        super().__init__()
        self.image = tower

    def pretrained_layers(self) -> list[list[nn.Parameter]]:
        """From input to output. Every other parameter is the head's."""
        return self.image.layers()

    def hidden_kernels(self) -> list[nn.Parameter]:
        """The head's weights that train by Muon."""
        return []

    def loss(self, pixels: Tensor, targets: Targets, /) -> Tensor:
        raise NotImplementedError

    def predict(self, pixels: Tensor, given: Given, /) -> list[Prediction]:
        """One result for each image, on the CPU."""
        raise NotImplementedError
