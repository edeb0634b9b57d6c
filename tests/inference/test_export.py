"""Each export is opened as its library's users would, and compared with `qp.load` on inputs of these tests' own."""

import json
import math
import os
import re
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import open_clip
import pytest
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from torch.nn import functional

import queuepretrain as qp
from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.files import atomic, require_empty
from queuepretrain.formats import timm as timm_format
from queuepretrain.formats.choice import format_named, starting_encoder
from queuepretrain.formats.names import FORMAT_NAMES
from queuepretrain.formats.pieces import tokenizer_files

STORED = Path(__file__).parents[1] / "stored_kinds_1"
TEXTS = [
    "red",
    "a blue </s> square <pad>",
    "a green circle on white " * 2 + "too",
    "a red circle " * 40 + "blue square " * 90,
]
PICTURES = [
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(5, 4, 3), dtype=np.uint8)).resize(size)
    for seed, size in enumerate([(90, 41), (37, 120), (200, 150)])
]


def assert_same(theirs, ours):
    np.testing.assert_allclose(torch.as_tensor(theirs).detach(), ours, atol=1e-4, rtol=0)


def onnx_pixels(folder):
    height, width = json.loads((folder / "preprocessing.json").read_text())["size"]
    resized = [picture.resize((width, height), Image.Resampling.BICUBIC) for picture in PICTURES]
    return {"pixels": np.stack(resized).transpose(0, 3, 1, 2).astype(np.float32)}


def run_timm(folder):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack([transform(picture) for picture in PICTURES]))


@pytest.fixture(scope="module")
def centred(tmp_path_factory):
    """A dual encoder with the non-zero centres that the closed-form start gives."""
    folder = shutil.copytree(STORED / "contrastive/model", tmp_path_factory.mktemp("centred") / "model")
    weights = load_file(STORED / "contrastive/model/model.safetensors")
    for name in ("image.projection.center", "text.projection.center"):
        weights[name] = torch.rand(weights[name].shape, generator=torch.Generator().manual_seed(0))
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def ours(centred):
    return qp.load(centred)


@pytest.fixture(scope="module")
def moved(centred, tmp_path_factory):
    """Every format's export, no longer where it was written."""
    folder = tmp_path_factory.mktemp("exports")
    for to in FORMAT_NAMES:
        qp.export(centred, to, folder / "written" / to, portable=True)
    return (folder / "written").rename(folder / "moved")


@pytest.fixture
def no_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.parametrize("to", FORMAT_NAMES)
def test_one_format_recognises_each_export_and_it_names_no_path(moved, to):
    assert [name for name in FORMAT_NAMES if format_named(name).recognises(moved / to)] == [to]
    assert not [path for path in (moved / to).rglob("*.json") if str(moved.parent) in path.read_text()]


@pytest.mark.parametrize("to", ["model", "timm", "transformers", "sentence_transformers", "open_clip"])
def test_an_export_starts_fine_tuning_with_the_same_encoder(moved, ours, to):
    tower = starting_encoder(str(moved / to), EncoderConfig())
    assert tower.description == ours.image_tower.description
    torch.testing.assert_close(tower.backbone.state_dict(), ours.image_tower.backbone.state_dict())


def test_what_cannot_start_fine_tuning_is_named(moved, tmp_path):
    damaged = shutil.copytree(moved / "open_clip", tmp_path / "damaged")
    (damaged / "open_clip_model.safetensors").write_bytes(b"cut")
    for init, message in [(moved / "onnx", "ONNX"), (moved, "is not a run"), (damaged, "is damaged")]:
        with pytest.raises(qp.UserError, match=message):
            starting_encoder(str(init), EncoderConfig())
    for to in ("model", "open_clip"):
        with pytest.raises(qp.UserError, match=r"leave out image\.options\.depth"):
            starting_encoder(str(moved / to), EncoderConfig(options={"depth": 1}))


