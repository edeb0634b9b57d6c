"""The next-token loss, a chunk of rows at a time."""

from typing import Any

import torch
from torch import Tensor

LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**25}
MIN_ROWS_AT_ONCE = 256  # each chunk also costs one pass over the head's gradient
SMALLEST_CHANCE = 1e-37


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
        # bf16 has the range for a probability, and halves the passes over memory. A reported loss gets full precision.
        soft = dtype if learn and dtype == torch.bfloat16 else weight.dtype
        total, for_states, for_head = weight.new_zeros(()), [], [weight.new_zeros(()), weight.new_zeros(())]
        with torch.autocast(device, enabled=False):
            matrix, offset = weight.to(dtype), bias.to(dtype)
            for chunk, wanted in zip(states.to(dtype).split(rows), targets[:, None].split(rows), strict=True):
                real, wanted = (wanted >= 0).to(dtype), wanted.clamp(min=0)
                chances = torch.addmm(offset, chunk, matrix.T).softmax(1, dtype=soft)
                right = chances.gather(1, wanted)
                total -= (right.to(total.dtype).clamp(min=SMALLEST_CHANCE).log() * real).sum()
                if learn:
                    error = chances.scatter_(1, wanted, right - 1).to(dtype)
                    for_states.append(error @ matrix * real)
                    parts = error.T @ (chunk * real), (real.T @ error)[0]
                    for_head = [
                        part.to(weight.dtype).add_(so_far) for part, so_far in zip(parts, for_head, strict=True)
                    ]
        ctx.gradients = learn and [torch.cat(for_states).to(weight.dtype), *for_head]
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None  # scaled in place, so they serve once
        return *(gradient.mul_(outer) for gradient in gradients), None, None
