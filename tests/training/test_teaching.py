"""Small students of a small teacher, on generated scenes."""

import shutil
import signal

import pytest
import torch
from annotated_scenes import write_classes, write_masks
from click_logs import write_log
from published_models import write_transformers_siglip
from safetensors.torch import load_file, save_file
from torch.nn import functional

import queuepretrain as qp
from queuepretrain.data.splits import read_splits
from queuepretrain.errors import TrainingInterrupted
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.objectives.distillation import Bank, TeacherSpace, across_loss, within_loss
from queuepretrain.training.frozen import readers
from queuepretrain.training.frozen.cache import FeatureFile
from queuepretrain.training.pairs import module
from queuepretrain.training.terms.teacher import TeacherTerm


@pytest.fixture(scope="module")
def settings(small, trained):
    return small | {"teacher.model": str(trained.path), "teacher.queue_size": 64, "train.lr": 3e-3, "train.seed": 1}


@pytest.fixture(scope="module")
def photos(scenes, tmp_path_factory):
    """The training images with no table, some in a folder that is no class."""
    folder = tmp_path_factory.mktemp("photos")
    shutil.copytree(scenes / "train", folder / "2021")
    shutil.copytree(scenes / "val", folder / "2022")
    return folder


@pytest.fixture
def taught(monkeypatch):
    """Each training batch, with what the teacher added."""
    batches, forward = [], TeacherTerm.forward

    def noting(term, encoder, features, batch):
        batches.append(batch)
        return forward(term, encoder, features, batch)

    monkeypatch.setattr(TeacherTerm, "forward", noting)
    return batches


def weights(run):
    return load_file(run.model / "model.safetensors")


def figures(run, name):
    return [line[f"train/{name}"] for line in run.history() if f"train/{name}" in line]


def unit(*shape):
    return functional.normalize(torch.randn(*shape), dim=1)


def test_the_losses_are_the_formulas():
    student, teacher, bank = unit(3, 8), unit(3, 8), unit(7, 8)
    ids = torch.tensor([[0, 10], [1, 11], [2, 12]])
    bank_ids = torch.tensor([*ids.tolist(), [0, 13], [5, 11], [6, 16], [7, -1]])
    partners = torch.tensor([[0.5, 0, 0, 0.5, 0, 0, 0], [0, 0.5, 0, 0, 0.5, 0, 0], [0, 0, 1, 0, 0, 0, 0]])
    chances, soft = (student @ bank.T / 0.1).log_softmax(1), (teacher @ bank.T / 0.1).softmax(1)
    torch.testing.assert_close(within_loss(student, teacher, bank, 0.1), -(soft * chances).sum(1).mean())
    across = -((0.7 * soft + 0.3 * partners) * chances).sum(1)
    torch.testing.assert_close(across_loss(student, teacher, ids, bank, bank_ids, 0.1), across.mean())
    teacher[1] = 0  # an item that the teacher has not seen
    torch.testing.assert_close(across_loss(student, teacher, ids, bank, bank_ids, 0.1), across[[0, 2]].mean())


