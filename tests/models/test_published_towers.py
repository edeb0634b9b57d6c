"""transformers' image models and sentence-transformers' text models as towers, against those libraries."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from published_models import BLOCKS, TEXTS, VISION, scrambled
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from torch.testing import assert_close

import queuepretrain as qp
from queuepretrain.config.pretraining import ImageConfig, PretrainConfig, TextConfig
from queuepretrain.data.images import load_pixels
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.folder import save_model
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import TextTower
from queuepretrain.training.pairs.encoders import tokenizer_of

DINO = {**VISION, "image_size": 56, "mlp_ratio": 2}  # its positions are resampled
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": 32}
IMAGE_MODELS = {
    "vit": ("ViTModel", "ViT", VISION, "ViT", {"size": 32}),
    "deit": ("DeiTForImageClassificationWithTeacher", "DeiT", VISION, "DeiT", {"size": 37, "crop_size": 32}),
    "dinov2": ("Dinov2Model", "Dinov2", DINO, "Bit", CROPPED),
    "registers": ("Dinov2WithRegistersModel", "Dinov2WithRegisters", DINO, "Bit", CROPPED),
}


def write_image_model(kind, folder):
    model_class, family, settings, processor_family, preparing = IMAGE_MODELS[kind]
    model = scrambled(getattr(transformers, model_class)(getattr(transformers, f"{family}Config")(**settings)))
    processor = getattr(transformers, f"{processor_family}ImageProcessor")(**preparing)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.base_model, processor


def write_sentence_model(scenes, folder, pooling, **prompts):
    architecture = transformers.AutoConfig.from_pretrained(scenes / "text", **BLOCKS)
    scrambled(transformers.AutoModel.from_config(architecture)).save_pretrained(folder / "plain")
    transformers.AutoTokenizer.from_pretrained(scenes / "text").save_pretrained(folder / "plain")
    modules = [Transformer(str(folder / "plain"), max_seq_length=20), Pooling(32, pooling)]
    model = SentenceTransformer(modules=modules, prompts=prompts)
    model.save(str(folder / "sentence"), create_model_card=False)
    return model


@pytest.mark.parametrize("kind", IMAGE_MODELS)
def test_an_image_model_gives_its_class_token(photos, tmp_path, kind):
    model, processor = write_image_model(kind, tmp_path)
    tower = ImageTower.from_config(ImageConfig(model=str(tmp_path), size=32), 8).eval()
    pixels = np.stack([load_pixels(path, tower.size, tower.preprocessing) for path in photos])
    theirs = model(**processor([Image.open(path) for path in photos], return_tensors="pt")).last_hidden_state[:, 0]
    assert_close(tower.pooled(torch.from_numpy(pixels)), theirs, atol=5e-4, rtol=0)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_a_sentence_model_keeps_its_pooling_and_its_prefix(scenes, tmp_path, pooling):
    model = write_sentence_model(scenes, tmp_path, pooling, query="red green ", document="blue ")
    config = PretrainConfig(text={"model": str(tmp_path / "sentence"), "max_tokens": 20})
    tower = TextTower.from_config(config.text, 8).eval()
    ours = tower.pooled(*tokenizer_of(config, 20)(TEXTS))
    assert_close(ours, model.encode_query(TEXTS, convert_to_tensor=True), atol=2e-5, rtol=0)


def test_a_pooling_that_we_lack_is_refused(scenes, tmp_path):
    write_sentence_model(scenes, tmp_path, "weightedmean")
    with pytest.raises(qp.UserError, match="weightedmean"):
        TextTower.from_config(TextConfig(model=str(tmp_path / "sentence")), 8)


@pytest.mark.parametrize("setting", ["text.model", "image.model", "init"])
def test_a_folders_own_code_never_runs_even_if_the_user_would_say_yes(scenes, small, tmp_path, monkeypatch, setting):
    folder = shutil.copytree(scenes / "text", tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(qp.UserError):
        qp.pretrain("micro", **small | {setting: str(folder)}, out=tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_such_towers_are_saved_whole_and_export_with_their_habits(scenes, photos, tmp_path):
    write_image_model("dinov2", tmp_path / "image")
    write_sentence_model(scenes, tmp_path, "cls", query="red green ")
    towers = {"image": {"model": str(tmp_path / "image"), "size": 32}, "text": {"model": str(tmp_path / "sentence")}}
    config = PretrainConfig(embed_dim=8, **towers)
    encoder = DualEncoder.from_config(config)
    save_model(tmp_path / "model", encoder, encoder.description, tokenizer_of(config, encoder.text.max_tokens).files())
    assert json.loads((tmp_path / "model/model.json").read_text())["format_version"] == 2
    for to in ("sentence_transformers", "transformers", "timm"):
        qp.export(tmp_path / "model", to, tmp_path / to)
    ours, theirs = qp.load(tmp_path / "model"), SentenceTransformer(str(tmp_path / "sentence_transformers"))
    images = [Image.open(path) for path in photos]
    assert_close(theirs.encode(images, convert_to_tensor=True), ours.encode_images(photos), atol=1e-4, rtol=0)
    assert_close(theirs.encode(TEXTS, convert_to_tensor=True), ours.encode_texts(TEXTS), atol=1e-4, rtol=0)
    with pytest.raises(qp.UserError, match="cannot crop"):
        qp.export(tmp_path / "model", "open_clip", tmp_path / "open_clip")


def test_a_model_that_needs_nothing_new_stays_at_format_1(trained):
    assert json.loads((trained.model / "model.json").read_text())["format_version"] == 1