def test_a_copied_model_folder_gives_our_vectors(moved, ours):
    assert_same(qp.load(moved / "model").encode_texts(TEXTS), ours.encode_texts(TEXTS))


def test_timm_gives_our_image_features(moved, ours):
    assert_same(ours.image_tower.projection(run_timm(moved / "timm")), ours.encode_images(PICTURES))


def test_transformers_gives_our_vectors(moved, ours):
    folder = moved / "transformers"
    pixels = transformers.AutoImageProcessor.from_pretrained(folder / "image")(PICTURES, return_tensors="pt")
    features = {"image": transformers.AutoModel.from_pretrained(folder / "image")(**pixels).pooler_output}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "text")
    model = transformers.AutoModel.from_pretrained(folder / "text")
    each = [model(**tokenizer(text, truncation=True, return_tensors="pt"))[0].mean(1) for text in TEXTS]
    features["text"] = torch.cat(each)
    saved = load_file(folder / "projections.safetensors")
    for side, expected in (("image", ours.encode_images(PICTURES)), ("text", ours.encode_texts(TEXTS))):
        assert_same(functional.normalize(features[side] @ saved[f"{side}.weight"].T + saved[f"{side}.bias"]), expected)


def test_sentence_transformers_gives_our_vectors(moved, ours):
    model = SentenceTransformer(str(moved / "sentence_transformers"))
    for encode in (model.encode, model.encode_query, model.encode_document):
        assert_same(encode(PICTURES), ours.encode_images(PICTURES))
        assert_same(encode(TEXTS), ours.encode_texts(TEXTS))


def assert_our_logits(model, transform, tokenizer, ours):
    logits = model.eval().get_logits(torch.stack([transform(picture) for picture in PICTURES]), tokenizer(TEXTS))[0]
    assert_same(logits * ours.temperature, ours.encode_images(PICTURES) @ ours.encode_texts(TEXTS).T)


def test_a_moved_open_clip_export_opens_with_no_hub_as_its_readme_says(moved, ours, no_hub_cache):
    names = {"folder": moved / "open_clip"}
    exec(re.search(r"```python(.*)```", (moved / "open_clip/README.md").read_text(), re.S)[1], names)
    assert_our_logits(names["model"], names["transform"], names["tokenizer"], ours)


def test_a_moved_open_clip_export_needs_only_the_familys_config(moved, ours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a folder of the hub model's name stands in for the hub
    transformers.RobertaConfig().save_pretrained("FacebookAI/roberta-base")
    name = f"local-dir:{moved / 'open_clip'}"
    model, _, transform = open_clip.create_model_and_transforms(name)
    assert_our_logits(model, transform, open_clip.get_tokenizer(name), ours)


def test_an_open_clip_export_made_with_no_hub_opens_where_it_is(centred, ours, tmp_path, no_hub_cache, cli):
    assert "README.md" in cli("export", centred, "--to", "open_clip", "--out", tmp_path / "out")[2]
    name = f"local-dir:{tmp_path / 'out'}"
    model, _, transform = open_clip.create_model_and_transforms(name)
    assert_our_logits(model, transform, open_clip.get_tokenizer(name), ours)


@pytest.mark.parametrize("place", ["onnx", "open_clip", "transformers/text"])
def test_tokenizers_alone_cuts_and_pads_as_we_do(moved, ours, place):
    encodings = tokenizers.Tokenizer.from_file(str(moved / place / "tokenizer.json")).encode_batch(TEXTS)
    assert len(encodings[-1].ids) == ours.tokenizer.max_tokens
    assert [encoding.ids for encoding in encodings] == ours.tokenizer(TEXTS).tokens.tolist()


@pytest.mark.parametrize("truncation", [True, False])
@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:2], TEXTS[-1:]])
def test_onnx_gives_our_text_vectors_at_any_batch_and_length(moved, ours, texts, truncation):
    tokenizer = transformers.AutoTokenizer.from_pretrained(moved / "onnx")
    inputs = tokenizer(texts, padding=True, truncation=truncation, return_tensors="np")
    (vectors,) = onnxruntime.InferenceSession(moved / "onnx/text.onnx").run(None, dict(inputs))
    assert_same(vectors, ours.encode_texts(texts))


