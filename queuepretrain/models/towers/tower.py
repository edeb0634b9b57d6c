"""What the two towers share: a projection to unit vectors, freezing, and activation checkpointing."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from queuepretrain.errors import UserError

MAX_COMPILED_SHAPES = 32


class Projection(nn.Module):
    """A linear map without bias, about a fixed centre. An export can fold the centre into the layer before."""

    center: Tensor

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(width))
        self.weight = nn.Parameter(torch.randn(dim, width) * width**-0.5)

    def forward(self, pooled: Tensor) -> Tensor:
        # Pretrained features differ little beside their mean, and half precision would round that away.
        with torch.autocast(pooled.device.type, enabled=False):
            return functional.normalize(functional.linear(pooled.float() - self.center, self.weight), dim=-1)

    @torch.no_grad()
    def start_from(self, center: Tensor, rows: Tensor) -> None:
        """Take `rows` at the present weights' size, which the learning rate suits. Spare rows start small."""
        size = self.weight.norm()
        self.weight.mul_(1e-3)
        self.weight[: len(rows)] += (rows / rows.norm().clamp(min=1e-30)).to(size.device) * size
        self.center.copy_(center)


class Tower(nn.Module):
    backbone: Any
    projection: Projection
    width: int  # of `pooled`
    has_large_channels = False  # which ruin int8 unless it is calibrated. Calibrating harms a tower that has none

    def __init__(self) -> None:
        super().__init__()
        self.checkpoint_activations = False
        self._compiled: Callable[..., Tensor] | None = None

    def layers(self) -> list[list[nn.Parameter]]:
        """The backbone's parameters from input to output: the embeddings, then one list a block."""
        raise NotImplementedError

    def row_tables(self) -> list[Tensor]:
        """The weights of which a step reads only a few rows."""
        return []

    def added_parameters(self) -> list[nn.Parameter]:
        """Those of neither the backbone nor the projection."""
        return [p for name, p in self.named_parameters() if not name.startswith(("backbone.", "projection."))]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.backbone.parameters())

    @property
    def pools_constantly(self) -> bool:
        """Whether training leaves `pooled` as it is."""
        return self.is_frozen and not self.added_parameters()

    def freeze(self, blocks: int | Literal["all"]) -> None:
        layers = self.layers()
        if blocks != "all" and blocks >= len(layers):
            raise UserError(f"cannot freeze {blocks} blocks of a tower that has {len(layers) - 1}")
        if blocks == 0:
            return
        frozen = layers if blocks == "all" else layers[: 1 + blocks]  # the embeddings, then the blocks
        for parameter in itertools.chain(*frozen):
            parameter.requires_grad = False
        self.train(self.training)

    def train(self, mode: bool = True) -> "Tower":
        """Frozen parts stay in eval mode, so that their batch-norm statistics stay frozen too."""
        super().train(mode)
        for module in self.backbone.modules():
            flags = [parameter.requires_grad for parameter in module.parameters()]
            if flags and not any(flags):
                module.eval()
        return self

    def pooled(self, *inputs: Any, **named: Any) -> Tensor:
        """[B, width]: the features ahead of the projection."""
        raise NotImplementedError

    @property
    def can_split(self) -> bool:
        """Whether it has `states_below` and `pooled_from`."""
        return False

    def states_below(self, blocks: int, *inputs: Any, **named: Any) -> Tensor:
        """[B, L, hidden width]: the states after the first `blocks` blocks. Those at padding mean nothing."""
        raise NotImplementedError

    def pooled_from(self, blocks: int, states: Tensor, mask: Tensor | None) -> Tensor:
        """The rest of `pooled`, from `states_below(blocks, ...)` in any float type. Texts need their `mask` [B, L]."""
        raise NotImplementedError

    def blocks(self, *inputs: Any) -> Tensor:
        """The dense part of `pooled`, which is what can be compiled."""
        raise NotImplementedError

    def compile_blocks(self, **options: Any) -> None:
        """For training only, where batches come in a few fixed shapes."""
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MAX_COMPILED_SHAPES)
        self._compiled = torch.compile(type(self).blocks, dynamic=False, **options)

    def run_blocks(self, *inputs: Any) -> Tensor:
        return self._compiled(self, *inputs) if self._compiled and self.training else self.blocks(*inputs)

    def run_block(self, block: Callable[..., Tensor], *inputs: Any) -> Tensor:
        if self.checkpoint_activations and self.training and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)
