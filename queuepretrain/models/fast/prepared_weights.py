"""Linear layers without gradients, on weights that are laid out once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from queuepretrain.models.fast.linear import onednn_linear
from queuepretrain.models.hardware import active_dtype

USUAL_ROWS = 1024


class PreparedWeights(TorchFunctionMode):
    """Weights in oneDNN's own layout multiply a quarter faster, and in fp32 torch's MKL leaves AMD's AVX-512 idle."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.seen: dict[Tensor, tuple[tuple[int, int], Tensor | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = func is functional.linear and len(args) == 3 and args[0].numel()
        if not is_linear or active_dtype("cpu") != self.dtype:  # a part that leaves autocast keeps its own dtype
            return func(*args, **(kwargs or {}))
        inputs, weight, bias = args
        return onednn_linear(
            inputs.to(self.dtype), self._prepared(weight), bias if bias is None else bias.to(self.dtype)
        )

    def _prepared(self, weight: Tensor) -> Tensor:
        """Laying a weight out costs more than one use gains, so it waits for the second."""
        if not isinstance(weight, nn.Parameter) or weight.is_inference():  # its changes could not be seen
            return weight.to(self.dtype)
        state = weight.data_ptr(), weight._version
        before, prepared = self.seen.get(weight, (None, None))
        if before != state:
            self.seen[weight] = state, None
            return weight.to(self.dtype)
        if prepared is None:
            prepared = torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype), USUAL_ROWS)
            self.seen[weight] = state, prepared
        return prepared
