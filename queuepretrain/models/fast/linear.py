"""Linear layers for bf16 training on a CPU, with less memory and fewer passes than autocast's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from queuepretrain.models.hardware import active_dtype, has_native_bf16

_WIDE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
ONEDNN_DTYPES = {torch.float32: _WIDE, torch.bfloat16: _WIDE and has_native_bf16(torch.device("cpu"))}


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def linear(inputs: Tensor, *layers: Any) -> Tensor:
    """The outputs of `layers`, side by side. Rerouted layers share one matmul; any other kind runs as it is."""
    if _trains_in_bf16_on_cpu(inputs) and all(type(layer) is _Linear for layer in layers):
        parameters = [layer.bias for layer in layers] + [layer.weight for layer in layers]
        return _MixedLinear.apply(inputs.bfloat16(), *parameters)
    if torch.is_autocast_enabled(inputs.device.type):
        inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))  # once, not for each layer
    return torch.cat([layer(inputs) for layer in layers], -1)


def _trains_in_bf16_on_cpu(inputs: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (inputs.is_cpu and torch.is_grad_enabled() and inputs.numel()):
        return False
    return active_dtype("cpu") == torch.bfloat16 and ONEDNN_DTYPES[torch.bfloat16]


def _in_bf16(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].bfloat16() if len(parts) == 1 else torch.cat([part.bfloat16() for part in parts])


class _MixedLinear(torch.autograd.Function):
    """Casts its weights again in the backward pass, where autocast would hold a copy of them all until then."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *parameters: Tensor) -> Tensor:
        biases, weights = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        ctx.trains = any(ctx.needs_input_grad[1:])
        ctx.save_for_backward(inputs if ctx.trains else None, *weights)
        return onednn_linear(inputs, _in_bf16(weights), _in_bf16(biases))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *weights = ctx.saved_tensors
        to_inputs = grad @ _in_bf16(weights) if ctx.needs_input_grad[0] else None
        if not ctx.trains:
            return to_inputs, *[None] * (2 * len(weights))
        rows, sizes = grad.reshape(-1, grad.shape[-1]), [len(weight) for weight in weights]
        return to_inputs, *rows.sum(0).split(sizes), *(rows.T @ inputs.reshape(len(rows), -1)).split(sizes)


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if _trains_in_bf16_on_cpu(inputs):
            return _MixedLinear.apply(inputs.bfloat16(), self.bias, self.weight)
        return super().forward(inputs)


def reroute_linear_layers(network: nn.Module) -> None:
    """In place, and with the same parameters, so that the libraries' own blocks take this route too."""
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.bias is not None:
            layer.__class__ = _Linear
