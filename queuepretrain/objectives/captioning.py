"""The next-token loss, a chunk of rows at a time."""

from typing import Any

import torch
from torch import Tensor

LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**25}
MIN_ROWS_AT_ONCE = 128  # each chunk also costs one pass over the head's gradient


def caption_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of `linear(states [T, width], weight [V, width], bias)`; a target of -1 is left out.

    Each chunk's gradients are formed along with its loss, so that its logits are neither kept nor computed again.
    """
    return _ChunkedCrossEntropy.apply(states, weight, bias, targets, torch.is_grad_enabled())


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, learn: bool) -> Tensor:
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        rows = max(MIN_ROWS_AT_ONCE, LOGITS_AT_ONCE.get(device, 2**25) // len(weight))
        total, ctx.gradients = weight.new_zeros(()), [torch.zeros_like(x) for x in (states, weight, bias) if learn]
        with torch.autocast(device, enabled=False):
            states, matrix, offset = (x.to(dtype) for x in (states, weight, bias))
            for start in range(0, len(states), rows):
                chunk, wanted = states[start : start + rows], targets[start : start + rows, None]
                real, wanted = wanted >= 0, wanted.clamp(min=0)
                log_chances = torch.addmm(offset, chunk, matrix.T).log_softmax(1, dtype=weight.dtype)
                total -= (log_chances.gather(1, wanted) * real).sum()
                if learn:
                    error = log_chances.exp_().scatter_add_(1, wanted, -real.to(weight.dtype)).mul_(real)
                    ctx.gradients[2] += error.sum(0)
                    error = error.to(dtype)
                    ctx.gradients[0][start : start + rows] = error @ matrix
                    ctx.gradients[1] += error.T @ chunk
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *(gradient * outer for gradient in ctx.gradients), None, None
