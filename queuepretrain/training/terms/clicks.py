"""What clicks add: linked images are drawn together, and told apart from the other links."""

from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.objectives.clicks import click_distance
from queuepretrain.objectives.infonce import QueueInfoNCE
from queuepretrain.objectives.pair_loss import Figures
from queuepretrain.training.ranks import rows_of_all_ranks
from queuepretrain.training.terms.term import Features, Term


class ClickTerm(Term):
    def __init__(self, config: PretrainConfig) -> None:
        super().__init__()
        self.clicks = config.clicks
        # No queue: a long one holds many images that would be clicked together, and it measured worse.
        self.among_links = QueueInfoNCE(1, 0, temperature=config.loss.temperature)
        self.among_links.both_images = True

    def forward(self, encoder: DualEncoder, features: Features, batch: Batch) -> tuple[dict[str, Tensor], Figures]:
        if features.linked is None:
            return {}, {}
        losses = {}
        if "texts" in batch:  # without them, the contrastive term is already between the linked images
            ids, first, second = rows_of_all_ranks(batch["link_ids"], *features.linked)
            losses["link_contrast"] = self.clicks.contrast * self.among_links(first, second, ids)
        distance = click_distance(*features.linked, batch["link_weights"], self.clicks.distance)
        return losses | {"click_distance": self.clicks.weight * distance}, {"click_distance": distance}
