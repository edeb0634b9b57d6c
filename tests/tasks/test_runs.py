"""What a fine-tuning run holds out, records and refuses, and what `predict --draw` may replace."""

import csv
import json
import logging
import shutil
from pathlib import Path

import annotated_layouts as layouts
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml
from annotated_layouts import random_set, save, write
from annotated_scenes import write_masks
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import queuepretrain as qp
from queuepretrain.data.images import ORIENTATION_TAG
from queuepretrain.metrics.boxes import BoxScorer, TrueBoxes
from queuepretrain.tasks.splits import read_annotated_splits

SMALL_VIT = {"depth": 1, "embed_dim": 8, "num_heads": 2, "patch_size": 8}
QUICK = {"train.steps": 1, "train.accelerator": "cpu", "train.precision": "fp32", "image.size": 32}
RANDOM = QUICK | {"init": "random", "image.options": SMALL_VIT}


def noise_classes(folder, seeds):
    for seed in seeds:
        pixels = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
        save(folder / "ab"[seed % 2] / f"{seed}.png", pixels)
    return folder


def splits_of(data, task="classification", init="random", **settings):
    return read_annotated_splits(qp.finetune_config(task=task, init=init, data={"train": data}, **settings))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    data = noise_classes(folder / "data", range(60))
    return qp.finetune(task="classification", data={"train": data}, out=folder / "run", **RANDOM), data


def test_what_is_held_out_follows_content_and_not_names(tmp_path):
    data = noise_classes(tmp_path / "a", range(60))
    before = {Path(image).read_bytes() for image in splits_of(data).val.images}
    for file in list(data.rglob("*.png")):
        file.rename(file.with_stem(f"x{file.stem[::-1]}"))
    assert len(before) == 6
    assert {Path(image).read_bytes() for image in splits_of(data).val.images} == before


def test_nothing_that_init_or_its_init_trained_on_is_held_out(classifier, tmp_path):
    first, data = classifier
    trained = {image.rpartition("/")[2] for image in splits_of(data).train.images}
    other = {"train": noise_classes(tmp_path / "other", range(100, 104))}
    second = qp.finetune(task="classification", init=first, data=other, out=tmp_path / "run", **QUICK)
    grown = noise_classes(tmp_path / "grown", range(90))
    for init in (first, second.model):
        held = splits_of(grown, init=init, **{"data.holdout": 0.3}).val.images
        assert len(held) == 27
        assert trained.isdisjoint(image.rpartition("/")[2] for image in held)


def test_other_photos_or_swapped_folders_are_other_data(classifier, tmp_path):
    run, data = classifier
    moved = shutil.copytree(data, tmp_path / "moved")
    again = {"task": "classification", "out": run.path, **RANDOM}
    assert qp.finetune(data={"train": moved}, **again).metrics == run.metrics
    for old, new in ("ac", "ba", "cb"):
        (moved / old).rename(moved / new)
    for other in (moved, noise_classes(tmp_path / "other", range(200, 260))):
        with pytest.raises(qp.UserError, match="other data"):
            qp.finetune(data={"train": other}, **again)


def test_a_stopped_run_of_format_1_keeps_the_split_that_it_made_of_all_parts(tmp_path):
    for row in range(24):
        part = "training" if row < 16 else "validation"
        save(tmp_path / f"set/images/{part}/{row:02}.png", np.full((32, 32), row, np.uint8))
        write(tmp_path / f"set/labels/{part}/{row:02}.txt", f"{row} .5 .5 .25 .25")
    digest = "afa0b54cb94351f27356e5155e1eebf782c71ef41335f83dfd8bbe3f566bc81a"  # as that version gave it
    write(tmp_path / "run/run.json", json.dumps({"settings": {}, "data": digest}))
    write(tmp_path / "run/checkpoints/last.ckpt")
    splits = splits_of(tmp_path / "set", "detection", out=tmp_path / "run")
    assert (splits.digest(), [Path(image).stem for image in splits.val.images]) == (digest, ["12", "22"])
    write(tmp_path / "set/labels/training/00.txt", "1 .5 .5 .25 .25")
    with pytest.raises(qp.UserError, match="other data"):
        splits_of(tmp_path / "set", "detection", out=tmp_path / "run")


def test_a_run_says_what_it_read_and_validates_on_the_sets_own_part(tmp_path, caplog):
    parts = random_set(2)
    data = {"train": layouts.yolo_from_roboflow(tmp_path / "set", parts)[0]}
    with caplog.at_level(logging.INFO):
        run = qp.finetune(task="detection", data=data, out=tmp_path / "run", **RANDOM)
    train, val, test = map(len, parts.values())
    assert f"read YOLO: {train} training images; {val} validation images; 3 classes (bus, café" in caplog.text
    assert f"left out {test} images of the test part" in caplog.text
    assert qp.evaluate(run, data["train"])["images"] == val
    assert splits_of(data["train"], "detection", **{"data.holdout": 0}).val is None


