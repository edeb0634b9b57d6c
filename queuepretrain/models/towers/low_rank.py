"""LoRA (Hu and others, 2021): a linear layer's weight stays fixed, and a product of two thin matrices is added."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

# A thin product moves a weight far less than a step of the weight itself would, so this lets both use one rate.
GAIN = 32.0


class _LowRank(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        rows, columns = weight.shape
        self.down = nn.Parameter(torch.randn(rank, columns, device=weight.device) * columns**-0.5)
        self.up = nn.Parameter(weight.new_zeros(rows, rank))
        self.gain = GAIN * rank**-0.5

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return torch.addmm(weight, self.up, self.down, alpha=self.gain)


def add_low_rank(network: nn.Module, rank: int) -> None:
    """To each linear layer that trains. Nothing else of `network` then does."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear) and layer.weight.requires_grad]
    network.requires_grad_(False)
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", _LowRank(layer.weight, rank))


def merge_low_rank(network: nn.Module) -> None:
    """The merged weights count as trained ones."""
    for layer in list(network.modules()):
        if isinstance(layer, nn.Linear) and parametrize.is_parametrized(layer):
            parametrize.remove_parametrizations(layer, "weight")
            layer.weight.requires_grad = True
