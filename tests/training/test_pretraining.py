import copy
import shutil
from collections import Counter

import pytest
import pytorch_lightning as pl
import torch
from click_logs import write_log
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.models._hub import save_for_hf
from torch._subclasses import FakeTensorMode

import queuepretrain as qp
from queuepretrain.data.splits import read_splits
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import TextTower
from queuepretrain.training.pairs.encoders import starting_encoder

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
RESNET = {"image.model": "resnet10t", "image.options": {}}


def parts(settings, **own):
    torch.manual_seed(0)
    config = qp.pretrain_config("micro", **settings)
    splits = read_splits(config)
    encoder = starting_encoder(config, splits)
    data = qp.PairDataModule(config, encoder, splits)
    return qp.PretrainModule(data.config, encoder, **own), data


def gradients(module):
    return {name: p.grad.to_dense() for name, p in module.named_parameters() if p.grad is not None}


def test_a_run_learns_and_fills_its_folder(trained, scenes):
    assert trained.metrics["mean_recall"] > 30  # chance is about 9
    assert qp.evaluate(trained, scenes / "val.csv")["mean_recall"] == pytest.approx(trained.metrics["mean_recall"])
    for name in (
        "config.yaml",
        "curves.png",
        "checkpoints/last.ckpt",
        "checkpoints/best/model.json",
        "model/README.md",
    ):
        assert (trained.path / name).stat().st_size
    last = trained.history()[-2]
    assert last["step"] == 200
    assert 0 < last["train/queue_share"] < 1
    assert min(last["train/queue_age"], last["train/pairs_per_second"]) > 0
    board = EventAccumulator(str(trained.path / "tensorboard")).Reload()
    assert board.Scalars("train/loss")[-1].value == pytest.approx(last["train/loss"])


@pytest.mark.parametrize(
    "changes",
    [
        {"queue.method": "plain"},
        {"queue.method": "momentum", "train.chunk_size": 6},
        {"queue.size": 1000, "loss.learn_temperature": True},
        {"train.precision": "bf16", "train.chunk_size": 8, "image.patch_drop": 0.5},
        {"train.batch_size": 999},
        {"image.freeze": "all", "text.freeze": "all"},
        {"data.val": None, "data.workers": 1},
        RESNET,
    ],
    ids=str,
)
def test_variants_train(small, tmp_path, changes):
    """Measured from the first step's weights and with no decay, so that only a gradient can move one."""
    start = {}

    def note_start(trainer, module, *_):
        if not start:
            start.update(copy.deepcopy(module.encoder.state_dict()))

    noting = pl.callbacks.LambdaCallback(on_train_batch_start=note_start)
    run = qp.pretrain("micro", **small | changes | {"train.weight_decay": 0}, callbacks=noting, out=tmp_path)
    end = load_file(run.model / "model.safetensors")
    moved = {name for name in end if name.endswith("weight") and not torch.equal(end[name], start[name])}
    weights = {
        name for name in end if name.endswith("weight") and ("freeze" not in str(changes) or "backbone" not in name)
    }
    if changes == RESNET:  # each residual branch starts switched off, so the layers within it get no gradient at once
        assert {"image.backbone.conv1.0.weight", "image.projection.weight"} <= moved
    else:
        assert moved == weights
    assert all(tensor.isfinite().all() for tensor in end.values())


@pytest.fixture
def seen(monkeypatch):
    """How many items each side's tower has encoded."""
    seen = Counter()
    for side, tower in (("image", ImageTower), ("text", TextTower)):

        def counting(self, first, *rest, side=side, pooled=tower.pooled):
            seen[side] += len(first)
            return pooled(self, first, *rest)

        monkeypatch.setattr(tower, "pooled", counting)
    return seen


