"""A run's first check: that the description it will save rebuilds the backbone that it is about to train."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from queuepretrain.errors import UserError
from queuepretrain.models.description import Described
from queuepretrain.models.folder import SkipRandomFills

TOLERANCE = 1e-4  # of the largest output


def check_rebuilds[Description: Described](
    name: str,
    backbone: nn.Module,
    description: Description,
    build: Callable[[Description], nn.Module],
    probe: Tensor | None = None,
) -> None:
    """By the weights' shapes, and with `probe` also by the output for that input."""
    try:
        stored = type(description).model_validate_json(description.model_dump_json())
        device = torch.device("meta") if probe is None else nullcontext()
        with torch.random.fork_rng([]), SkipRandomFills(), device:  # a seed keeps the starting weights that it gave
            rebuilt = build(stored)
        ours, theirs = _shapes(backbone), _shapes(rebuilt)
        if unlike := ours.items() ^ theirs.items():
            raise ValueError(f"{min(unlike)[0]} would differ")
        if probe is not None:
            _compare_outputs(backbone, rebuilt, probe)
    except Exception as error:  # timm and transformers raise a dozen unrelated types
        advice = "Choose another size, other options or another model"
        raise UserError(f"{name} would not run, or not load again once trained ({error!s:.300}). {advice}") from error


def _shapes(network: nn.Module) -> dict[str, torch.Size]:
    """Also of the buffers that are not saved, such as a window's positions."""
    return {name: tensor.shape for name, tensor in (*network.state_dict().items(), *network.named_buffers())}


@torch.no_grad()
def _compare_outputs(backbone: nn.Module, rebuilt: nn.Module, probe: Tensor) -> None:
    rebuilt.load_state_dict(backbone.state_dict(), assign=True)
    modes = [(layer, layer.training) for layer in backbone.modules()]
    expected, found = backbone.eval()(probe), rebuilt.eval()(probe)
    backbone.train()  # some drop what they cached in eval mode
    for layer, is_training in modes:
        layer.training = is_training
    if (found - expected).abs().max() > TOLERANCE * expected.abs().max():
        raise ValueError("its output would differ")