def test_settings_that_init_decides_are_stated_or_refused(classifier, tmp_path):
    data = {"task": "classification", "data.train": classifier[1], **QUICK}
    first = qp.finetune(init="random", image={"model": "test_vit"}, out=tmp_path / "a", **data)
    for typed in ({"model": "resnet18"}, {"model": "deit_small_distilled_patch16_224"}, {"options": {"depth": 3}}):
        with pytest.raises(qp.UserError, match=rf"image\.{next(iter(typed))}"):
            qp.finetune(init=first, image=typed, out=tmp_path / "b", **data)
    second = qp.finetune(init=first, out=tmp_path / "b", **data)
    stated = [yaml.safe_load((run.path / "config.yaml").read_text()) for run in (first, second)]
    assert [(s["image"]["model"], s["train"]["layer_decay"]) for s in stated] == [("test_vit", 1), ("test_vit", 0.85)]
    assert "test_vit at 32x32" in (second.model / "README.md").read_text()
    assert qp.finetune(second.path / "config.yaml").metrics == second.metrics


def grid_of_boxes(count):
    corners = np.stack(np.divmod(np.arange(count), 40), 1) * 10
    return np.concatenate([corners, corners + 8], 1).astype(np.float32)


def test_perfect_predictions_of_1000_boxes_score_1():
    boxes, zeros = grid_of_boxes(1000), np.zeros(1000, np.int64)
    found = {"boxes": torch.from_numpy(boxes), "labels": torch.from_numpy(zeros), "scores": torch.rand(1000)}
    scorer = BoxScorer(["cell"])
    scorer.update([found], [TrueBoxes(boxes, zeros, zeros > 0)])
    assert scorer.compute().items() >= {"map": 1, "map_50": 1, "map_75": 1, "f1": 1}.items()
    assert scorer.compute()["per_class"] == {"cell": 1}


@pytest.mark.parametrize(("objects", "kept"), [(100, 100), (600, 1200)])
def test_a_detector_keeps_as_many_boxes_as_its_data_calls_for(tmp_path, objects, kept):
    photo = layouts.Photo("a", np.zeros((400, 400, 3), np.uint8), [(0, box) for box in grid_of_boxes(objects)])
    image = photo.save(tmp_path / "set")
    write(image.with_suffix(".xml"), layouts.voc_of(photo))
    settings = RANDOM | {"image.size": 256, "image.tile": 0, "data.train": image.parent}
    model = qp.load(qp.finetune(task="detection", out=tmp_path / "run", **settings))
    with torch.no_grad():  # every anchor is sure of a small box of its own
        for branch in model.network.branches:
            branch[-1].weight.zero_()
            branch[-1].bias.copy_(torch.tensor([0, 0, -1.2, -1.2, 5]))
    assert len(model.predict(image, min_score=0)[0]["objects"]) == kept


def test_drawing_replaces_only_its_own_unchanged_files(finetuned, tmp_path):
    run, data = finetuned("segmentation")[0], write_masks(tmp_path / "set", 3)
    (data / "masks/000.png").unlink()
    truth = {file: file.read_bytes() for file in (data / "masks").iterdir()}
    with pytest.raises(qp.UserError, match=r"would overwrite .*001\.png"):
        qp.predict(run, data / "images", draw=data / "masks")
    assert {file: file.read_bytes() for file in (data / "masks").iterdir()} == truth

    for _ in range(2):
        qp.predict(run, data / "images", draw=tmp_path / "drawn")
    with Image.open(tmp_path / "drawn/002.mask.png") as mask:
        kept, corrected = PngInfo(), mask.point(lambda value: value + 1)
        for key, text in mask.text.items():  # as an editor keeps them
            kept.add_text(key, text)
    corrected.save(tmp_path / "drawn/002.mask.png", pnginfo=kept)
    with pytest.raises(qp.UserError, match=r"would overwrite .*002\.mask\.png"):
        qp.predict(run, data / "images", draw=tmp_path / "drawn")


def test_a_rotated_tiff_is_drawn_upright_and_no_two_drawings_share_a_name(finetuned, tmp_path):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    for name in ("a.tif", "a.mask.jpg"):
        save(tmp_path / "photos" / name, np.zeros((64, 96, 3), np.uint8), exif=exif)
    qp.predict(finetuned("segmentation")[0], tmp_path / "photos", draw=tmp_path / "drawn")
    assert [Image.open(file).size for file in (tmp_path / "drawn").iterdir()] == [(64, 96)] * 4


def test_finetune_takes_lightnings_logger_and_callbacks(tmp_path):
    logger, settings = pl.loggers.CSVLogger(tmp_path / "csv"), RANDOM | {"train.steps": 99, "train.validate_every": 2}
    stop = pl.callbacks.EarlyStopping("val/accuracy", min_delta=100, patience=1, mode="max")
    settings |= {
        "task": "classification",
        "data.train": noise_classes(tmp_path / "set", range(30)),
        "out": tmp_path / "a",
    }
    run = qp.finetune(**settings, logger=logger, callbacks=stop)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        steps = [int(row["step"]) for row in csv.DictReader(file) if row["val/accuracy"]]
    assert (steps, run.is_finished) == ([2, 4], True)
    with pytest.raises(qp.UserError, match=r"set train\.logger"):
        qp.finetune(**settings, logger="wandb")


def test_predict_takes_paths_and_says_what_it_passes_over(classifier, tmp_path, caplog):
    write(noise_classes(tmp_path, range(2)) / "raw.cr2")
    assert (len(qp.predict(classifier[0], tmp_path)), "left out 1 unread .cr2 files" in caplog.text) == (2, True)
    for images in (Image.new("RGB", (8, 8)), [b"bytes"], np.zeros((8, 8, 3))):
        with pytest.raises(qp.UserError, match="predict takes paths"):
            qp.predict(classifier[0], images)
