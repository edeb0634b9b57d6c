"""Every faster route against the libraries' own code, so that an upgrade cannot change a result unnoticed."""

import pytest
import torch

import queuepretrain as qp
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.fast.switch import PLAIN_VARIABLE
from queuepretrain.models.hardware import autocast

TEXTS = ["a red circle", "a blue square at the top left on grey", ""]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("model", ["deit_tiny_distilled_patch16_224", "vit_base_patch16_siglip_224"])
def test_training_gives_the_plain_outputs_and_gradients(small, monkeypatch, model, dtype, tolerance):
    config, results = qp.pretrain_config("micro", **small | {"image.model": model}), []
    pixels, texts = torch.rand(3, 3, 32, 32) * 255, Tokenizer.from_pretrained(small["text.model"], 64)(TEXTS)
    for plain in ("0", "1"):
        monkeypatch.setenv(PLAIN_VARIABLE, plain)
        torch.manual_seed(0)
        encoder = qp.DualEncoder.from_config(config)
        assert encoder.image.takes_shortcut == encoder.text.is_packed == (plain == "0")
        with autocast(torch.device("cpu"), dtype):
            outputs = [encoder.image(pixels), encoder.image.feature_map(pixels), encoder.text(*texts)]
            outputs += encoder.image.feature_maps(encoder.image.normalise(pixels))
        sum((output * torch.randn(output.shape)).sum() for output in outputs).backward()
        gradients = torch.cat([parameter.grad.to_dense().flatten() for parameter in encoder.parameters()])
        results.append([*outputs, gradients])
    for fast, reference in zip(*results, strict=True):
        assert (fast - reference).norm() < tolerance * reference.norm()


def test_a_loaded_model_gives_the_plain_vectors(trained, scenes, monkeypatch):
    fast = qp.embed(trained, scenes / "val.csv")
    monkeypatch.setenv(PLAIN_VARIABLE, "1")
    assert not qp.load(trained).image_tower.takes_shortcut
    plain = qp.embed(trained, scenes / "val.csv")
    torch.testing.assert_close([fast["image"], fast["text"]], [plain["image"], plain["text"]], atol=1e-5, rtol=0)


def test_texts_that_start_alike_share_those_tokens_and_keep_their_vectors(published, monkeypatch):
    texts = [
        "a red square",
        "a red circle",
        "a red circle on grey",
        "a red",
        "a blue circle",
        "x",
        "",
        "the red circle",
    ]
    model, rows = qp.load(published / "open_clip_clip", "cpu"), []
    layer = model.text_tower.backbone.encoder.layers[0].mlp
    layer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    shared = model.encode_texts(texts)
    with model.inference():
        unsorted = model.text_tower(*model.tokenizer(texts))
    starts = {tuple(ids[: end + 1]) for ids in model.tokenizer.encode(texts) for end in range(len(ids))}
    assert len(starts) <= rows[0] < sum(map(len, model.tokenizer.encode(texts))) - len(texts)
    monkeypatch.setenv(PLAIN_VARIABLE, "1")
    plain = qp.load(published / "open_clip_clip", "cpu").encode_texts(texts)
    torch.testing.assert_close([shared, unsorted], [plain, plain], atol=1e-5, rtol=0)
