"""What a term of the loss is, and what it is given."""

from typing import NamedTuple

from torch import Tensor, nn

from queuepretrain.data.batching.pairs import Batch
from queuepretrain.data.splits import Splits
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.objectives.pair_loss import Figures
from queuepretrain.training.optim.optimizer import Group


class Features(NamedTuple):
    """What the encoder made of this rank's batch."""

    image: Tensor  # [B, D] unit vectors
    text: Tensor  # where a click log has no text, each image's linked image
    ids: Tensor  # [B, 2]
    keys: tuple[Tensor, Tensor] | None = None  # `image` and `text` from the averaged towers
    linked: tuple[Tensor, Tensor] | None = None  # the two images of each click link
    next_tokens: tuple[Tensor, Tensor] | None = None  # a CoCa's `states` and `targets`
    uncaptioned: Tensor | None = None  # the images with no text. If there are no others, B is 0


class Term(nn.Module):
    """`forward` gives weighted losses by name, and figures to log. Its parameters and buffers are checkpointed."""

    def prepare(self, splits: Splits) -> None:
        """Called before the first step of each attempt, when the data is a PairDataModule's."""

    def additions(self, batch: Batch) -> Batch:
        """What it adds to a training batch before that is encoded."""
        return {}

    def encoder_groups(self, encoder: DualEncoder) -> list[Group]:
        """Optimiser groups for the parts of `encoder` that lie outside both towers and that this term trains."""
        return []

    def forward(self, encoder: DualEncoder, features: Features, batch: Batch) -> tuple[dict[str, Tensor], Figures]:
        raise NotImplementedError

    def validate(self, encoder: DualEncoder, batch: Batch) -> None:
        """Sees each validation batch."""

    def scores(self) -> dict[str, float]:
        """Of the batches that `validate` saw on all ranks since the last call."""
        return {}
