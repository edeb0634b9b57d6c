import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import queuepretrain as qp
from queuepretrain.formats.pieces.int8 import quantise
from queuepretrain.models.fast.int8 import Int8Weights
from queuepretrain.models.hardware import choose_dtype

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="int8 needs an x86 CPU")


@torch.no_grad()
def in_int8(layer, tokens, mode=None):
    with mode or Int8Weights():
        return layer(tokens)


@pytest.mark.parametrize("tokens", ["normal", "after GELU", "constant", "zero", "far from zero"])
def test_a_layer_is_near_the_exact_one(tokens):
    layer, normal = nn.Linear(256, 48), torch.randn(3, 5, 256)
    kinds = {"after GELU": functional.gelu(normal), "constant": normal * 0 + 3, "zero": normal * 0}
    tokens = (kinds | {"normal": normal, "far from zero": normal + 50})[tokens]
    assert (in_int8(layer, tokens) - layer(tokens)).norm() < 0.02 * layer(tokens).norm()


def test_the_largest_products_do_not_overflow():
    layer, tokens = nn.Linear(512, 8), functional.pad(torch.ones(2, 511), (0, 1))
    nn.init.ones_(layer.weight)
    torch.testing.assert_close(in_int8(layer, tokens), layer(tokens))


def test_a_token_does_not_depend_on_its_batch_and_nan_stays_nan():
    layer, tokens = nn.Linear(64, 16), torch.randn(4, 64) * torch.tensor([1, 1e4, torch.nan, 1])[:, None]
    together = in_int8(layer, tokens)
    torch.testing.assert_close(together[:1], in_int8(layer, tokens[:1]))
    assert together.isfinite().all(1).tolist() == [True, True, False, True]


def test_a_changed_weight_is_quantised_again():
    layer, tokens, mode = nn.Linear(64, 16), torch.randn(4, 64), Int8Weights()
    in_int8(layer, tokens, mode)
    nn.init.normal_(layer.weight)
    assert torch.equal(in_int8(layer, tokens, mode), in_int8(layer, tokens))


def test_embed_gives_nearly_the_same_vectors(trained, scenes):
    exact, rounded = (qp.embed(trained, scenes / "val.csv", precision=name) for name in ("fp32", "int8"))
    for side in ("image", "text"):
        assert 0.995 < (exact[side] * rounded[side]).sum(1).min() < 1 - 1e-6


def with_one_large_channel():
    layer, tokens = nn.Linear(256, 48), torch.randn(200, 256)
    tokens[:, 7] = 300 + 20 * tokens[:, 7]
    layer.weight.data[:, 7] /= 20
    return layer, tokens


def test_calibration_rescues_a_layer_with_one_large_channel():
    (layer, tokens), mode = with_one_large_channel(), Int8Weights()
    mode.observe(lambda: layer(tokens[:100]))
    exact = layer(tokens[100:])
    plain, calibrated = ((in_int8(layer, tokens[100:], one) - exact).norm() for one in (None, mode))
    assert calibrated < plain / 8


def test_it_rescues_an_exported_one_too(tmp_path):
    layer, tokens = with_one_large_channel()
    weight, tokens = layer.weight.detach().numpy().T, tokens.numpy()
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> layer (float[T, 256] tokens) => (float[T, 48] out)'
        "{ hidden = Identity(tokens) out = MatMul(hidden, weight) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    errors = []
    for ordinary in ([], [{"tokens": tokens[:40]}, {"tokens": tokens[40:100]}]):
        onnx.save(model, path := tmp_path / "layer.onnx")
        quantise(path, ordinary)
        (found,) = onnxruntime.InferenceSession(path).run(None, {"tokens": tokens[100:]})
        errors.append(abs(found - tokens[100:] @ weight).mean())
    assert errors[1] < errors[0] / 8
    assert list(tmp_path.iterdir()) == [path]


def test_a_text_does_not_depend_on_those_before_it(trained):
    first, second = (qp.load(trained, precision="int8") for _ in range(2))
    first.encode_texts(["a blue square on grey"])
    assert torch.equal(first.encode_texts("a red circle"), second.encode_texts("a red circle"))


def test_heads_and_captioners_refuse_it(finetuned, coca, scenes, cli):
    for run in (finetuned("classification")[0], coca):
        code, _, error = cli("predict", run.path, scenes / "val/00000.png", "--precision", "int8")
        assert (code, "int8 is for models that match" in error) == (2, True)


def test_a_gpu_refuses_it():
    with pytest.raises(qp.UserError, match=r"int8 needs an x86 CPU.*cuda"):
        choose_dtype("int8", torch.device("cuda"))


@pytest.mark.parametrize("kind", ["teacher", "adapt"])
def test_frozen_passes_in_int8_train_alike_and_are_cached_apart(small, trained, tmp_path, kind):
    loop = {key: value for key, value in small.items() if key.startswith(("data.", "train."))}
    settings = {
        "teacher": small | {"preset": "micro", "teacher.model": trained.path},
        "adapt": loop | {"preset": "adapt", "init": trained, "adapt.blocks": 1},
    }[kind]
    losses = []
    for int8 in (False, True):
        run = qp.pretrain(**settings | {"train.frozen_int8": int8}, out=tmp_path / str(int8))
        losses.append([line["train/loss"] for line in run.history() if "train/loss" in line][-1])
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert losses[1] != pytest.approx(losses[0], rel=1e-6)
