import json
from types import SimpleNamespace

import annotated_layouts as layouts
import numpy as np
import pytest
import torch
from annotated_layouts import read, save, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torch.nn import functional

import queuepretrain as qp
from queuepretrain.models.heads import segmenter
from queuepretrain.tasks.choice import task_named
from queuepretrain.tasks.tiles.batches import TiledBatches
from queuepretrain.tasks.tiles.grid import OVERLAP, tiles_of
from queuepretrain.tasks.tiles.prediction import predict_in_tiles

TASKS = ("detection", "segmentation")
SMALL_VIT = {"depth": 1, "embed_dim": 8, "num_heads": 2, "patch_size": 8}


def photo_of(seed, size=(300, 200), side=8):
    """White squares on black, at least 4 px apart, on even pixels."""
    chance, step = np.random.default_rng(seed), side + 6
    cells = np.argwhere(chance.random((size[0] // step, size[1] // step)) < 0.3)
    corners = cells * step + 2 * chance.integers(2, size=cells.shape)
    things = [(0, (left, top, left + side, top + side)) for left, top in corners.tolist()]
    photo = layouts.Photo(str(seed), np.zeros((*size[::-1], 3), np.uint8), things)
    photo.pixels[photo.mask() > 0] = 255
    return photo


def set_of(task, folder, *photos):
    for photo in photos:
        photo.save(folder / "images")
        if task == "segmentation":
            save(folder / f"masks/{photo.stem}.png", photo.mask())
    return folder if task == "segmentation" else write(folder / "a.json", json.dumps(layouts.coco_of(photos)))


def white_boxes(pixels):
    spots = ndimage.find_objects(ndimage.label(np.asarray(pixels[0]) > 127)[0])
    return torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in spots], dtype=torch.float).view(-1, 4)


def oracle(task, size):
    """A network that finds whatever is white in its input, also where a tile's edge cuts it."""

    def predict(pixels, extents):
        assert pixels.shape[2:] == size and len(pixels) <= 5
        scale = extents[0][0] / size[1]
        if task == "segmentation":
            return list(functional.interpolate((pixels[:, :1] > 127).byte(), scale_factor=scale)[:, 0])
        each = [white_boxes(tile) * scale for tile in pixels]
        return [{"boxes": b, "scores": torch.rand(len(b)), "labels": torch.zeros(len(b), dtype=int)} for b in each]

    return SimpleNamespace(image=SimpleNamespace(size=size, mean=torch.zeros(1)), predict=predict)


@given(st.tuples(st.integers(1, 300), st.integers(1, 300)), st.tuples(st.integers(16, 90), st.integers(16, 90)))
def test_the_cores_cover_a_photo_once_and_keep_clear_of_inner_edges(photo, extent):
    covered = np.zeros(photo[::-1], int)
    for window, core in tiles_of(photo, extent):
        covered[core.slices] += 1
        margins = np.abs(np.subtract(core, window))
        is_inner = np.not_equal(core, [0, 0, *photo])
        assert window.extent == extent and (margins >= OVERLAP / 2 * np.tile(extent, 2) - 1)[is_inner].all()
    assert (covered == 1).all()


@pytest.mark.parametrize(("size", "extent"), [((300, 200), (48, 64)), ((40, 200), (48, 64)), ((208, 112), (64, 64))])
@pytest.mark.parametrize("task", TASKS)
def test_tiles_join_into_each_object_once(task, size, extent):
    photo, shrink = photo_of(0, size), 2 if extent == (64, 64) else 1
    network = oracle(task, (extent[1] // shrink, extent[0] // shrink))
    found = predict_in_tiles(task_named(task), network, Image.fromarray(photo.pixels), extent, 5)
    if task == "segmentation":
        np.testing.assert_array_equal(found, photo.mask())
    else:
        assert sorted(map(tuple, found["boxes"].tolist())) == sorted(box for _, box in photo.things)


@pytest.mark.parametrize("task", TASKS)
def test_training_sees_tiles_with_their_targets_at_the_scale_of_prediction(task, tmp_path):
    data = read(task, set_of(task, tmp_path, photo_of(0), photo_of(1, (40, 100)))).train
    batches = TiledBatches(task_named(task), data, (128, 128), 64)
    assert batches.samples == 5 * 4 + 1 * 2
    batch = batches.of_step(0, batches.samples, 0)
    assert torch.equal(batches.of_step(1, 11, 0)["pixels"], batch["pixels"][11:])
    for pixels, target in zip(batch["pixels"], batch["targets"], strict=True):
        seen = white_boxes(pixels)
        if task == "segmentation":
            assert ((target[0] == 1) != (pixels[0] > 127)).sum() <= 4 * len(seen)  # resizing rounds the corners
        else:
            assert sorted(target["boxes"].tolist()) == sorted(seen[(seen[:, 2:] - seen[:, :2]).prod(1) >= 64].tolist())


@pytest.mark.parametrize("task", TASKS)
def test_tiles_are_the_default_only_where_objects_would_be_lost(task, tmp_path):
    def resolved(name, photo, **settings):
        data = {"train": set_of(task, tmp_path / name, photo)}
        config = qp.finetune_config(resolve=True, task=task, init="random", data=data, **settings)
        return config.image.tile, config.image.min_crop, config.train.steps

    small, image = photo_of(0, (600, 400)), {"size": 64}
    assert resolved("a", small, image=image) == (64, 1, {"detection": 263, "segmentation": 210}[task])
    assert resolved("b", photo_of(0, (600, 400), 80), image=image) == (
        0,
        {"detection": 0.7, "segmentation": 0.5}[task],
        150,
    )
    assert resolved("a", small)[0] == resolved("a", small, image=image | {"tile": 0})[0] == 0
    write(tmp_path / "old/run.json", json.dumps({"settings": {}, "data": "0"}))
    write(tmp_path / "old/checkpoints/last.ckpt")
    assert qp.finetune_config(task=task, init="random", out=tmp_path / "old").image.tile == 0  # format 1 had none


@pytest.mark.parametrize("task", TASKS)
def test_a_tiled_model_keeps_its_tiles_in_every_verb(task, tmp_path):
    data = {part: set_of(task, tmp_path / part, photo_of(seed, (80, 60))) for seed, part in enumerate(("train", "val"))}
    image = {"options": SMALL_VIT, "size": 32, "tile": 48}
    loop = {"steps": 8, "precision": "fp32", "accelerator": "cpu"}
    run = qp.finetune(task=task, init="random", data=data, image=image, train=loop, out=tmp_path / "run")
    scores = qp.evaluate(run, data["val"], report=tmp_path / "r.html")
    assert {name: scores[name] for name in run.metrics} == pytest.approx(run.metrics, abs=1e-3)
    assert json.loads((run.model / "model.json").read_text())["format_version"] == 2
    model, shapes = qp.load(run), []
    model.network.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert len(model.predict([np.zeros((84, 120, 3), np.uint8), np.zeros((5, 9, 3), np.uint8)])) == 2
    assert shapes == [(6, 3, 32, 32), (1, 3, 32, 32)]
    with pytest.raises(qp.UserError, match="past the limit of 10,000"):
        model.predict(Image.new("1", (4000, 4000)))


@pytest.mark.parametrize("size", [(50, 37), (7, 5), (200, 3)])
def test_a_mask_made_in_bands_is_the_bilinear_one(size, monkeypatch):
    monkeypatch.setattr(segmenter, "SCORES_AT_ONCE", 500)
    logits = torch.randn(4, 9, 11)
    whole = functional.interpolate(logits[None], size[::-1], mode="bilinear")[0].argmax(0)
    assert torch.equal(segmenter._likeliest(logits, size), whole.byte())
