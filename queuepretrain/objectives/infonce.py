"""InfoNCE over a batch and two feature queues, in the order and the words of docs/method.md."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.objectives.pair_loss import EXCLUDED, MAX_SCALE, PairLoss, not_negatives, unknown_ids
from queuepretrain.objectives.queue import FeatureQueue


class QueueView(NamedTuple):
    """What the other side's queue holds for B anchors. None of it carries a gradient."""

    log_mass: Tensor  # [B] logsumexp(Q)
    pull: Tensor  # [B, D] the weighted sum of queued features that joins each anchor's gradient
    age: Tensor  # [] softmax-weighted age of the negatives, in pairs


class QueueInfoNCE(PairLoss):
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
        super().__init__(temperature, learn_temperature)
        self.both_images = both_images
        self.method, self.alpha, self.agreement, self.decoupled = method, alpha, agreement, decoupled
        self.image_queue = FeatureQueue(queue_size, dim)
        self.text_queue = FeatureQueue(queue_size, dim)

    def forward(
        self, image: Tensor, text: Tensor, ids: Tensor | None = None, keys: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`image`, `text`: unit vectors [B, D]. `ids`: [B, 2], image and text ids. `keys`: the momentum towers'."""
        if self.method == "momentum" and keys is None:
            raise ValueError("method='momentum' needs keys=(image, text) from the averaged towers")
        ids = unknown_ids(image) if ids is None else ids
        with torch.autocast(image.device.type, enabled=False):
            image, text = image.float(), text.float()
            image_keys, text_keys = keys or (image, text)
            excluded = not_negatives(ids, self.both_images)
            queued_texts, queued_images = self._read_queues(image, text, ids)
            to_text, text_share = self._one_way(image, text_keys, excluded, queued_texts)
            to_image, image_share = self._one_way(text, image_keys, excluded, queued_images)
            loss = (to_text + to_image) / 2
        self.figures = {"queue_share": (text_share + image_share) / 2, "queue_age": queued_texts.age / len(image)}
        if self.training:
            finite = loss.isfinite()  # both queues take the batch or neither does
            self.image_queue.push(image_keys, ids, finite)
            self.text_queue.push(text_keys, ids, finite)
        return loss

    def _one_way(self, anchors: Tensor, keys: Tensor, excluded: Tensor, queue: QueueView) -> tuple[Tensor, Tensor]:
        """The mean loss of `anchors`, and the queue's share of their softmax."""
        scale = self.scale.detach()
        similarity = anchors @ keys.T
        logits = similarity * scale
        partner = logits.diagonal()  # p
        fresh = logits.masked_fill(excluded, EXCLUDED).logsumexp(1)  # logsumexp(F)

        # The value: logsumexp(p, F, Q) - p.
        with torch.no_grad():
            negatives = torch.logaddexp(fresh, queue.log_mass)
            value = functional.softplus(negatives - partner)
            miss = torch.ones_like(partner) if self.decoupled else torch.sigmoid(negatives - partner)  # w
            queue_share = (queue.log_mass - partner - value).exp().mean()

        # The gradient: that of a surrogate, in which `queued` stands for all the terms with Q.
        queued = scale * (anchors * queue.pull).sum(1)
        if self.method == "corrected":
            has_fresh = ~excluded.all(1)  # without a fresh negative, the partner's pull would draw everything together
            surrogate = miss * has_fresh * (fresh + queued - partner)
        else:
            of_negatives = (queue.log_mass - negatives).exp() * (queue.log_mass > EXCLUDED)
            surrogate = miss * ((1 - of_negatives) * fresh + of_negatives * queued - partner)

        if self.log_scale.requires_grad:
            surrogate = surrogate + self._temperature_loss(similarity.detach(), excluded)
        return (value + (surrogate - surrogate.detach())).mean(), queue_share

    def _temperature_loss(self, similarity: Tensor, excluded: Tensor) -> Tensor:
        """[B]: in-batch InfoNCE as a function of the temperature alone. Stale logits would bias it."""
        logits = similarity * self.scale
        return functional.softplus(logits.masked_fill(excluded, EXCLUDED).logsumexp(1) - logits.diagonal())

    @torch.no_grad()
    def _read_queues(self, image: Tensor, text: Tensor, ids: Tensor) -> tuple[QueueView, QueueView]:
        """The pulls are formed here, so autograd keeps nothing of size K and the queues may be written at once."""
        texts, excluded = self.text_queue.negatives(ids, self.both_images)  # both hold the same pairs, slot for slot
        if len(texts) == 0:
            empty = QueueView(image.new_full((len(image),), EXCLUDED), torch.zeros_like(image), image.new_zeros(()))
            return empty, empty
        images = self.image_queue.features[: len(texts)]
        to_texts, text_mass = _softmax(self.scale * image @ texts.T, excluded)
        to_images, image_mass = _softmax(self.scale * text @ images.T, excluded)
        age = (to_texts.mean(0) + to_images.mean(0)) @ self.text_queue.ages(len(texts)).float() / 2
        if self.method == "corrected":
            to_texts, to_images = self._corrected_weights(to_texts, to_images)
        return QueueView(text_mass, to_texts @ texts, age), QueueView(image_mass, to_images @ images, age)

    def _corrected_weights(self, to_texts: Tensor, to_images: Tensor) -> tuple[Tensor, Tensor]:
        """From each side's softmax(Q) [B, K], the weights of the `alpha` and `agreement` terms. Rows sum to 0."""
        disagreement = to_texts - to_images  # each side of a pair is the other's soft target over the queued pairs
        return (
            _beyond_one_batch(to_texts, self.alpha).add_(disagreement, alpha=self.agreement),
            _beyond_one_batch(to_images, self.alpha).sub_(disagreement, alpha=self.agreement),
        )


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
