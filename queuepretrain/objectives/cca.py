"""The closed-form start: projections from regularised canonical correlation analysis, or by regression."""

import torch
from torch import Tensor


def canonical_projections(image: Tensor, text: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """For centred features [n, width] of n pairs, two maps [at most dim, width] into a shared space."""
    image, text = image.double(), text.double()
    whiten_image, whiten_text = whitener(image), whitener(text)
    cross = whiten_image @ (image.T @ text / len(image)) @ whiten_text
    left, correlation, right = torch.linalg.svd(cross, full_matrices=False)
    weight = correlation[:dim, None]  # weak directions are mostly noise
    return (weight * left.T[:dim] @ whiten_image).float(), (weight * right[:dim] @ whiten_text).float()


def ridge_projection(features: Tensor, targets: Tensor) -> Tensor:
    """For centred features [n, width], the map [D, width] that comes nearest to `targets` [n, D]."""
    features, whiten = features.double(), whitener(features.double())
    return (targets.double().T @ features / len(features) @ whiten @ whiten).float()


def whitener(features: Tensor, least_ridge: float = 0.0) -> Tensor:
    """For centred features [n, width], the map [width, width] that evens out their variances, but for the smallest."""
    count, width = features.shape
    variances, axes = torch.linalg.eigh(features.T @ features / count)
    ridge = variances.mean() * (least_ridge + width / count) + 1e-12  # fewer pairs for each dimension, more shrinkage
    return axes * (variances + ridge).rsqrt() @ axes.T