def test_a_bank_is_the_batch_and_then_the_latest_before_it():
    bank, vectors, ids = Bank(4, 8), unit(9, 8), torch.arange(18).view(9, 2)
    served = [bank(ids[start : start + 3], vectors[start : start + 3]) for start in (0, 3, 6)]
    assert [sorted(found[:, 0].tolist()) for _, found in served] == [[0, 2, 4], [0, 2, 4, 6, 8, 10], [*range(4, 18, 2)]]
    assert torch.equal(served[2][0], vectors[served[2][1][:, 0] // 2])


@pytest.mark.parametrize("whitened", [False, True])
def test_the_space_keeps_what_the_sides_share_and_closes_their_gap(whitened):
    shared = torch.randn(500, 4)
    images, texts = (
        functional.normalize(torch.cat([shared, torch.randn(500, 12), torch.full((500, 1), gap)], 1)) for gap in (4, -4)
    )
    space = TeacherSpace(images, texts, 4, whitened)
    assert (images * texts).sum(1).mean() < 0
    assert (space(0, images) * space(1, texts)).sum(1).mean() > 0.9
    assert not space(0, torch.zeros(1, 17)).any()
    assert TeacherSpace(images, texts[:0], 32, whitened)(0, images).shape == (500, 32)


def test_a_whitened_space_lets_no_broad_direction_drown_the_fine_ones():
    vectors = functional.normalize(torch.randn(2000, 16) * torch.tensor([6.0] + [1.0] * 15))

    def largest_share(whitened):
        return TeacherSpace(vectors, vectors, 16, whitened)(0, vectors).var(0).max()

    assert largest_share(whitened=False) > 0.4
    assert largest_share(whitened=True) < 0.25


def test_a_teacher_lifts_a_short_run(small, settings, tmp_path):
    short = {"train.steps": 40, "train.lr": 3e-3, "train.seed": 1}
    alone = qp.pretrain("micro", **small | short, out=tmp_path / "alone")
    run = qp.pretrain("micro", **settings | short, out=tmp_path / "taught")
    assert run.metrics["mean_recall"] > alone.metrics["mean_recall"] + 3
    assert not [name for name in weights(run) if "teacher" in name]


@pytest.mark.parametrize("more", [{}, {"image.min_crop": 0.6, "image.flip": True, "teacher.crops": 3}])
def test_the_teachers_vectors_are_those_of_what_the_student_sees(
    settings, trained, taught, more, monkeypatch, tmp_path
):
    seen, augmented = [], module.augmented
    monkeypatch.setattr(module, "augmented", lambda *given: seen.append(augmented(*given)) or seen[-1])
    config = qp.pretrain_config("micro", **settings | more)
    own_cache = {"cache.folder": tmp_path / "cache"}  # a teacher goes on from any fp16 states that `adapt` has stored
    qp.pretrain("micro", **settings | more | own_cache | {"train.steps": 2}, out=tmp_path / "run")
    teacher, texts = qp.load(trained), read_splits(config).train.texts
    with torch.no_grad():
        cosines = (teacher.image_tower(seen[1]) * taught[1]["teacher_images"]).sum(1)
    assert cosines.min() > (0.95 if more else 0.9999)
    captions = [texts[text] for text in taught[1]["ids"][:, 1]]
    torch.testing.assert_close(taught[1]["teacher_texts"], teacher.encode_texts(captions), atol=1e-4, rtol=0)
    if more:
        assert set(taught[1]["views"][:, 0, 0].sign().tolist()) == {-1, 1}


def test_a_killed_pass_and_a_stopped_run_resume_exactly(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(readers.TOKENS_A_BATCH, "cpu", 256)
    more = settings | {"image.flip": True}
    unbroken = qp.pretrain("micro", **more, cache={"folder": tmp_path / "a"}, out=tmp_path / "unbroken")
    stored, put, step = [], FeatureFile.put, module.PretrainModule.training_step

    def dying(file, keys, arrays):
        if len(stored) == 4:
            stored.append([])
            raise KeyboardInterrupt
        stored.append([(file.path, key) for key in keys])
        put(file, keys, arrays)

    def signalled(task, batch, index):
        if task.global_step == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(task, batch, index)

    monkeypatch.setattr(FeatureFile, "put", dying)
    monkeypatch.setattr(module.PretrainModule, "training_step", signalled)
    again = {"cache.folder": tmp_path / "b", "out": tmp_path / "broken"}
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        qp.pretrain("micro", **more | again)
    assert len(stored) == 5
    with pytest.raises(TrainingInterrupted):
        qp.pretrain("micro", **more | again)
    resumed = qp.pretrain("micro", **more | again)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    rows = [row for batch in stored for row in batch]
    assert len(rows) == len(set(rows))  # nothing was encoded twice


def test_a_changed_teacher_is_refused_on_resuming(settings, trained, tmp_path):
    teacher = shutil.copytree(trained.model, tmp_path / "teacher")
    run = qp.pretrain("micro", **settings | {"teacher.model": teacher}, out=tmp_path / "run")
    shutil.rmtree(run.model)
    changed = {name: 1.01 * tensor for name, tensor in weights(trained).items()}
    save_file(changed, teacher / "model.safetensors")
    with pytest.raises(qp.UserError, match="has changed since this run began"):
        qp.pretrain("micro", **settings | {"teacher.model": teacher}, out=run.path)


def test_a_plain_folder_trains_an_image_encoder(settings, photos, trained, tmp_path, caplog):
    plain = settings | {"data.train": photos, "data.val": None, "train.steps": 60}
    run = qp.pretrain("micro", **plain, out=tmp_path / "run")
    assert run.metrics["teacher_cosine"] > 0.5
    assert "only the image tower learns" in caplog.text
    assert "cannot search by words" in (run.model / "README.md").read_text()
    with pytest.raises(qp.UserError, match="compares images only"):
        qp.load(run).encode_texts("a red square")
    qp.export(run, to="timm", out=tmp_path / "encoder")

    # An export is a model of images alone, which teaches too.
    of_images = qp.pretrain("micro", **settings | {"teacher.model": tmp_path / "encoder"}, out=tmp_path / "second")
    assert figures(of_images, "teacher_loss")


@pytest.mark.parametrize("preset", ["micro", "coca_micro"])
def test_images_mix_with_pairs(settings, scenes, taught, preset, tmp_path):
    mixed = {"data.sources.more.path": scenes / "val", "data.sources.more.weight": 0.25, "train.chunk_size": 8}
    run = qp.pretrain(preset, **settings | mixed | {"train.steps": 2}, out=tmp_path)
    assert [len(taught[0][name]) for name in ("lone_pixels", "pixels", "teacher_images")] == [4, 12, 16]
    assert taught[0]["teacher_images"].norm(dim=1).min() > 0.99
    assert "mean_recall" in run.metrics
    assert qp.load(run).reads_text


def test_what_is_read_for_a_teacher(settings, scenes, tmp_path):
    def read(train, **more):
        given = settings | {"data.train": train, "data.val": None, "data.holdout": 0} | more
        splits = read_splits(qp.pretrain_config("micro", **given))
        return len(splits.train), len(splits.uncaptioned or ())

    images = sorted((scenes / "val").iterdir())[:5]
    table = tmp_path / "t.csv"
    table.write_text(f"image,caption\n{images[0]},a\n{images[1]},b\n{images[1]},\n{images[2]},\n{images[3]},\n")
    assert read(table) == (2, 2)
    assert read(table, **{"data.captions": False}) == (0, 4)
    assert read([table, write_masks(tmp_path / "masks", 6, 0) / "images"]) == (2, 8)
    assert read(tmp_path / "masks") == (0, 6)
    assert read(write_classes(tmp_path / "classes", 9, 0)) == (0, 9)
    assert read(tmp_path / "classes", **{"data.label_column": "folder"}) == (9, 0)
    table.write_text("Image\n" + "\n".join(map(str, images)))
    assert read(table) == (0, 5)
    table.write_text("image,blurb\n" + "\n".join(f"{image},words" for image in images))
    with pytest.raises(qp.UserError, match=r"blurb.*data\.captions=false"):
        read(table)


def test_no_image_that_the_teacher_trained_on_is_held_out(settings, photos, scenes):
    val = read_splits(qp.pretrain_config("micro", **settings | {"data.train": photos, "data.val": None})).val
    assert {image.split("/")[-2] for image in val.images} == {"2022"}


@pytest.mark.parametrize("steps", [3, 20])
def test_a_stream_is_taught_as_far_as_the_run_reads_it(settings, scenes, taught, steps, tmp_path, monkeypatch):
    monkeypatch.setattr("queuepretrain.data.pretraining.reader.MAX_INDEXED_SAMPLES", 0)
    monkeypatch.setattr("queuepretrain.data.shards.stream.HEAD_SAMPLES", 16)
    encoded, pooled = [], ImageTower.pooled
    monkeypatch.setattr(
        ImageTower, "pooled", lambda tower, pixels: encoded.append(len(pixels)) or pooled(tower, pixels)
    )
    qp.pack_data(scenes / "train.csv", tmp_path / "shards", shard_size=50)
    streamed = {"data.train": tmp_path / "shards", "data.val": None, "data.holdout": 0, "train.steps": steps}
    qp.pretrain("micro", **settings | streamed, cache={"folder": tmp_path / "cache"}, out=tmp_path / "run")
    assert sum(encoded) - 16 * steps <= min(16 + 16 * steps, 200)
    for side in ("teacher_images", "teacher_texts"):
        assert torch.cat([batch[side] for batch in taught]).norm(dim=1).min() > 0.99


def test_pretrained_towers_start_at_the_teachers_vectors(settings, trained, tmp_path):
    qp.export(trained, to="transformers", out=tmp_path / "towers")
    towers = {"image.model": str(tmp_path / "towers/image"), "text.model": str(tmp_path / "towers/text")}
    given = {key: value for key, value in settings.items() if key != "image.options"}
    run = qp.pretrain("tiny", **given | towers | {"train.steps": 1, "train.lr": 1e-9}, out=tmp_path / "run")
    assert figures(run, "teacher_cosine")[0] > 0.9


def test_an_aligned_student_keeps_its_space(settings, trained, tmp_path):
    given = settings | {"init": trained.path, "train.steps": 1, "train.lr": 1e-9, "text.lr": 1e-9, "text.word_lr": 1e-9}
    run = qp.pretrain("micro", **given, out=tmp_path)
    assert figures(run, "teacher_cosine")[0] > 0.85
    torch.testing.assert_close(weights(run), weights(trained), atol=1e-6, rtol=0)


def test_other_teachers_and_objectives(settings, coca, scenes, trained, tmp_path):
    write_transformers_siglip(tmp_path / "siglip")
    log = write_log(scenes, tmp_path / "log.csv", words=True)
    adapting = {key: value for key, value in settings.items() if key.startswith(("data.", "train.", "teacher."))}
    for preset, given in (
        ("micro", settings | {"teacher.model": tmp_path / "siglip", "teacher.size": 48, "queue.method": "momentum"}),
        ("clicks_micro", settings | {"teacher.model": coca.path, "data.train": log, "image.flip": True}),
        ("adapt", adapting | {"init": trained.path, "teacher.model": coca.path}),
    ):
        run = qp.pretrain(preset, **given | {"train.steps": 2}, out=tmp_path / preset)
        assert figures(run, "teacher_loss")[0] > 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"cache.gb": 1e-6}, "raise cache.gb"),
        ({"teacher.model": "vit_tiny_patch16_224"}, "starts with timm/"),
        ({"teacher.model": None}, "need teacher.model"),
        ({"objective": "coca", "data.captions": False}, "data.captions=false needs"),
    ],
)
def test_mistakes_are_named(settings, more, message, tmp_path):
    with pytest.raises(qp.UserError, match=message):
        qp.pretrain("micro", **settings | more, out=tmp_path)


@pytest.mark.parametrize("above", ["", "Spring photos, all of them\n\n", "sep=;\n"])
def test_a_table_of_paths_alone_is_read_under_a_title(settings, scenes, tmp_path, above):
    images = sorted(map(str, scenes.glob("train/*.png")))[:4]
    (tmp_path / "paths.csv").write_text(above + "\n".join(["image", *images]))
    data = {"data.train": tmp_path / "paths.csv", "data.val": None, "data.holdout": 0}
    assert len(read_splits(qp.pretrain_config("micro", **settings | data)).uncaptioned) == 4


def test_a_folder_with_no_teacher_is_told_of_one(small, scenes, tmp_path):
    with pytest.raises(qp.UserError, match=r"teacher\.model"):
        qp.pretrain("micro", **small | {"data.train": scenes / "val"}, out=tmp_path)