def test_a_frozen_tower_encodes_the_validation_set_once(small, tmp_path, seen):
    # Crops keep the training images out of the cache, so that the two runs take the very same steps.
    settings = small | {"image.freeze": "all", "image.min_crop": 0.8, "train.validate_every": 2}
    splits = read_splits(qp.pretrain_config(**settings))
    scores, trained_on = [], 6 * 16
    for megabytes, passes in ((64, 1), (0, 3)):
        seen.clear()
        run = qp.pretrain("micro", **settings | {"data.cache_mb": megabytes}, out=tmp_path / str(megabytes))
        assert seen["image"] == trained_on + passes * len(splits.val.images)
        assert seen["text"] == trained_on + 3 * len(splits.val.texts)
        scores.append([line["val/mean_recall"] for line in run.history() if "val/mean_recall" in line])
    assert scores[0] == scores[1]
    assert len(set(scores[0])) == 3


@pytest.mark.parametrize("frozen", [["image"], ["text"], ["image", "text"]], ids="+".join)
def test_a_frozen_tower_encodes_each_item_once_and_trains_to_the_same_model(small, tmp_path, seen, frozen):
    settings = small | {f"{side}.freeze": "all" for side in frozen} | {"train.steps": 30, "train.optimizer": "adamw"}
    settings |= {"data.val": None, "data.holdout": 0}
    cached, pairs = (
        qp.pretrain("micro", **settings, out=tmp_path / "a"),
        read_splits(qp.pretrain_config(**settings)).train,
    )
    items = {"image": len(pairs.images), "text": len(pairs.texts)}
    assert seen == {side: items[side] if side in frozen else 30 * 16 for side in items}
    seen.clear()
    direct = qp.pretrain("micro", **settings | {"data.cache_mb": 0}, out=tmp_path / "b")
    assert seen == {"image": 30 * 16, "text": 30 * 16}
    torch.testing.assert_close(
        *(load_file(run.model / "model.safetensors") for run in (cached, direct)), atol=2e-3, rtol=0
    )
    assert cached.history()[-1]["train/loss"] == pytest.approx(direct.history()[-1]["train/loss"], abs=1e-4)


@pytest.mark.parametrize("objective", ["contrastive", "coca"])
def test_the_averaged_towers_follow_at_their_momentum_and_fill_the_queues(small, objective):
    module, data = parts(
        small | {"objective": objective, "queue": {"method": "momentum", "momentum": 0.75, "size": 16}}
    )
    before, batch = copy.deepcopy(module.averaged.state_dict()), next(iter(data.train_dataloader()))
    with torch.no_grad():
        for parameter in module.encoder.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    module.training_step(batch, 0).backward()
    for name, parameter in module.averaged.named_parameters():
        torch.testing.assert_close(parameter, 0.75 * before[name] + 0.25 * module.encoder.get_parameter(name))
        assert parameter.grad is None
    queued = module.terms["contrastive"].loss.image_queue.contents()
    torch.testing.assert_close(queued, module.averaged.image(batch["pixels"]))
    assert not torch.allclose(queued, module.encoder.image(batch["pixels"]), atol=1e-3)


def test_each_tower_has_its_own_learning_rate(small):
    module, _ = parts(small | {"image.lr": 0.1, "text.lr": 0.2, "text.word_lr": 0.3})
    rate = {parameter: group["lr"] for group in module.parameter_groups() for parameter in group["params"]}
    image, text = module.encoder.image.backbone, module.encoder.text
    assert rate[image.blocks[0].mlp.fc1.weight] == 0.1
    assert (rate[text.backbone.encoder.layer[0].output.dense.weight], rate[text.word_table.weight]) == (0.2, 0.3)


