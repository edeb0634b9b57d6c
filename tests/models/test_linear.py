import copy

import pytest
import torch
from torch import nn

from queuepretrain.models.fast.linear import ONEDNN_DTYPES, linear, reroute_linear_layers
from queuepretrain.models.hardware import autocast
from queuepretrain.models.running import Inference

CPU = torch.device("cpu")
needs_bf16 = pytest.mark.skipif(not ONEDNN_DTYPES[torch.bfloat16], reason="this CPU has no native bf16")


@pytest.mark.parametrize("frozen", [(), (0,), (0, 1, 2)])
def test_joined_layers_have_the_outputs_and_gradients_of_separate_ones(frozen):
    ours = nn.ModuleList(nn.Linear(16, width) for width in (8, 24, 4))
    for index in frozen:
        ours[index].requires_grad_(False)
    plain, inputs, pull = copy.deepcopy(ours), torch.randn(2, 3, 5, 16), torch.randn(5, 3, 36).transpose(0, 1)
    reroute_linear_layers(ours)
    first, second = (inputs[0].clone().requires_grad_() for _ in range(2))
    with autocast(CPU, torch.bfloat16):
        joined = linear(first, *ours)
    separate = torch.cat([layer(second) for layer in plain], -1)
    ((joined + separate) * pull).sum().backward()
    assert joined.dtype == torch.bfloat16
    torch.testing.assert_close(joined.float(), separate, atol=0.03, rtol=0)
    for got, want in zip((first, *ours.parameters()), (second, *plain.parameters()), strict=True):
        torch.testing.assert_close(got.grad, want.grad, atol=0.08, rtol=0)


def test_a_layer_that_a_user_replaced_runs_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    layers = nn.ModuleList([nn.Linear(8, 4), Doubled(8, 4)])
    layers[1].load_state_dict(layers[0].state_dict())
    reroute_linear_layers(layers)
    with autocast(CPU, torch.bfloat16):
        plain, doubled = linear(torch.ones(3, 8), *layers).chunk(2, -1)
    torch.testing.assert_close(doubled, 2 * plain, atol=0.03, rtol=0)


@needs_bf16
def test_training_keeps_no_second_copy_of_the_weights():
    layer, kept = nn.Linear(16, 24), []
    reroute_linear_layers(layer)
    with autocast(CPU, torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        layer(torch.randn(3, 16, requires_grad=True))
    assert [saved.data_ptr() for saved in kept if saved.numel() == 16 * 24] == [layer.weight.data_ptr()]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_inference_follows_weights_that_change_between_batches(dtype, tolerance):
    layer, inputs, inference = nn.Linear(16, 24), torch.randn(3, 16), Inference(CPU, dtype)
    for change in (lambda: None, lambda: layer.weight.neg_(), lambda: setattr(layer.weight, "data", 2 * layer.weight)):
        with torch.no_grad():
            change()
            expected = layer(inputs)
        for _ in range(3):
            with inference():
                torch.testing.assert_close(layer(inputs).float(), expected, atol=tolerance, rtol=0)


def test_inference_takes_a_network_made_in_inference_mode_and_leaves_fp32_parts_alone():
    inference = Inference(CPU, torch.bfloat16)
    with torch.inference_mode():
        layer, inputs = nn.Linear(16, 24), torch.randn(3, 16)
        with inference():
            assert layer(inputs).dtype == torch.bfloat16
            with torch.autocast("cpu", enabled=False):
                assert layer(inputs).dtype == torch.float32
