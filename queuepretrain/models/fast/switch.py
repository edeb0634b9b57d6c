"""Which faster routes a model takes. This is the one place that decides, and every model also runs with none."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from queuepretrain.models.fast import vit
from queuepretrain.models.fast.int8 import Int8Weights
from queuepretrain.models.fast.linear import ONEDNN_DTYPES, reroute_linear_layers
from queuepretrain.models.fast.packed_layers import can_pack
from queuepretrain.models.fast.prepared_weights import PreparedWeights

PLAIN_VARIABLE = "QUEUEPRETRAIN_PLAIN"


def _is_on() -> bool:
    return os.environ.get(PLAIN_VARIABLE, "0") in ("", "0")


def shortens_vit(backbone: Any) -> bool:
    return _is_on() and vit.supports(backbone)


def packs_tokens(config: Any) -> bool:
    """`config` is a transformers text model's."""
    return _is_on() and can_pack(config)


def shortens_clip_text() -> bool:
    return _is_on()


def prepare_for_training(network: nn.Module, device: torch.device) -> None:
    if _is_on() and device.type == "cpu" and ONEDNN_DTYPES[torch.bfloat16]:
        reroute_linear_layers(network)


def inference_route(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """A context that can be entered many times."""
    if dtype == torch.int8:  # asked for by name
        return Int8Weights()
    if _is_on() and device.type == "cpu" and ONEDNN_DTYPES.get(dtype):
        return PreparedWeights(dtype)
    return nullcontext()