def test_onnx_gives_our_image_vectors(moved, ours):
    (vectors,) = onnxruntime.InferenceSession(moved / "onnx/image.onnx").run(None, onnx_pixels(moved / "onnx"))
    assert_same(vectors, ours.encode_images(PICTURES))


def test_a_classifier_keeps_its_head_and_its_class_names(tmp_path):
    run = STORED / "classification/model"
    for to in ("onnx", "timm"):
        qp.export(run, to, tmp_path / to)
    classes = json.loads((tmp_path / "timm/config.json").read_text())["label_names"]
    assert classes == json.loads((tmp_path / "onnx/preprocessing.json").read_text())["classes"]
    expected = [[answer["scores"][name] for name in classes] for answer in qp.load(run).predict(PICTURES)]
    (logits,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(None, onnx_pixels(tmp_path / "onnx"))
    assert_same(torch.from_numpy(logits).softmax(1), expected)
    assert_same(run_timm(tmp_path / "timm").softmax(1), expected)


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_dense_models_give_our_outputs_in_onnx_and_their_encoder_in_timm(tmp_path, task):
    run = STORED / task / "model"
    for to in ("onnx", "timm"):
        qp.export(run, to, tmp_path / to)
    model, inputs = qp.load(run), onnx_pixels(tmp_path / "onnx")
    with torch.no_grad():
        pixels = torch.from_numpy(inputs["pixels"])
        expected, features = model.network(pixels), model.image_tower.pooled(pixels)
    found = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(None, inputs)
    for theirs, output in zip(found, expected if task == "detection" else [expected], strict=True):
        np.testing.assert_allclose(theirs, output, atol=1e-3)
    assert_same(run_timm(tmp_path / "timm"), features)


def test_a_coca_gives_its_vectors_in_onnx_and_its_backbone_elsewhere(tmp_path):
    run = STORED / "coca/model"
    for to in ("onnx", "timm", "transformers"):
        qp.export(run, to, tmp_path / to)
    model, folder = qp.load(run), tmp_path / "onnx"
    texts = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="np")
    pixels = onnx_pixels(folder)
    assert_same(onnxruntime.InferenceSession(folder / "text.onnx").run(None, dict(texts))[0], model.encode_texts(TEXTS))
    assert_same(onnxruntime.InferenceSession(folder / "image.onnx").run(None, pixels)[0], model.encode_images(PICTURES))
    features = model.image_tower.backbone(model.image_tower.normalise(torch.from_numpy(pixels["pixels"]))).detach()
    assert_same(run_timm(tmp_path / "timm"), features)
    assert_same(run_timm(tmp_path / "transformers/image"), features)
    with pytest.raises(qp.UserError, match="another architecture"):
        qp.export(run, "open_clip", tmp_path / "open_clip")


def test_a_question_answerer_gives_our_answers_in_onnx(tmp_path):
    run = STORED / "vqa/model"
    qp.export(run, "onnx", tmp_path)
    questions = transformers.AutoTokenizer.from_pretrained(tmp_path)([TEXTS[-1].strip()] * 3, return_tensors="np")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, onnx_pixels(tmp_path) | dict(questions))
    answers = qp.load(run).predict(PICTURES, question=TEXTS[-1])
    assert_same(torch.from_numpy(logits).softmax(1).amax(1), [answer["score"] for answer in answers])


