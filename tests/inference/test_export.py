import shutil

import numpy as np
import onnxruntime
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import queuepretrain as qp
from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.formats import timm as to_timm
from queuepretrain.models.heads.building import starting_encoder


@pytest.fixture(scope="module")
def centred(trained, tmp_path_factory):
    """The trained model with the non-zero centres that the closed-form start gives."""
    folder = shutil.copytree(trained.model, tmp_path_factory.mktemp("centred") / "model")
    weights = load_file(trained.model / "model.safetensors")
    save_file(
        weights | {f"{side}.projection.center": torch.rand(32) for side in ("image", "text")},
        folder / "model.safetensors",
    )
    return folder


@pytest.mark.parametrize("to", ["timm", "transformers", "open_clip"])
def test_an_export_starts_fine_tuning_with_the_same_encoder(centred, tmp_path, to):
    assert qp.export(centred, to, tmp_path / "out")["largest_difference"] < 1e-4
    tower, source = starting_encoder(str(tmp_path / "out"), EncoderConfig()), qp.load(centred).image_tower
    assert tower.description == source.description
    torch.testing.assert_close(tower.backbone.state_dict(), source.backbone.state_dict())


def test_a_moved_transformers_export_opens_without_remote_code(centred, tmp_path):
    qp.export(centred, "transformers", tmp_path / "out")
    moved, model = (tmp_path / "out").rename(tmp_path / "moved"), qp.load(centred)
    inputs = transformers.AutoTokenizer.from_pretrained(moved / "text")(["a red circle"], return_tensors="pt")
    pooled = transformers.AutoModel.from_pretrained(moved / "text")(**inputs)[0].mean(1)
    torch.testing.assert_close(
        model.text_tower.projection(pooled), model.encode_texts("a red circle"), atol=1e-4, rtol=0
    )


def test_open_clip_gives_our_similarities(centred, scenes, tmp_path):
    qp.export(centred, "open_clip", tmp_path / "out")
    name, ours, path = f"local-dir:{tmp_path / 'out'}", qp.load(centred), scenes / "val/00000.png"
    model, _, transform = open_clip.create_model_and_transforms(name)
    logits = model.eval().get_logits(transform(Image.open(path))[None], open_clip.get_tokenizer(name)(["red", "blue"]))[
        0
    ]
    expected = ours.encode_images(path) @ ours.encode_texts(["red", "blue"]).T / ours.temperature
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_onnx_runs_at_another_batch_and_length_with_padding(centred, tmp_path):
    qp.export(centred, "onnx", tmp_path / "out")
    texts = ["red " * count for count in (1, 3, 9, 18, 5, 2, 7)]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(texts, padding=True, return_tensors="np")
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "out/text.onnx").run(None, dict(inputs))
    np.testing.assert_allclose(vectors, qp.load(centred).encode_texts(texts), atol=1e-4)


@pytest.mark.parametrize("task", ["classification", "detection", "segmentation"])
def test_fine_tuned_models_export(finetuned, tmp_path, task):
    run = finetuned(task)[0]
    for to in ("onnx", "timm"):
        assert qp.export(run, to, tmp_path / to)["largest_difference"] < 1e-4
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    assert model.num_classes == (3 if task == "classification" else 0)


def test_an_export_that_disagrees_leaves_nothing(centred, tmp_path, monkeypatch):
    save = to_timm.save_file
    monkeypatch.setattr(to_timm, "save_file", lambda state, *rest: save({k: v * 1.01 for k, v in state.items()}, *rest))
    with pytest.raises(qp.UserError, match="differs from the source"):
        qp.export(centred, "timm", tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_an_export_overwrites_nothing(trained, cli):
    assert cli("export", trained.path, "--to", "timm", "--out", trained.model)[0] == 2
