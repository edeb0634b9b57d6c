"""A FIFO queue of one tower's recent features."""

import torch
from torch import Tensor, nn

NO_ID = -1


class FeatureQueue(nn.Module):
    """Keeps the last `size` features, each with the ids of its image and its text. Size 0 keeps nothing.

    Nothing but `contents` and `len` waits for the GPU.
    """

    features: Tensor  # [K, D]
    ids: Tensor  # [K, 2]
    pushed: Tensor  # features accepted so far

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("features", torch.zeros(size, dim))
        self.register_buffer("ids", torch.full((size, 2), NO_ID))
        self.register_buffer("pushed", torch.zeros((), dtype=torch.long))
        self._offered = 0  # the host's upper bound on `pushed`

    def __len__(self) -> int:
        return min(int(self.pushed), self.size)

    @property
    def served(self) -> int:  # how many slots `offered` gives
        return min(self._offered, self.size)

    @torch.no_grad()
    def push(self, features: Tensor, ids: Tensor | None = None, accept: Tensor | None = None) -> None:
        """Add `features` [B, D] with `ids` [B, 2]. A batch is refused if it is not finite or `accept` is false."""
        if self.size == 0:
            return
        features = features[-self.size :].to(self.features.dtype)
        ids = torch.full_like(self.ids[: len(features)], NO_ID) if ids is None else ids[-self.size :]
        finite = features.isfinite().all()
        accept = finite if accept is None else accept & finite
        slots = (self.pushed + torch.arange(len(features), device=features.device)) % self.size
        self.features.index_copy_(0, slots, torch.where(accept, features, self.features[slots]))
        self.ids.index_copy_(0, slots, torch.where(accept, ids, self.ids[slots]))
        self.pushed += accept * len(features)
        self._offered += len(features)

    def negatives(self, ids: Tensor, crossed: bool = False) -> tuple[Tensor, Tensor]:
        """Features [K, D], and [B, K] flags on those that are no negative for each anchor: unfilled, or its own."""
        features, queued_ids = self.offered()
        unfilled = torch.arange(len(features), device=ids.device) >= self.pushed
        return features, shares_id(ids, queued_ids, crossed).logical_or_(unfilled)

    def offered(self) -> tuple[Tensor, Tensor]:
        """Features and ids of the slots that may be filled. Those of a refused batch are zeros, with no ids."""
        return self.features[: self.served], self.ids[: self.served]

    def contents(self) -> Tensor:
        """The filled slots, oldest first."""
        return self.features[: len(self)].roll(-(int(self.pushed) % max(len(self), 1)), 0)

    def ages(self, count: int) -> Tensor:
        """For each of the first `count` slots, how many features have been pushed since."""
        return (self.pushed - 1 - torch.arange(count, device=self.pushed.device)) % self.size

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._offered)

    def set_extra_state(self, state: Tensor) -> None:
        self._offered = int(state)


def shares_id(anchors: Tensor, others: Tensor, crossed: bool = False) -> Tensor:
    """[B, K]: whether the two pairs have the same image or the same text. `crossed`: both sides are images."""
    anchors = anchors.masked_fill(anchors == NO_ID, NO_ID - 1)  # two unknown ids are not a match
    images, texts = others.T.contiguous()
    shared = (anchors[:, :1] == images).logical_or_(anchors[:, 1:] == texts)
    return shared.logical_or_(shares_id(anchors.flip(1), others)) if crossed else shared
