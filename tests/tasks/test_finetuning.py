import json

import numpy as np
import pytest
import torch
from annotated_scenes import CATEGORY_IDS, SIZE, write_classes, write_coco, write_masks
from PIL import Image
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file

import queuepretrain as qp
from queuepretrain.data.images import load_pixels
from queuepretrain.errors import TrainingInterrupted
from queuepretrain.inference.zero_shot import as_linear_layer
from queuepretrain.training.checkpoints import Checkpoints

QUICK = {"train.steps": 2, "train.accelerator": "cpu", "train.precision": "fp32"}
WRITERS = {"classification": write_classes, "detection": write_coco, "segmentation": write_masks}


def weights(run, prefix):
    return {
        name: value for name, value in load_file(run.model / "model.safetensors").items() if name.startswith(prefix)
    }


@pytest.mark.parametrize(
    ("task", "score", "floor"),
    [("classification", "accuracy", 0.9), ("detection", "map_50", 0.25), ("segmentation", "miou", 0.3)],
)
def test_each_task_learns_and_evaluate_agrees_with_validation(finetuned, task, score, floor):
    run, val = finetuned(task)
    assert run.metrics[score] > floor
    assert qp.evaluate(run, val)[score] == pytest.approx(run.metrics[score], abs=2e-3)
    assert (run.path / "curves.png").exists()


def test_map_agrees_with_pycocotools_on_awkward_annotations(finetuned, tmp_path):
    run, path = finetuned("detection")[0], write_coco(tmp_path, 20, 3)
    coco = json.loads(path.read_text())
    coco["annotations"] = [n for n in coco["annotations"] if n["image_id"] != 0 and n["category_id"] != 90]
    coco["annotations"][0]["iscrowd"] = 1
    path.write_text(json.dumps(coco))
    found = [
        {"image_id": index, "category_id": CATEGORY_IDS[item["label"]], "score": item["score"]}
        | {"bbox": [*item["box"][:2], *np.subtract(item["box"][2:], item["box"][:2])]}
        for index, result in enumerate(qp.predict(run, tmp_path / "images", min_score=0))
        for item in result["objects"]
    ]
    truth = COCO(path)
    reference = COCOeval(truth, truth.loadRes(found), "bbox")
    for stage in (reference.evaluate, reference.accumulate, reference.summarize):
        stage()
    scores = qp.evaluate(run, path)
    assert reference.stats[1] > 0.1
    assert [scores["map"], scores["map_50"]] == pytest.approx(reference.stats[:2], abs=1e-4)
    assert set(scores["per_class"]) == {"circle", "square"}


def test_training_takes_empty_images_flat_boxes_and_crowds(trained, tmp_path, caplog):
    coco = json.loads(write_coco(tmp_path).read_text())
    first = coco["annotations"][0]
    coco["annotations"] = [first, first | {"bbox": [5, 5, 0, 9]}, first | {"iscrowd": 1, "image_id": 1}]
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    settings = QUICK | {"data.train": tmp_path / "coco.json", "train.steps": 4, "image.size": 64}
    run = qp.finetune(task="detection", init=trained, out=tmp_path / "run", **settings)
    assert run.history()[-1]["train/skipped_steps"] == 0
    assert "left out 1 boxes with no area" in caplog.text


def test_predictions_are_in_the_original_images_pixels(finetuned, tmp_path, cli):
    run, val = finetuned("detection")
    Image.open(val.parent / "images/000.png").resize((SIZE[0] * 3, SIZE[1] * 2)).save(tmp_path / "000.png")
    images, drawn = (val.parent / "images/000.png", tmp_path / "000.png"), tmp_path / "drawn"
    small, large = json.loads(cli("predict", run.path, *images, "--json", "--min-score", 0, "--draw", drawn)[1])
    expected = np.multiply(small["objects"][0]["box"], [3, 2, 3, 2])
    assert min(np.abs(item["box"] - expected).max() for item in large["objects"][:5]) < 6
    assert [Image.open(result["picture"]).size for result in (small, large)] == [SIZE, (288, 128)]

    run = finetuned("segmentation")[0]
    (result,) = json.loads(cli("predict", run.path, images[1], "--json", "--draw", drawn)[1])
    mask = qp.load(run).predict(images[1])[0]["mask"]
    assert mask.shape == (128, 288)
    np.testing.assert_array_equal(sum(run_lengths.decode(s["rle"]) * s["value"] for s in result["segments"]), mask)
    np.testing.assert_array_equal(Image.open(drawn / "000.mask.png"), mask)
    assert cli("predict", run.path, tmp_path / "000.png", "--draw", tmp_path)[0] == 2


