"""A pair loss, ours or a user's, over the batches of all ranks."""

import torch
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.data.splits import Splits
from queuepretrain.errors import UserError
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.objectives.infonce import QueueInfoNCE
from queuepretrain.objectives.pair_loss import AnyPairLoss, Figures, PairLoss, batch_figures, not_negatives
from queuepretrain.objectives.sigmoid import SigmoidLoss
from queuepretrain.training.ranks import rows_of_all_ranks
from queuepretrain.training.terms.term import Features, Term


def configured_loss(config: PretrainConfig, dim: int) -> PairLoss:
    loss, queue = config.loss, config.queue
    match loss.kind:
        case "infonce":
            if queue.size is None:
                raise UserError("set queue.size, or pass the data module's `config`, which derives it")
            settings = loss.model_dump(exclude={"kind"}) | queue.model_dump(include={"method", "alpha", "agreement"})
            return QueueInfoNCE(dim, queue.size, **settings)
        case "sigmoid":
            return SigmoidLoss(loss.temperature, loss.learn_temperature)


class ContrastiveTerm(Term):
    def __init__(self, loss: AnyPairLoss, weight: float = 1.0) -> None:
        super().__init__()
        self.loss, self.weight = loss, weight
        self.both_images = False

    def prepare(self, splits: Splits) -> None:
        self.both_images = not splits.parts  # a click log with no text
        if isinstance(self.loss, PairLoss):
            self.loss.both_images = self.both_images

    def forward(self, encoder: DualEncoder, features: Features, batch: Batch) -> tuple[dict[str, Tensor], Figures]:
        if not self.weight or not len(features.ids):
            return {}, {}
        ids, image, text, *keys = rows_of_all_ranks(features.ids, features.image, features.text, *features.keys or ())
        with torch.autocast(image.device.type, enabled=False):
            figures = batch_figures(image, text, not_negatives(ids, self.both_images))
            from_averaged = {"keys": tuple(key.detach() for key in keys)} if keys else {}
            loss = self.loss(image, text, ids, **from_averaged)
        if isinstance(loss, tuple):
            loss, own_figures = loss
            figures |= {name: torch.as_tensor(value) for name, value in own_figures.items()}
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UserError("a loss must return a tensor that holds one number, with or without a dict of figures")
        if isinstance(self.loss, PairLoss):
            figures |= self.loss.figures | {"temperature": 1 / self.loss.scale}
        return {"contrastive": self.weight * loss}, figures | {"contrastive_loss": loss}
