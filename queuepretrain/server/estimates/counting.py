"""The operations of an image model's forward pass, counted on a copy with no weights, which takes no memory."""

from contextlib import suppress
from typing import Any

import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from queuepretrain.models.towers.timm_backbone import create_backbone


class _Counter(TorchDispatchMode):
    """torch's FlopCounterMode hooks every module of the process, and so also the models that are answering calls."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def counted_operations(architecture: str, options: dict[str, Any], size: tuple[int, int]) -> int | None:
    """None for a model that timm does not know, or cannot run so."""
    if not timm.is_model(architecture.removeprefix("timm/")):
        return None
    with suppress(Exception), torch.device("meta"):  # a size that the job will round, or a layer that needs values
        backbone = create_backbone(architecture, False, size, options)[0].eval()
        with _Counter() as counter:
            backbone(torch.empty(1, 3, *size))
        return counter.total
    return None
