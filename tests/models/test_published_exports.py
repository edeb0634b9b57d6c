"""An adapted CLIP or SigLIP goes back to the libraries with what it learned, and returns from there."""

import json

import onnxruntime
import pytest
import torch
import transformers
import yaml
from PIL import Image
from published_models import TEXTS, WRITERS, library_outputs
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close

import queuepretrain as qp
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.formats import onnx
from queuepretrain.generated.scenes import random_scenes, write_captioned
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.folder import ModelFolder, save_model

CLOSE = {"atol": 1e-4, "rtol": 0}
# For another library's resizer, which rounds some pixels the other way.
NEAR = {"atol": 5e-3, "rtol": 0}


@pytest.fixture(scope="module")
def adapted(published, tmp_path_factory):
    """Each model with a new centre, and with everything that may train moved."""
    folder = tmp_path_factory.mktemp("adapted")
    torch.manual_seed(0)
    for kind in WRITERS:
        settings = {"image": {"size": 32, "freeze": 1}, "text": {"max_tokens": 30, "freeze": 1}}
        encoder = DualEncoder.from_config(PretrainConfig(init=published / kind, **settings))
        centres = [encoder.image.projection.center, encoder.text.projection.center]
        for tensor in [parameter.data for parameter in encoder.parameters() if parameter.requires_grad] + centres:
            tensor.add_(torch.randn_like(tensor) * 0.05)
        described = encoder.description
        bases = {side: getattr(described, side).changed(base=f"maker/{kind}") for side in ("image", "text")}
        described = described.changed(temperature=0.05, bias=-3.0 if "siglip" in kind else None, **bases)
        save_model(folder / kind, encoder, described, ModelFolder(published / kind).tokenizer_files())
    return folder


@pytest.mark.parametrize("to", ["transformers", "open_clip"])
@pytest.mark.parametrize("kind", WRITERS)
def test_an_adapted_model_gives_our_vectors_in_either_library_and_loads_back(adapted, photos, tmp_path, kind, to):
    qp.export(adapted / kind, to, tmp_path)
    at_home = kind.startswith(to)
    photos = photos if at_home else photos[2:]  # the libraries agree on a crop whose margins are equal
    texts = TEXTS[::2] if kind.startswith("transformers") and not at_home else TEXTS  # open_clip repairs every text
    ours, back = qp.load(adapted / kind), qp.load(tmp_path)
    images, sentences, logits = library_outputs(tmp_path, photos, texts)
    assert_close(images, ours.encode_images(photos), **(CLOSE if at_home else NEAR))
    assert_close(sentences, ours.encode_texts(texts), **CLOSE)
    assert_close(logits, images @ sentences.T / 0.05 + (ours.description.bias or 0), **NEAR)
    assert_close(back.encode_images(photos), images, **CLOSE)
    assert_close(back.encode_texts(texts), sentences, **CLOSE)
    assert next(yaml.safe_load_all((tmp_path / "README.md").read_text()))["base_model"] == [f"maker/{kind}"]
    if to == "transformers":
        expected = "SiglipModel" if "siglip" in kind else "CLIPModel"
        assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [expected]


@pytest.mark.parametrize("kind", WRITERS)
def test_sentence_transformers_gives_our_vectors(adapted, photos, tmp_path, kind):
    qp.export(adapted / kind, "sentence_transformers", tmp_path)
    ours, theirs = qp.load(adapted / kind), SentenceTransformer(str(tmp_path))
    images = theirs.encode_document([Image.open(path) for path in photos], convert_to_tensor=True)
    assert_close(images, ours.encode_images(photos), **(NEAR if kind == "open_clip_siglip" else CLOSE))
    assert_close(theirs.encode_query(TEXTS, convert_to_tensor=True), ours.encode_texts(TEXTS), **CLOSE)
    assert_close(theirs.encode(TEXTS[:1], convert_to_tensor=True), ours.encode_texts(TEXTS[:1]), **CLOSE)


def test_what_adapt_learns_fits_a_plain_siglip(published, photos, tmp_path):
    """Of the two families it has the less room: no layer could take a map of its image features."""
    kind = "transformers_siglip"
    write_captioned(tmp_path / "pairs.csv", random_scenes(500, 0, (32, 32), most_things=1))  # enough to show a gain
    settings = {"adapt": {"blocks": "all"}, "train": {"steps": 60, "lr": 1e-3, "precision": "fp32"}}
    settings["data.train"] = tmp_path / "pairs.csv"
    run = qp.pretrain("adapt", init=published / kind, **settings, out=tmp_path / "run")
    qp.export(run, "transformers", tmp_path / "plain")
    images, texts, logits = library_outputs(tmp_path / "plain", photos, TEXTS)
    ours, described = qp.load(run), ModelFolder(run).description
    assert described.bias != ModelFolder(published / kind).description.bias
    assert_close(logits, images @ texts.T / described.temperature + described.bias, atol=1e-3, rtol=0)
    assert (texts - qp.load(published / kind).encode_texts(TEXTS)).abs().max() > 0.05
    assert_close((images, texts), (ours.encode_images(photos), ours.encode_texts(TEXTS)), **CLOSE)


@pytest.mark.parametrize("kind", ["open_clip_clip", "transformers_siglip"])
def test_onnx_takes_texts_of_any_length(adapted, tmp_path, monkeypatch, kind):
    write_graph = onnx._write_graph

    def text_only(module, pixels, *rest):  # tracing is slow, and the image tower is a ViT like any other
        return 0.0 if pixels else write_graph(module, pixels, *rest)

    if kind == "open_clip_clip":
        monkeypatch.setattr(onnx, "_write_graph", text_only)
    qp.export(adapted / kind, "onnx", tmp_path)
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), qp.load(adapted / kind)
    session = onnxruntime.InferenceSession(tmp_path / "text.onnx")
    for texts in (TEXTS, TEXTS[:1]):
        (vectors,) = session.run(None, dict(tokenizer(texts, padding=True, return_tensors="np")))
        assert_close(torch.from_numpy(vectors), ours.encode_texts(texts), **CLOSE)


@pytest.mark.parametrize("to", ["model", "timm"])
def test_a_published_model_exports_untouched(published, photos, tmp_path, to):
    qp.export(published / "open_clip_clip", to, tmp_path)
    if to == "model":
        assert_close(
            qp.load(tmp_path).encode_images(photos), library_outputs(published / "open_clip_clip", photos, TEXTS)[0]
        )
    else:
        assert json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]["crop_mode"] == "center"
