"""Muon for the blocks' matrices, made cheap enough for small batches.

Muon steps along (M M^T)^(-1/2) M for the momentum M, and finding that anew each step costs more than a small
batch's forward and backward passes. Here a whitening matrix from a running covariance is reused for 320 samples,
and one Newton-Schulz iteration, in place of five, corrects what it misses. A GPU takes all five: its matmuls are
cheap, and an eigendecomposition would make it wait.
"""

from typing import Any

import torch
from torch import Tensor

from queuepretrain.models.hardware import has_native_bf16

MOMENTUM = 0.9
COVARIANCE_DECAY = 0.75
SAMPLES_BETWEEN_COVARIANCES = 160  # the whitening matrix is renewed after every second one
EARLY_STEPS = 3
DAMPING = 1e-3
UPDATE_RMS = 0.6  # three times AdamW's usual size, so that one learning rate suits both rules
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Muon's quintic
ITERATIONS = 5


def muon_update(
    group: dict[str, Any], stack: list[Tensor], state: dict[str, Any], divisor: Tensor, skipped: Tensor
) -> None:
    """`stack`: matrices of one shape, which are updated as one batch. A kernel has a row for each output."""
    (rows, columns), taken = stack[0].flatten(1).shape, (~skipped).float()
    grad = torch.stack([matrix.grad for matrix in stack]).flatten(2)  # type: ignore[misc]
    grad.mul_(taken / divisor).nan_to_num_(0, 0, 0)
    if not state:
        state.update(momentum=torch.zeros_like(grad), count=0)
    momentum = state["momentum"].lerp_(grad, taken * (1 - MOMENTUM))
    ahead = grad.lerp_(momentum, MOMENTUM)  # Nesterov
    if has_native_bf16(grad.device):
        ahead = ahead.bfloat16()
    if grad.is_cpu:
        every = max(1, SAMPLES_BETWEEN_COVARIANCES // group["batch_size"])
        update = grad.copy_(_whiten(ahead, state, rows >= columns, every))
    else:
        update = grad.copy_(orthogonalised(ahead))
    size = torch.linalg.vector_norm(update, dim=(1, 2), keepdim=True).clamp_(min=1e-20)
    update.mul_(-group["lr"] * UPDATE_RMS * (rows * columns) ** 0.5 * taken / size)
    torch._foreach_mul_(stack, 1 - group["lr"] * group["weight_decay"] * taken)
    torch._foreach_add_(stack, update.view(-1, *stack[0].shape).unbind())


def orthogonalised(matrices: Tensor) -> Tensor:
    """[stack, rows, columns], with every singular value that is not tiny brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    first, third, fifth = NEWTON_SCHULZ
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-30)
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=third, alpha=fifth), matrices, beta=first)
    return matrices


def _whiten(matrices: Tensor, state: dict[str, Any], tall: bool, every: int) -> Tensor:
    """Works on the short side of `matrices` [stack, rows, columns], without transposing them in memory."""

    def gram_of(factor: Tensor) -> Tensor:
        return factor.mT @ factor if tall else factor @ factor.mT

    def apply(square: Tensor, factor: Tensor) -> Tensor:
        return factor @ square if tall else square @ factor

    count = state["count"] = state["count"] + 1
    if count <= EARLY_STEPS or count % every == 0:
        covariance = gram_of(matrices).float()
        covariance /= covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-30
        state.setdefault("covariance", covariance).lerp_(covariance, max(1 - COVARIANCE_DECAY, 1 / count))
    if count <= EARLY_STEPS or count % (2 * every) == 0:
        variances, axes = torch.linalg.eigh(state["covariance"])
        state["whitener"] = (axes * (variances.clamp(min=0) + DAMPING).rsqrt()[:, None]) @ axes.mT
    whitened = apply(state["whitener"].to(matrices.dtype), matrices)
    gram = gram_of(whitened)
    gram /= torch.linalg.matrix_norm(gram, keepdim=True) + 1e-30
    squared = gram @ gram
    largest = torch.linalg.matrix_norm(squared, keepdim=True).sqrt_() + 1e-10  # bounds the top eigenvalue of `gram`
    first, third, fifth = NEWTON_SCHULZ
    polynomial = squared.mul_(fifth / largest**2).addcmul_(gram, third / largest)
    polynomial.diagonal(dim1=1, dim2=2).add_(first)
    return apply(polynomial, whitened)
