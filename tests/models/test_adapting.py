"""Adapting small models to generated scenes."""

import csv
import random
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import queuepretrain as qp
from queuepretrain.errors import TrainingInterrupted
from queuepretrain.generated.scenes import COLOURS, random_scenes, write_captioned
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.runs.adapting import maps
from queuepretrain.runs.adapting.calibration import calibrated
from queuepretrain.runs.adapting.choice import Merit
from queuepretrain.runs.adapting.module import AdaptModule
from queuepretrain.training.frozen.cache import FeatureFile, make_room
from queuepretrain.training.run import Run
from queuepretrain.training.teacher import encoders
from queuepretrain.training.terms.teacher import TeacherTerm


def write_recoloured(table, count, seed):
    """Captions that call each colour by another's name, which a model of ordinary scenes has yet to learn."""
    write_captioned(table, random_scenes(count, seed, (32, 32), most_things=1))
    renamed = dict(zip(COLOURS, reversed(COLOURS), strict=True))
    table.write_text(re.sub("|".join(COLOURS), lambda found: renamed[found[0]], table.read_text()))
    return str(table)


@pytest.fixture(scope="module")
def settings(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapting")
    loop = {"steps": 40, "lr": 1e-3, "accelerator": "cpu", "precision": "fp32", "checkpoint_every": 10}
    return {
        "init": str(trained.path),
        "data.train": write_recoloured(folder / "train.csv", 300, 2),
        "data.val": write_recoloured(folder / "val.csv", 60, 5),
        "loss.temperature": 0.1,
        "adapt.blocks": 1,
        **{f"train.{key}": value for key, value in loop.items()},
    }


@pytest.fixture(scope="module")
def adapted(settings, tmp_path_factory):
    return qp.pretrain("adapt", **settings, out=tmp_path_factory.mktemp("adapted"))


@pytest.fixture
def strong_maps(monkeypatch):
    """The rate suits vectors of hundreds of numbers, and moves these of 16 too little to show a gain."""
    monkeypatch.setattr(maps, "RATE", 0.05)


def weights(run):
    return load_file(run.model / "model.safetensors")


def changed_names(run, init):
    before = weights(Run(Path(init)))
    return {name for name, tensor in weights(run).items() if not torch.equal(tensor, before[name])}


def test_it_reports_the_true_scores_before_and_after(adapted, settings):
    before, after = (qp.evaluate(model, settings["data.val"])["mean_recall"] for model in (settings["init"], adapted))
    first = adapted.history()[0]
    assert (first["step"], first["val/mean_recall"]) == (0, pytest.approx(before, abs=0.6))
    assert adapted.metrics["mean_recall_before"] == pytest.approx(before, abs=0.6)
    assert adapted.metrics["mean_recall"] == pytest.approx(after, abs=0.6)
    assert after > before + 10


def test_only_the_upper_blocks_change_and_the_rest_is_stored_once(adapted, settings):
    changed = changed_names(adapted, settings["init"])
    assert {
        "image.backbone.blocks.1.mlp.fc1.weight",
        "text.backbone.encoder.layer.1.intermediate.dense.weight",
    } <= changed
    assert not [name for name in changed if ".0." in name or "embed" in name]
    stored = torch.load(adapted.checkpoints / "last.ckpt", weights_only=True)["state_dict"]
    assert "encoder.image.backbone.blocks.0.mlp.fc1.weight" not in stored


def test_the_validation_set_decides_nothing(adapted, settings, tmp_path):
    write_captioned(tmp_path / "val.csv", random_scenes(20, 9, (32, 32), most_things=1))
    other = qp.pretrain("adapt", **settings | {"data.val": str(tmp_path / "val.csv")}, out=tmp_path / "run")
    torch.testing.assert_close(weights(other), weights(adapted), rtol=0, atol=0)


def test_training_from_the_cache_gives_what_the_whole_towers_give(adapted, settings, tmp_path):
    uncached = qp.pretrain("adapt", **settings, cache={"gb": 0}, out=tmp_path)
    texts = ["a red square", "a blue circle at the top"]
    cosines = (qp.load(uncached).encode_texts(texts) * qp.load(adapted).encode_texts(texts)).sum(1)
    assert cosines.min() > 0.995


def test_a_later_run_encodes_only_the_images_that_changed(adapted, settings, tmp_path, monkeypatch):
    source = adapted.started_with()["settings"]["data.train"]
    copy = shutil.copytree(source.removesuffix("train.csv"), tmp_path / "moved")
    with (copy / "train.csv").open() as file:
        first = next(csv.DictReader(file))["image"]
    Image.new("RGB", (32, 32), "olive").save(copy / first)
    encoded, below = [], ImageTower.states_below

    def counted(tower, blocks, pixels):
        encoded.append(len(pixels) * blocks)
        return below(tower, blocks, pixels)

    monkeypatch.setattr(ImageTower, "states_below", counted)
    qp.pretrain("adapt", **settings | {"data.train": str(copy / "train.csv"), "train.steps": 1}, out=tmp_path / "run")
    assert sum(encoded) == 1


def test_a_run_of_the_maps_alone_shares_the_cache(adapted, settings, strong_maps, tmp_path, monkeypatch):
    monkeypatch.delattr(ImageTower, "pooled")
    run = qp.pretrain("adapt", **settings | {"adapt.blocks": 0}, out=tmp_path)
    changed = changed_names(run, settings["init"])
    assert changed == {"image.projection.weight", "text.projection.weight"}


def test_as_a_teacher_it_goes_on_from_its_cached_states(adapted, settings, small, tmp_path, monkeypatch):
    batches, forward = [], TeacherTerm.forward
    monkeypatch.setattr(TeacherTerm, "forward", lambda *given: batches.append(given[-1]) or forward(*given))
    taught = small | {"teacher.model": adapted.path, "data.train": settings["data.train"], "train.steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(encoders, "pooled_batches", lambda tower, reader, items, _: pytest.fail("ran") if items else [])
        qp.pretrain("micro", **taught, out=tmp_path)
    with torch.no_grad():
        expected = qp.load(adapted).image_tower(batches[0]["pixels"])
    torch.testing.assert_close(batches[0]["teacher_images"], expected, atol=5e-3, rtol=0)


def test_the_guard_keeps_other_texts_in_place(settings, strong_maps, tmp_path):
    texts = ["a dog on the beach", "rusty tractor", "two owls near a lamp"]
    start = qp.load(settings["init"]).encode_texts(texts)

    def moved(guard):
        maps_alone = {"adapt.blocks": 0, "adapt.guard": guard, "train.steps": 1}
        run = qp.pretrain("adapt", **settings | maps_alone, out=tmp_path / str(guard))
        assert run.metrics["mean_recall"] > run.metrics["mean_recall_before"]
        return (qp.load(run).encode_texts(texts) - start).norm()

    assert moved(1) < 0.8 * moved(0)


def test_shuffled_captions_leave_the_start_as_it_was(adapted, settings, tmp_path, monkeypatch):
    # On such a slice all models are at chance, so the start may trail by luck. Here it is made to.
    begin = AdaptModule.begin

    def unlucky(module, data):
        begin(module, data)
        module._start_merit = Merit(*(torch.zeros_like(side) for side in module._start_merit))

    monkeypatch.setattr(AdaptModule, "begin", unlucky)
    scenes = random_scenes(200, 3, (32, 32), most_things=1)
    write_captioned(tmp_path / "train.csv", scenes)
    with (tmp_path / "train.csv").open() as file:
        header, *rows = csv.reader(file)
    captions = random.Random(0).sample([row[1] for row in rows], len(rows))
    with (tmp_path / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header[:2], *zip((row[0] for row in rows), captions, strict=True)])
    shuffled = {"init": str(adapted.path), "data.train": str(tmp_path / "train.csv")}
    run = qp.pretrain("adapt", **settings | shuffled, out=tmp_path / "run")
    assert not changed_names(run, adapted)
    assert run.metrics["mean_recall"] == run.metrics["mean_recall_before"]
    assert qp.load(run).temperature == qp.load(adapted).temperature


@pytest.mark.parametrize("more", [{}, {"adapt.lora_rank": 2}])
def test_a_stopped_run_resumes_exactly(settings, more, tmp_path, monkeypatch):
    unbroken = qp.pretrain("adapt", **settings | more, out=tmp_path / "unbroken")
    step = AdaptModule.training_step

    def signalled(module, batch, index):
        if module.global_step == 14:
            signal.raise_signal(signal.SIGTERM)
        return step(module, batch, index)

    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(AdaptModule, "training_step", signalled)
        qp.pretrain("adapt", **settings | more, out=tmp_path / "broken")
    resumed = qp.pretrain("adapt", **settings | more, out=tmp_path / "broken")
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert resumed.metrics == unbroken.metrics
    assert [line["step"] for line in resumed.history()] == [line["step"] for line in unbroken.history()]


def test_lora_changes_a_layer_by_its_rank(trained, settings, tmp_path):
    run = qp.pretrain("adapt", **settings, adapt={"lora_rank": 2}, out=tmp_path)
    before = weights(trained)["image.backbone.blocks.1.mlp.fc1.weight"]
    change = weights(run)["image.backbone.blocks.1.mlp.fc1.weight"] - before
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == 2


@pytest.mark.parametrize(
    ("more", "moved", "still"),
    [
        ({"adapt.blocks": "all"}, "image.backbone.patch_embed.proj.weight", "center"),
        ({"image.freeze": "all"}, "text.backbone.encoder.layer.1.intermediate.dense.weight", "image.backbone"),
        ({"image.flip": True}, "image.backbone.blocks.1.mlp.fc1.weight", "blocks.0"),
    ],
)
def test_what_trains_is_one_setting_away(settings, more, moved, still, tmp_path):
    changed = changed_names(qp.pretrain("adapt", **settings | more, out=tmp_path), settings["init"])
    assert moved in changed
    assert not [name for name in changed if still in name]


@pytest.mark.parametrize("kind", ["transformers_clip", "transformers_siglip"])
def test_a_published_models_cached_states_give_its_own_scores(published, settings, kind, tmp_path):
    run = qp.pretrain("adapt", **settings | {"init": str(published / kind), "train.steps": 2}, out=tmp_path)
    untouched = qp.evaluate(published / kind, settings["data.val"])["mean_recall"]
    assert run.metrics["mean_recall_before"] == pytest.approx(untouched, abs=0.6)


def test_an_unreadable_image_is_skipped(settings, tmp_path, caplog):
    write_captioned(tmp_path / "train.csv", random_scenes(60, 4, (32, 32), most_things=1))
    broken = sorted(tmp_path.rglob("*.png"))[0]
    broken.write_bytes(broken.read_bytes()[:60])
    run = qp.pretrain("adapt", **settings | {"data.train": str(tmp_path / "train.csv")}, out=tmp_path / "run")
    assert broken.name in caplog.text
    assert all(tensor.isfinite().all() for tensor in weights(run).values())


def test_a_finished_run_says_how_to_go_on(adapted, settings):
    with pytest.raises(qp.UserError, match=f"add init={adapted.path} and choose another out"):
        qp.pretrain("adapt", **settings | {"train.steps": 80}, out=adapted.path)


def test_too_few_images_are_refused(settings, tmp_path):
    write_captioned(tmp_path / "train.csv", random_scenes(6, 4, (32, 32), most_things=1))
    with pytest.raises(qp.UserError, match="at least 10 different images"):
        qp.pretrain("adapt", **settings | {"data.train": str(tmp_path / "train.csv")}, out=tmp_path / "run")


def test_noise_is_seldom_taken_for_a_gain():
    rows = torch.arange(40).repeat(2, 1).T
    images = torch.randn(40, 8)

    def merit(noise):
        texts = images + noise * torch.randn_like(images)
        return Merit.of(*(torch.nn.functional.normalize(side) for side in (images, texts)), rows)

    assert sum(merit(1).is_surely_above(merit(1)) for _ in range(200)) <= 4
    assert merit(0.2).is_surely_above(merit(1.5))


def test_calibration_finds_the_temperature_that_drew_the_pairs():
    images, texts = (torch.nn.functional.normalize(torch.randn(count, 16)) for count in (1000, 50))
    drawn = torch.multinomial((images @ texts.T / 0.1).softmax(1), 1)[:, 0]
    temperature, bias = calibrated(images, texts, torch.stack([torch.arange(1000), drawn], 1), has_bias=True)
    assert temperature == pytest.approx(0.1, rel=0.15)
    assert (images @ texts.T / temperature + bias).sigmoid().sum() == pytest.approx(1000, rel=0.02)


def test_the_cache_drops_the_files_used_longest_ago(tmp_path):
    files = [FeatureFile(tmp_path, name, 1000, np.float32) for name in ("old", "newer", "ours")]
    for file in files:
        file.put([b"key"], [np.ones((100, 1000))])
    size = files[0].path.stat().st_size
    make_room(files[2:], added=size, budget=3 * size)
    assert [file.path.exists() for file in files] == [False, True, True]
    make_room(files[2:], added=size, budget=size + 1)
    assert not files[2].has([b"key"])[0]