@pytest.mark.parametrize("task", WRITERS)
@pytest.mark.parametrize("model", ["resnet10t", "vit_small_patch14_dinov2"])
def test_other_encoders_from_random(tmp_path, task, model):
    image = {"model": model, "height": 64, "width": 128, "options": {"depth": 1} if "vit" in model else {}}
    data = WRITERS[task](tmp_path / "data")
    run = qp.finetune(task=task, init="random", image=image, data={"train": data}, out=tmp_path / "run", **QUICK)
    assert qp.evaluate(run, data)["images"] == 8


@pytest.mark.parametrize("pooler", ["encoder", "attention"])
def test_a_frozen_encoder_keeps_its_weights(trained, tmp_path, pooler):
    settings = QUICK | {"data.train": write_classes(tmp_path / "data"), "image.freeze": "all", "head.pooler": pooler}
    run = qp.finetune(task="classification", init=trained, out=tmp_path / "run", **settings)
    torch.testing.assert_close(weights(run, "image.backbone"), weights(trained, "image.backbone"), atol=0, rtol=0)
    assert bool(weights(run, "pooler")) == (pooler == "attention")


@pytest.mark.parametrize("task", WRITERS)
def test_the_loss_reaches_every_block_of_the_encoder(trained, tmp_path, task):
    settings = QUICK | {"data.train": WRITERS[task](tmp_path / "data"), "image.size": 64, "train.weight_decay": 0}
    run = qp.finetune(task=task, init=trained, out=tmp_path / "run", **settings)
    start, end = (weights(model, "image.backbone.blocks") for model in (trained, run))
    assert [name for name in start if "weight" in name and torch.equal(start[name], end[name])] == []


def test_a_head_from_text_starts_as_the_zero_shot_classifier(trained, tmp_path):
    data, names = write_classes(tmp_path / "data", 30), ["black", "grey", "white"]
    settings = QUICK | {"data.train": data, "head.from_text": True, "head.lr": 1e-12, "image.freeze": "all"}
    run = qp.finetune(task="classification", init=trained, out=tmp_path / "run", **settings)
    zero_shot = [result["label"] for result in qp.predict(trained, data, labels=names)]
    assert [result["label"] for result in qp.predict(run, data)] == zero_shot
    torch.testing.assert_close(weights(run, "linear")["linear.weight"], as_linear_layer(qp.load(trained), names)[0])


def test_layer_decay_and_a_resized_grid(trained, tmp_path, monkeypatch):
    seen, configure = {}, qp.FinetuneModule.configure_optimizers

    def spy(module):
        optimizer, vit = configure(module), module.network.image.backbone
        rate = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
        seen["rates"] = [rate[p] for p in (vit.pos_embed, *(block.norm1.bias for block in vit.blocks))]
        return optimizer

    monkeypatch.setattr(qp.FinetuneModule, "configure_optimizers", spy)
    settings = {"image.height": 48, "image.width": 80, "train.lr": 0.004, "train.layer_decay": 0.5}
    data = write_classes(tmp_path / "data")
    run = qp.finetune(
        task="classification", init=trained, data={"train": data}, out=tmp_path / "run", **QUICK | settings
    )
    assert seen["rates"] == [0.001, 0.002, 0.004]
    tower = qp.load(run).image_tower
    assert tower.backbone.pos_embed.shape[1] == 2 + 3 * 5
    pixels = torch.from_numpy(load_pixels(next(data.rglob("*.png")), tower.size).copy())[None]
    expected = tower.backbone.forward_intermediates(tower.normalise(pixels), 1, norm=True, intermediates_only=True)[0]
    torch.testing.assert_close(tower.feature_map(pixels), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("task", WRITERS)
def test_resuming_gives_the_unbroken_weights(trained, tmp_path, task, monkeypatch):
    settings = QUICK | {"task": task, "init": trained, "data.train": WRITERS[task](tmp_path / "data")}
    settings |= {"train.steps": 5, "image.size": 64}
    unbroken = qp.finetune(**settings, out=tmp_path / "a")
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(
            Checkpoints, "on_train_batch_start", lambda self, t, *_: t.global_step == 2 and self._note(15, None)
        )
        qp.finetune(**settings, out=tmp_path / "b")
    resumed = qp.finetune(**settings, out=tmp_path / "b")
    torch.testing.assert_close(weights(resumed, ""), weights(unbroken, ""), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["init=random"], "task is required"),
        (["task=pose", "init=random"], "'classification', 'multilabel', 'detection', 'segmentation' or 'vqa'"),
        (["task=detection", "init=random", "image.height=64"], "both image.height and image.width"),
        (["task=classification", "init=runs/absent"], "init=runs/absent"),
    ],
)
def test_mistakes_are_explained(cli, tmp_path, words, message):
    code, _, err = cli("finetune", *words, f"data.train={write_classes(tmp_path / 'data')}", f"out={tmp_path / 'run'}")
    assert (code, message in err) == (2, True)
