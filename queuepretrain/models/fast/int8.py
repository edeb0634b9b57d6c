"""Linear layers without gradients, in 8-bit integers on an x86 CPU. Unlike the other routes, it changes the result."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# x86 without VNNI adds pairs of products in 16 bits, which weights of the full 8 could overflow.
WEIGHT_LEVELS = 63
INPUT_LEVELS = 255
LEAST_STEP = 1e-12
ORDINARY_TEXTS = (  # fixed, so that a vector never depends on what was embedded before it
    "lamp",
    "an old wooden chair",
    "a photo of a horse",
    "Blue Cotton Jacket, Size 12",
    "a woman with a green umbrella",
    "two birds sitting near a window",
    "A farmer is walking by the yellow truck in a field.",
    "The kitchen has a table, four plates and a bowl of fruit.",
    "a drawing of a small boat and a bridge in the city",
    "People wait for the train at night",
    "close-up of a metal watch with a leather strap",
    "A cat is sleeping on the sofa while it rains outside.",
)


class Channels(NamedTuple):
    """What a layer's inputs are usually like. One large channel would leave the others only a few levels."""

    means: Tensor
    excess: Tensor  # the root of how far each spreads past the median. The weights take on that share (SmoothQuant)

    @classmethod
    def of(cls, tokens: Tensor) -> Self:
        spreads = tokens.std(0, correction=0).clamp(min=LEAST_STEP)
        return cls(tokens.mean(0), (spreads / spreads.median()).clamp(min=1).sqrt())


class QuantisedLayer:
    """A weight [out, in], with a scale for each output."""

    def __init__(self, weight: Tensor, bias: Tensor, channels: Channels | None) -> None:
        self.evening = None  # a shift and a factor for each input
        if channels:
            weight, bias = weight * channels.excess, bias + weight @ channels.means
            self.evening = -channels.means / channels.excess, 1 / channels.excess
        self.scales = torch.maximum(weight.amax(1), -weight.amin(1)).div_(WEIGHT_LEVELS).clamp_(min=LEAST_STEP)
        levels = (weight / self.scales[:, None]).round_()
        self.packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.zeros = torch.zeros_like(self.scales, dtype=torch.long)
        self.sums_and_bias = torch.stack([levels.sum(1) * self.scales, bias])

    def __call__(self, tokens: Tensor) -> Tensor:
        """Each of `tokens` [T, in] has a range of its own, so a vector does not depend on the rest of its batch."""
        if self.evening:
            tokens = torch.addcmul(self.evening[0], tokens, self.evening[1])
        low, high = tokens.amin(1, keepdim=True), tokens.amax(1, keepdim=True)
        step = ((high - low) / INPUT_LEVELS).clamp_(min=LEAST_STEP)
        levels = (tokens - (low - step / 2)).div_(step).to(torch.uint8)  # the cast rounds down
        products = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        # A token is low + step * levels. One pass adds both its low part and the bias.
        return products.mul_(step).addmm_(functional.pad(low, (0, 1), value=1), self.sums_and_bias)


class Int8Weights(TorchFunctionMode):
    """Takes the linear layers that have a bias, which leaves out the projections."""

    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[Tensor, tuple[list[tuple[int, int]], QuantisedLayer]] = {}
        self._channels: dict[Tensor, Channels] = {}
        self._is_observing = False

    def observe(self, run: Callable[[], object]) -> None:
        """Notes the channels of the layers that `run` calls, before they are first used in earnest."""
        self._is_observing = True
        try:
            with torch.no_grad(), self:
                run()
        finally:
            self._is_observing = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = func is functional.linear and len(args) == 3 and args[0].numel()
        if not (is_linear and isinstance(args[1], nn.Parameter) and args[2] is not None):
            return func(*args, **(kwargs or {}))
        inputs, weight, bias = args
        tokens = inputs.reshape(-1, inputs.shape[-1])
        if self._is_observing:
            self._channels[weight] = Channels.of(tokens)
            return func(*args)
        return self._layer(weight, bias)(tokens).view(*inputs.shape[:-1], -1)

    def _layer(self, weight: Tensor, bias: Tensor) -> QuantisedLayer:
        state = [(part.data_ptr(), 0 if part.is_inference() else part._version) for part in (weight, bias)]
        if weight not in self._layers or self._layers[weight][0] != state:
            self._layers[weight] = state, QuantisedLayer(weight, bias, self._channels.get(weight))
        return self._layers[weight][1]
