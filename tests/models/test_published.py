"""Published CLIPs and SigLIPs, against their own libraries."""

import json
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from annotated_scenes import write_classes
from click_logs import write_log
from huggingface_hub import constants, errors
from PIL import Image
from published_models import TEXTS, WRITERS, library_outputs
from torch.testing import assert_close

import queuepretrain as qp
from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.config.preprocessing import Preprocessing
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.images import load_pixels
from queuepretrain.formats.choice import starting_encoder
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.fast.switch import PLAIN_VARIABLE
from queuepretrain.models.folder import ModelFolder, SkipRandomFills, save_model

CLOSE = {"atol": 2e-5, "rtol": 0}
FAMILIES = ["open_clip_clip", "transformers_siglip"]


@pytest.mark.parametrize("plain", ["0", "1"])
@pytest.mark.parametrize("kind", WRITERS)
def test_vectors_and_logits_are_the_librarys(published, photos, monkeypatch, kind, plain):
    monkeypatch.setenv(PLAIN_VARIABLE, plain)
    model = qp.load(published / kind)
    images, texts = model.encode_images(photos), model.encode_texts(TEXTS)
    # transformers leaves lower-casing for SigLIP 2 to its caller.
    theirs = library_outputs(published / kind, photos, [text.lower() for text in TEXTS])
    assert_close((images, texts), theirs[:2], **CLOSE)
    assert_close(images @ texts.T / model.temperature + (model.description.bias or 0), theirs[2], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_run_from_it_is_a_whole_folder_of_format_2(published, photos, small, tmp_path, kind):
    source = shutil.copytree(published / kind, tmp_path / "source")
    data = {key: value for key, value in small.items() if key.startswith(("data.", "train."))}
    run = qp.pretrain("micro", init=source, **data | {"train.steps": 2, "train.lr": 1e-12}, out=tmp_path / "run")
    shutil.rmtree(source)
    before, after = qp.load(published / kind), qp.load(run)
    assert json.loads((run.model / "model.json").read_text())["format_version"] == 2
    assert_close(after.encode_images(photos), before.encode_images(photos), atol=2e-2, rtol=0)
    assert after.tokenizer(TEXTS).tokens.tolist() == before.tokenizer(TEXTS).tokens.tolist()


@pytest.mark.parametrize("kind", [*FAMILIES, "roberta"])
def test_a_split_tower_gives_the_whole_towers_features_and_gradients(published, request, kind):
    model = qp.load(request.getfixturevalue("trained") if kind == "roberta" else published / kind)
    batch, pixels = model.tokenizer(TEXTS), torch.randint(256, (2, 3, 32, 32))
    for tower, inputs, mask in ((model.image_tower, [pixels], None), (model.text_tower, batch, batch.mask)):
        assert tower.can_split
        top = tower.layers()[-1]
        plain = tower.pooled(*inputs[:2])  # without `places`, a text runs through transformers' own forward pass
        direction = torch.randn_like(plain)
        expected = torch.autograd.grad(plain, top, direction)
        for blocks in range(3):
            states = tower.states_below(blocks, *inputs).detach()
            pooled = tower.pooled_from(blocks, states if mask is None else states * mask[..., None], mask)
            assert_close(pooled, plain, **CLOSE)
            if blocks < 2:
                assert_close(torch.autograd.grad(pooled, top, direction), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_freezing_leaves_the_upper_block_and_what_follows_it(published, kind):
    towers = {"image": {"size": 32, "freeze": 1}, "text": {"freeze": 1}}
    encoder = DualEncoder.from_config(PretrainConfig(init=published / kind, **towers))
    trained = {name.rpartition(".")[0] for name, p in encoder.named_parameters() if p.requires_grad}
    outside = {name.replace(".backbone", "") for name in trained if ".1." not in name and "attn_pool" not in name}
    own = {"image.projection"} if kind == "open_clip_clip" else {"text.head"}
    assert outside == {"image.norm", "text.final_layer_norm", "text.projection"} | own
    assert encoder.is_aligned
    assert encoder.text.word_table.sparse


def cache_as(name, folder, cache):
    repository = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)


def test_hub_names_open_from_the_cache_and_are_remembered(published, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = ModelFolder(published / "open_clip_clip")
    encoder = folder.restore(lambda: DualEncoder.from_description(folder.description))
    save_model(tmp_path / "own", encoder, folder.description, folder.tokenizer_files())
    cache_as("maker/clip", published / "open_clip_clip", tmp_path)
    cache_as("maker/own", tmp_path / "own", tmp_path)
    assert qp.load("maker/clip").description.text.base == "maker/clip"
    for name in ("maker/clip", "maker/own", "hf-hub:maker/clip"):
        assert_close(qp.load(name).encode_images(photos), qp.load(folder.path).encode_images(photos))
        assert_close(starting_encoder(name, EncoderConfig()).backbone.state_dict(), encoder.image.backbone.state_dict())
    with pytest.raises(qp.UserError, match="no such folder, and the hub"):
        qp.load("maker/typo")
    with pytest.raises(qp.UserError, match="own/typo: no model there"):  # a path, since `own` is a folder
        qp.load("own/typo")


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_verb_takes_a_hub_name(published, scenes, photos, cli, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    cache_as("maker/model", published / kind, tmp_path)
    pairs, loop = scenes / "val.csv", ["init=maker/model", "train.steps=2", "train.batch_size=8"]
    classes, log = write_classes(tmp_path / "classes", 8, 0), write_log(scenes, tmp_path / "log.csv", words=True)
    for words in (
        ["evaluate", "maker/model", pairs],
        ["embed", "maker/model", pairs, "--out", "vectors.npz"],
        ["search", "maker/model", "vectors.npz", "--text", "a red square"],
        ["predict", "maker/model", photos[0], "--labels", "cat", "dog"],
        ["finetune", "task=classification", *loop, f"data.train={classes}", "out=tuned"],
        ["pretrain", "clicks_micro", *loop, f"data.train={log}", "out=clicked"],
    ):
        code, _, errors = cli(*words)
        assert code == 0, (words, errors)
    assert qp.load("clicked").description.image.preprocessing == qp.load("maker/model").description.image.preprocessing
    for run in ("tuned", "clicked"):
        qp.export(run, "timm", f"{run}_timm")
        assert "base_model:\n- maker/model\n" in (tmp_path / f"{run}_timm/README.md").read_text()


@pytest.mark.parametrize("kind", WRITERS)
def test_a_hub_name_downloads_through_a_mirror_that_answers_a_plain_404(published, tmp_path, monkeypatch, kind):
    mirrored = shutil.copytree(published / kind, tmp_path / "mirrored")
    (mirrored / "modeling.py").touch()
    (mirrored / "pytorch_model.bin").touch()
    (tmp_path / "snapshot").mkdir()

    def probe(url, timeout):
        if not (mirrored / url.rpartition("/")[2]).exists():
            raise errors.HfHubHTTPError("Not Found", response=Mock(status_code=404, headers={}))

    def download(name, file):
        return shutil.copy(mirrored / file, tmp_path / "snapshot")

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", probe)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_close(qp.load("maker/cold").encode_texts(TEXTS), qp.load(mirrored).encode_texts(TEXTS))
    assert not {path.suffix for path in (tmp_path / "snapshot").iterdir()} & {".py", ".bin"}


@pytest.mark.parametrize("bound", [2, 0.1])  # torch has a way of drawing for wide bounds, and one for narrow ones
def test_skipped_fills_end_whatever_the_memory_held(bound):
    with SkipRandomFills():
        weights = torch.nn.init.trunc_normal_(torch.full((64,), 1e9), a=-bound, b=bound)
    assert weights.abs().max() <= bound


@pytest.mark.parametrize(
    ("kind", "file", "old", "new", "message"),
    [
        ("transformers_siglip", "config.json", '"siglip"', '"siglip2"', "NaFlex"),
        ("transformers_clip", "config.json", '"clip"', '"blip"', "a blip model"),
        ("transformers_clip", "config.json", '"num_hidden_layers": 2', '"num_hidden_layers": 3', "weights lack"),
        ("transformers_clip", "config.json", '"intermediate_size": 48', '"intermediate_size": 8', "do not fit"),
        ("transformers_clip", "config.json", "{", "[", "damaged"),
        ("open_clip_clip", "open_clip_config.json", '16, "layers": 2', '16, "layers": [1, 1, 1, 1]', "ResNet"),
        ("open_clip_clip", "open_clip_config.json", '"patch_size"', '"qk_norm": true, "patch_size"', "qk_norm"),
        ("open_clip_clip", "open_clip_config.json", "{}", '{"resize_mode": "longest"}', "longest"),
        ("open_clip_siglip", "open_clip_config.json", '"last"', '"first"', "neither CLIP's nor SigLIP's"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(published, photos, tmp_path, kind, file, old, new, message):
    folder = shutil.copytree(published / kind, tmp_path / kind)
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(qp.UserError, match=message):
        qp.load(folder).encode_images(photos)


def test_pickled_weights_are_refused(published, tmp_path):
    folder = shutil.copytree(published / "transformers_clip", tmp_path / "clip")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(qp.UserError, match="only pickled weights"):
        qp.load(folder)


def test_coca_refuses_a_clip_and_says_what_works(published, small, tmp_path):
    data = {key: value for key, value in small.items() if key.startswith(("data.", "train."))}
    with pytest.raises(qp.UserError, match=r"name it as image\.model"):
        qp.pretrain("coca_micro", init=published / "open_clip_clip", **data, out=tmp_path)


def test_a_thin_strip_is_cropped_without_being_enlarged_whole():
    strip = Image.new("RGB", (2_000_000, 1), "red")
    strip.paste("blue", (999_990, 0, 1_000_010, 1))
    pixels = load_pixels(strip, (224, 224), Preprocessing(keeps_aspect=True))
    assert pixels.mean((1, 2)).tolist() == [0, 0, 255]