@pytest.mark.parametrize("objective", ["contrastive", "coca", "clicks"])
@pytest.mark.parametrize("changes", [{"train.chunk_size": 5}, {"train.checkpoint_activations": True}], ids=str)
def test_saving_memory_leaves_the_gradients_of_one_large_batch(small, scenes, tmp_path, objective, changes):
    results, small = [], small | {"objective": objective}
    if objective == "clicks":
        small["data.train"] = write_log(scenes, tmp_path / "log.csv", words=True)
    for settings in (small, small | changes):
        module, data = parts(settings | {"loss.learn_temperature": True})
        module.training_step(next(iter(data.train_dataloader())), 0).backward()
        results.append(gradients(module))
    assert "terms.contrastive.loss.log_scale" in results[0]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_gradient_caching_replays_dropout_and_keeps_no_activations(small, monkeypatch):
    def run():
        module, data = parts(small | {"train.chunk_size": 4, "text.dropout": 0.3, "loss.learn_temperature": True})
        batch, kept = next(iter(data.train_dataloader())), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = module.training_step(batch, 0)
        loss.backward()
        return gradients(module), sum(kept)

    cached, cached_size = run()
    monkeypatch.setattr("queuepretrain.training.pairs.encoding.checkpoint", lambda encode, *chunk, **_: encode(*chunk))
    direct, direct_size = run()
    torch.testing.assert_close(cached, direct)
    assert cached_size < direct_size / 5


def test_a_step_never_reads_a_value_back_from_the_device(small):
    """Fake tensors have shapes and no values, so `item`, `nonzero` or a branch on a tensor raises."""
    module, data = parts(small | {"train.optimizer": "adamw", "image.min_crop": 0.5})
    batch = next(iter(data.train_dataloader()))
    module.encoder.text.word_table.sparse = False  # fake tensors cannot be sparse
    optimizer = module.configure_optimizers()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        batch = {"texts": batch["texts"]} | {key: mode.from_tensor(batch[key]) for key in ("pixels", "ids")}
        for _ in range(2):
            loss = module.training_step(batch, 0)
            loss.backward()
            optimizer.step()
        with pytest.raises(Exception, match="local_scalar_dense"):
            loss.item()


def test_the_towers_compile_to_whole_graphs_with_the_same_gradients(small):
    results = []
    for compiled in (False, True):
        module, data = parts(small | {"train.compile": True})
        if compiled:
            for tower in (module.encoder.image, module.encoder.text):
                tower.compile_blocks(backend="aot_eager", fullgraph=True)
        module.training_step(next(iter(data.train_dataloader())), 0).backward()
        results.append(gradients(module))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_the_closed_form_start_retrieves_before_any_real_step(small, trained, tmp_path):
    text = tmp_path / "text"
    shutil.copytree(small["text.model"], text)
    model = qp.load(trained)
    model.text_tower.backbone.save_pretrained(text)
    timm_folder = tmp_path / "image"
    save_for_hf(
        model.image_tower.backbone,
        timm_folder,
        model_args=model.image_tower.description.options,
        safe_serialization=True,
    )
    towers = {
        "image.model": str(timm_folder),
        "image.pretrained": True,
        "text.model": str(text),
        "text.pretrained": True,
    }
    settings = small | towers | {"train.steps": 1, "train.lr": 1e-9}
    fitted = qp.pretrain("micro", **settings, out=tmp_path / "a")
    unfitted = qp.pretrain("micro", **settings | {"train.closed_form_pairs": 0}, out=tmp_path / "b")
    assert fitted.metrics["mean_recall"] > unfitted.metrics["mean_recall"] + 15


def test_the_modules_work_in_a_users_trainer(small, scenes, tmp_path):
    module, data = parts(small)
    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="val/mean_recall", mode="max")
    trainer = pl.Trainer(max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=2.0, callbacks=[best], **QUIET)
    trainer.fit(module, datamodule=data)
    assert trainer.global_step == module.total_steps == 14
    assert torch.load(best.best_model_path, weights_only=True)["global_step"] in (7, 14)
    qp.save_pretrained(tmp_path / "model", module, data)
    recall = qp.evaluate(tmp_path, scenes / "val.csv")["mean_recall"]
    assert recall == pytest.approx(float(trainer.callback_metrics["val/mean_recall"]))


def poison(monkeypatch, when):
    step = qp.PretrainModule.training_step

    def poisoned(self, batch, index):
        return step(self, batch | {"pixels": batch["pixels"] * (torch.nan if when(self.global_step) else 1.0)}, index)

    monkeypatch.setattr(qp.PretrainModule, "training_step", poisoned)


