"""Linear layers without gradients, in 8-bit integers on an x86 CPU. Unlike the other routes, it changes the result."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# x86 without VNNI adds pairs of products in 16 bits, which weights of the full 8 could overflow.
WEIGHT_LEVELS = 63
INPUT_LEVELS = 255
LEAST_STEP = 1e-12


class Quantised(NamedTuple):
    """A weight [out, in], with a scale for each output."""

    packed: Tensor
    scales: Tensor
    zero_points: Tensor
    sums: Tensor  # of each output's weights, as they were rounded

    @classmethod
    def of(cls, weight: Tensor) -> "Quantised":
        scales = torch.maximum(weight.amax(1), -weight.amin(1)).div_(WEIGHT_LEVELS).clamp_(min=LEAST_STEP)
        levels = (weight / scales[:, None]).round_()
        packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        return cls(packed, scales, torch.zeros_like(scales, dtype=torch.long), levels.sum(1) * scales)

    def linear(self, tokens: Tensor, bias: Tensor) -> Tensor:
        """Each of `tokens` [T, in] has a range of its own, so a vector does not depend on the rest of its batch."""
        low, high = tokens.amin(1, keepdim=True), tokens.amax(1, keepdim=True)
        step = ((high - low) / INPUT_LEVELS).clamp_(min=LEAST_STEP)
        levels = (tokens - (low - step / 2)).div_(step).to(torch.uint8)  # the cast rounds down
        products = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, self.scales, self.zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        # A token is low + step * levels. One pass adds both its low part and the bias.
        return products.mul_(step).addmm_(functional.pad(low, (0, 1), value=1), torch.stack([self.sums, bias]))


class Int8Weights(TorchFunctionMode):
    """Takes the linear layers that have a bias, which leaves out the projections."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Tensor, tuple[tuple[int, int], Quantised]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = func is functional.linear and len(args) == 3 and args[0].numel()
        if not (is_linear and isinstance(args[1], nn.Parameter) and args[2] is not None):
            return func(*args, **(kwargs or {}))
        inputs, weight, bias = args
        outputs = self._quantised(weight).linear(inputs.reshape(-1, inputs.shape[-1]), bias)
        return outputs.view(*inputs.shape[:-1], -1)

    def _quantised(self, weight: Tensor) -> Quantised:
        state = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        if weight not in self.seen or self.seen[weight][0] != state:
            self.seen[weight] = state, Quantised.of(weight)
        return self.seen[weight][1]
