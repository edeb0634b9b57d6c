"""The distance between two images' embeddings, weighted by how often they are clicked together."""

from typing import Literal

import torch
from torch import Tensor


def click_distance(
    first: Tensor, second: Tensor, weights: Tensor, distance: Literal["euclidean", "cosine"] = "euclidean"
) -> Tensor:
    """The mean of `weights` [B] times the distance between unit vectors [B, D]. Alone, it is least at one point."""
    difference = first.float() - second.float()
    if distance == "cosine":
        return (weights * difference.square().sum(1) / 2).mean()
    return (weights * torch.linalg.vector_norm(difference, dim=1)).mean()  # its gradient at 0 is 0; sqrt's is NaN
