"""InfoNCE over a batch and two feature queues. docs/method.md derives the corrected gradient."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.objectives.queue import NO_ID, FeatureQueue, shares_id

MAX_SCALE = 100.0
EXCLUDED = -1e4  # a logit whose exponential is 0; -inf would give NaN gradients in a row with no negative


class QueueView(NamedTuple):
    """What a queue holds for B anchors. None of it carries a gradient."""

    log_mass: Tensor  # [B] logsumexp of the queued logits
    pull: Tensor  # [B, D] the direction that the queue adds to each anchor's gradient
    age: Tensor  # [] softmax-weighted age of the negatives, in pairs


class QueueInfoNCE(nn.Module):
    """Symmetric InfoNCE with queued negatives. Its value is the true loss, whatever `method` does to its gradient.

    In training mode a call also pushes the batch into the queues; in eval mode it leaves them alone.
    """

    def __init__(
        self,
        dim: int,
        queue_size: int,
        method: Literal["corrected", "plain", "momentum"] = "corrected",
        temperature: float = 0.1,
        alpha: float = 1.0,
        agreement: float = 1.0,
        learn_temperature: bool = False,
        decoupled: bool = False,
        both_images: bool = False,
    ) -> None:
        super().__init__()
        self.both_images = both_images  # the two columns of ids then name the same things
        self.method, self.alpha, self.agreement, self.decoupled = method, alpha, agreement, decoupled
        self.image_queue = FeatureQueue(queue_size, dim)
        self.text_queue = FeatureQueue(queue_size, dim)
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature)), requires_grad=learn_temperature)
        self.health: dict[str, Tensor] = {}

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp().clamp(max=MAX_SCALE)

    def forward(
        self, image: Tensor, text: Tensor, ids: Tensor | None = None, keys: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`image`, `text`: unit vectors [B, D]. `ids`: [B, 2], image and text ids. `keys`: the momentum towers'."""
        if self.method == "momentum" and keys is None:
            raise ValueError("method='momentum' needs keys=(image, text) from the averaged towers")
        if ids is None:
            ids = torch.full((len(image), 2), NO_ID, device=image.device)
        with torch.autocast(image.device.type, enabled=False):
            image, text = image.float(), text.float()
            image_keys, text_keys = keys or (image, text)
            excluded = shares_id(ids, ids, self.both_images).fill_diagonal_(True)
            text_view, image_view = self._read_queues(image, text, ids)
            to_text, text_health = self._one_way(image, text_keys, excluded, text_view)
            to_image, image_health = self._one_way(text, image_keys, excluded, image_view)
            loss = (to_text + to_image) / 2
            self.health = {name: (value + image_health[name]) / 2 for name, value in text_health.items()}
            self.health["spread"] = torch.minimum(_spread(image, excluded), _spread(text, excluded))
        if self.training:
            finite = loss.isfinite()  # both queues take the batch or neither does
            self.image_queue.push(image_keys, ids, finite)
            self.text_queue.push(text_keys, ids, finite)
        return loss

    def _one_way(
        self, anchors: Tensor, keys: Tensor, excluded: Tensor, view: QueueView
    ) -> tuple[Tensor, dict[str, Tensor]]:
        scale = self.scale.detach()
        similarity = anchors @ keys.T
        logits = similarity * scale
        partner = logits.diagonal()
        fresh = logits.masked_fill(excluded, EXCLUDED).logsumexp(1)
        has_fresh = ~excluded.all(1)

        with torch.no_grad():
            negatives = torch.logaddexp(fresh, view.log_mass)
            true_loss = functional.softplus(negatives - partner)
            miss = torch.ones_like(partner) if self.decoupled else torch.sigmoid(negatives - partner)
            queue_share = (view.log_mass - negatives).exp() * (view.log_mass > EXCLUDED)
        queued = scale * (anchors * view.pull).sum(1)
        if self.method == "corrected":
            # With no fresh negative to balance it, the partner's pull would only draw everything together.
            surrogate = miss * has_fresh * (fresh + queued - partner)
        else:
            surrogate = miss * ((1 - queue_share) * fresh + queue_share * queued - partner)
        if self.log_scale.requires_grad:  # from fresh pairs alone: stale logits would bias it
            relogits = similarity.detach() * self.scale
            others = relogits.masked_fill(excluded, EXCLUDED).logsumexp(1)
            surrogate = surrogate + functional.softplus(others - relogits.diagonal())

        health = {
            "batch_accuracy": (partner > logits.detach().masked_fill(excluded, EXCLUDED).amax(1)).float().mean(),
            "queue_share": (view.log_mass - partner.detach() - true_loss).exp().mean(),
            "queue_age": view.age / len(anchors),
        }
        return (true_loss + (surrogate - surrogate.detach())).mean(), health

    @torch.no_grad()
    def _read_queues(self, image: Tensor, text: Tensor, ids: Tensor) -> tuple[QueueView, QueueView]:
        """The gradient is formed here, so autograd keeps nothing of size K and the queues may be written at once."""
        texts, excluded = self.text_queue.negatives(ids, self.both_images)  # both hold the same pairs, slot for slot
        if len(texts) == 0:
            empty = QueueView(image.new_full((len(image),), EXCLUDED), torch.zeros_like(image), image.new_zeros(()))
            return empty, empty
        images = self.image_queue.features[: len(texts)]
        to_texts, text_mass = _softmax(self.scale * image @ texts.T, excluded)
        to_images, image_mass = _softmax(self.scale * text @ images.T, excluded)
        age = (to_texts.mean(0) + to_images.mean(0)) @ self.text_queue.ages(len(texts)).float() / 2
        if self.method == "corrected":
            # Each side of a pair is the other's soft target over the queued pairs. Rows sum to 0, so lag cancels.
            disagreement = to_texts - to_images
            to_texts = _beyond_one_batch(to_texts, self.alpha).add_(disagreement, alpha=self.agreement)
            to_images = _beyond_one_batch(to_images, self.alpha).sub_(disagreement, alpha=self.agreement)
        return QueueView(text_mass, to_texts @ texts, age), QueueView(image_mass, to_images @ images, age)