@pytest.mark.parametrize("changes", [{}, RESNET], ids=str)
def test_one_nan_batch_reaches_neither_queue_nor_weights(small, tmp_path, monkeypatch, changes):
    poison(monkeypatch, lambda step: step == 2)
    run = qp.pretrain("micro", **small | changes | {"queue.size": 500}, out=tmp_path)
    state = torch.load(run.checkpoints / "last.ckpt", weights_only=True)["state_dict"]
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert (
        state["terms.contrastive.loss.text_queue.pushed"]
        == state["terms.contrastive.loss.image_queue.pushed"]
        == 5 * 16
    )


def test_lasting_nan_stops_with_the_last_good_checkpoint(small, tmp_path, monkeypatch):
    poison(monkeypatch, lambda step: step >= 5)
    with pytest.raises(qp.TrainingDivergedError, match=r"NaN.*last good checkpoint"):
        qp.pretrain("micro", **small | {"train.steps": 99, "train.checkpoint_every": 2}, out=tmp_path)
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 4
    assert not (tmp_path / "model").exists()


def test_collapse_stops_the_run(small, tmp_path, monkeypatch):
    step = qp.PretrainModule.training_step
    monkeypatch.setattr(qp.PretrainModule, "training_step", lambda s, b, i: step(s, b | {"pixels": b["pixels"] * 0}, i))
    with pytest.raises(qp.TrainingDivergedError, match="collapsed by step 100"):
        qp.pretrain("micro", **small | {"train.steps": 200}, out=tmp_path)


def test_a_tight_cluster_at_chance_is_collapse_only_if_it_lasts(small):
    module, _ = parts(small)
    module.trainer = pl.Trainer(max_steps=1000, **QUIET)
    for step in range(20, 400, 20):
        module.summary = {"spread": 0.02, "batch_accuracy": 0.5 if step in (180, 260, 300) else 0.07}
        module.check_health(step)
    with pytest.raises(qp.TrainingDivergedError, match="collapsed by step 400"):
        module.check_health(400)


def test_bad_images_are_named_counted_and_limited(small, scenes, tmp_path, caplog):
    shutil.copytree(scenes, tmp_path / "data")
    settings = small | {"data.train": tmp_path / "data/train.csv", "data.val": tmp_path / "data/val.csv"}
    (tmp_path / "data/train/00003.png").unlink()
    for name in ("train/00004.png", "val/00005.png"):
        (tmp_path / "data" / name).write_bytes(f"not the image {name}".encode())
    run = qp.pretrain("micro", **settings | {"train.steps": 13}, out=tmp_path / "a")
    assert all(name in caplog.text for name in ("00003.png", "00004.png", "00005.png", "skipped 3 of 260"))
    assert qp.evaluate(run, tmp_path / "data/val.csv")["images"] == 59
    for index in range(10, 60):
        (tmp_path / f"data/train/{index:05}.png").write_text(f"junk {index}")
    with pytest.raises(qp.UserError, match=r"more than data\.max_skipped"):
        qp.pretrain("micro", **settings | {"train.steps": 13}, out=tmp_path / "b")


def test_a_frozen_part_is_stored_once_and_a_resumed_run_reads_it(small, tmp_path):
    settings = small | {"image.freeze": 1, "text.freeze": "all", "train.checkpoint_every": 2, "out": tmp_path}
    run = qp.pretrain("micro", **settings)
    whole, frozen = load_file(run.model / "model.safetensors"), load_file(run.checkpoints / "frozen.safetensors")
    changing = torch.load(run.checkpoints / "last.ckpt", weights_only=True)["state_dict"]
    assert "encoder.text.backbone.embeddings.word_embeddings.weight" in frozen.keys() - changing.keys()
    shutil.rmtree(run.model)
    (run.checkpoints / "last.ckpt").unlink()
    resumed = load_file(qp.pretrain("micro", **settings).model / "model.safetensors")
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    shutil.rmtree(run.model)
    (run.checkpoints / "frozen.safetensors").unlink()
    with pytest.raises(qp.UserError, match=r"needs frozen\.safetensors"):
        qp.pretrain("micro", **settings)