def test_an_export_that_disagrees_leaves_nothing(centred, tmp_path, monkeypatch):
    def save_scaled(weights, target):
        save_file({name: tensor * 1.01 for name, tensor in weights.items()}, target)

    monkeypatch.setattr(timm_format, "save_weights", save_scaled)
    monkeypatch.setattr(tokenizer_files, "_self_sufficient", lambda path, tokenizer: path.read_text())
    for to, message in (("timm", "timm model differs"), ("onnx", "tokenizer differs")):
        with pytest.raises(qp.UserError, match=message):
            qp.export(centred, to, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_an_export_overwrites_nothing(centred, cli):
    code, _, err = cli("export", centred, "--to", "timm", "--out", centred)
    assert code == 2
    assert "already holds something" in err


@contextmanager
def files_limited_to(size):
    """Writes then fail in every library as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("to", FORMAT_NAMES)
def test_a_full_disk_is_one_line_and_leaves_nothing(centred, moved, tmp_path, to):
    with files_limited_to(2000), pytest.raises(OSError) as caught:
        qp.export(centred, to, tmp_path / "out")
    assert str(caught.value) == f"cannot write {tmp_path / 'out'}: File too large"
    assert not any(tmp_path.iterdir())


def test_the_current_folder_is_filled_and_not_replaced(centred, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lost+found").mkdir()
    assert qp.export(centred, "timm", ".")["files"] == ["README.md", "config.json", "model.safetensors"]
    assert sorted(os.listdir()) == ["README.md", "config.json", "lost+found", "model.safetensors"]


def test_an_empty_folder_is_written_on_its_own_disk_and_survives_a_failure(tmp_path):
    with pytest.raises(ZeroDivisionError), atomic(tmp_path) as fresh:
        assert fresh.is_relative_to(tmp_path)  # a mount point's parent may be read-only, or too small
        fresh.mkdir()
        assert require_empty(tmp_path) == tmp_path  # as the next command finds it after a kill
        raise ZeroDivisionError
    with pytest.raises(qp.UserError, match="is a folder"), atomic(tmp_path) as fresh:
        fresh.write_text("a file")
    assert os.listdir(tmp_path) == []


def test_int8_says_what_it_lost_and_on_what(trained, scenes, tmp_path, monkeypatch):
    qp.export(trained, "onnx", tmp_path / "fp32")

    def write_again(self, model, folder):  # tracing is the slow part
        shutil.copytree(tmp_path / "fp32", folder, dirs_exist_ok=True)
        return 0.0

    monkeypatch.setattr(type(format_named("onnx")), "write", write_again)
    alone = shutil.copytree(trained.model, tmp_path / "alone")
    cases = [(trained, None, "the run's validation data"), (alone, None, "generated scenes")]
    for run, data, origin in [*cases, (alone, scenes / "val.csv", "val.csv")]:
        out = tmp_path / f"on {origin}"
        report = qp.export(run, "onnx", out, int8=True, data=data)["int8"]
        assert report["checked_on"] == origin
        assert f"to {report['mean_recall_int8']:.1f} on {origin}" in (out / "README.md").read_text()
    assert report["mean_recall_fp32"] == pytest.approx(qp.evaluate(trained, scenes / "val.csv")["mean_recall"])
    assert abs(report["recall_lost"]) < 3
    assert 0.99 < report["lowest_cosine"] < 1 - 1e-5

    matrices = [one for one in onnx.load(out / "text.onnx").graph.initializer if math.prod(one.dims) > 500]
    assert [one.name for one in matrices if one.data_type != onnx.TensorProto.INT8] == ["module.projection.weight"]
    session, pixels = onnxruntime.InferenceSession(out / "image.onnx"), onnx_pixels(out)["pixels"]
    assert_same(session.run(None, {"pixels": pixels})[0][:1], session.run(None, {"pixels": pixels[:1]})[0])


def test_int8_is_refused_where_recall_cannot_check_it(centred, tmp_path):
    for run, to, message in [(centred, "timm", "for --to onnx"), (STORED / "detection/model", "onnx", "recall")]:
        with pytest.raises(qp.UserError, match=message):
            qp.export(run, to, tmp_path, int8=True)