def _softmax(logits: Tensor, excluded: Tensor) -> tuple[Tensor, Tensor]:
    """In place, with the logsumexp [B]. An anchor with no negative gets all zeros."""
    peak = logits.masked_fill_(excluded, EXCLUDED).amax(1, keepdim=True)
    mass = logits.sub_(peak.clamp(min=-MAX_SCALE)).exp_().sum(1, keepdim=True).clamp_(min=1)
    return logits.div_(mass), (peak + mass.log()).squeeze(1)


def _beyond_one_batch(softmax: Tensor, weight: float) -> Tensor:
    """[B, K]: the softmax over the whole queue minus the mean softmax over chunks of about B. Rows sum to 0.

    Chunk c is slots c, c + C, c + 2C and so on: each spans all ages, and the data's order makes it a random draw.
    """
    batch, count = softmax.shape
    chunks = max(1, round(count / batch))
    spare = -count % chunks
    grid = (functional.pad(softmax, (0, spare)) if spare else softmax).view(batch, -1, chunks)
    chunk_mass = grid.sum(1, keepdim=True)
    live = chunk_mass > 1e-30  # a chunk may be wholly masked or unfilled
    factor = torch.where(live, 1 - 1 / (chunk_mass * live.sum(2, keepdim=True)), 0)
    return grid.mul_(weight * factor).flatten(1)[:, :count]


@torch.no_grad()
def _spread(features: Tensor, excluded: Tensor) -> Tensor:
    """Mean cosine distance between different items: 0 when the tower has collapsed to a point."""
    distance = (1 - features @ features.T).masked_fill_(excluded, 0).sum()
    pairs = (~excluded).sum()
    return torch.where(pairs > 0, distance / pairs, 1)
