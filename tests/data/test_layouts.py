"""Random sets, written in each layout, are read back with the same parts and rows."""

import random
from functools import partial

import pair_sets
import pytest
from pair_sets import CLASSES, Item, class_folders, items, put, shade_of

import queuepretrain as qp
from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.data.layout.parts import split_of
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.captions import read_pairs, read_rows
from queuepretrain.data.sources.labels import labelled_columns, labelled_rows, single_labels
from queuepretrain.data.sources.recognise import open_source, training_and_validation
from queuepretrain.data.splits import read_splits
from queuepretrain.generated.scenes import random_scenes, write_captioned

NAMES = [("train", "Training", "TRAIN"), ("val", "valid", "Validation", "dev"), ("test", "Testing")]
WORDS = ["red", "café", 'a 24" screen', "one, two", "N/A", "007", "猫", "it's", "x;y"]
PLACES = (
    "{split}/{label}", "images/{split}/{label}", "{split}/images/{label}", "{label}s/{split}",
    "seg_{split}/seg_{split}/{label}",
)  # fmt: skip
FOLDERS = [*(partial(class_folders, place=place) for place in PLACES), pair_sets.listed, pair_sets.named_by_part]
WITH_LABELS = [
    pair_sets.tables_by_name, pair_sets.split_column, pair_sets.spreadsheet, pair_sets.hub_image_folder,
    pair_sets.metadata_at_the_root, pair_sets.hub_parquet, pair_sets.parquet_pattern, pair_sets.shards_with_json,
    pair_sets.records, pair_sets.one_table_of_a_folder,
]  # fmt: skip


def random_set(seed):
    """The parts by name, and those that train and validate."""
    draw = random.Random(seed)
    shades = iter(draw.sample(range(256), 30))

    def item(label):
        return Item(next(shades), [" ".join(draw.sample(WORDS, 3)) for _ in range(draw.randint(1, 3))], label)

    kinds = [NAMES, NAMES[:2], NAMES[::2], NAMES[:1]][seed % 4]
    parts = {draw.choice(names): [item(n % 3) for n in range(draw.randint(3, 7))] for names in kinds}
    train, val = [*parts.values(), []][:2]
    return dict(draw.sample(list(parts.items()), len(parts))), train, val


def rows(pairs):
    return sorted((shade_of(pairs.images[i]), pairs.texts[t]) for i, t in pairs.rows) if pairs else []


def name_of(write):
    return getattr(write, "__name__", None) or write.keywords["place"]


@pytest.mark.parametrize(
    "write", [*WITH_LABELS, *FOLDERS, pair_sets.karpathy, pair_sets.coco, pair_sets.flickr], ids=name_of
)
def test_captions_are_read_back_in_their_parts(tmp_path, write):
    def written(part):
        return sorted((item.shade, text) for item in part for text in item.captions[: 1 if write in FOLDERS else 3])

    for seed in range(8):
        parts, train, val = random_set(seed)
        data = write(tmp_path / str(seed), parts)
        splits = read_splits(qp.pretrain_config(data={"train": data}))
        assert (rows(splits.train), rows(splits.val)) == (written(train), written(val))
        assert rows(read_pairs(as_source(data), ReadConfig(), Skips())) == written(val or train)
        everything = read_rows(as_source(data), ReadConfig(), Skips()).images
        assert set(map(shade_of, everything)) == {item.shade for part in parts.values() for item in part}


@pytest.mark.parametrize("write", [*WITH_LABELS, *FOLDERS], ids=name_of)
def test_labels_are_read_back_in_their_parts(tmp_path, write):
    for seed in range(8):
        parts, *expected = random_set(seed)
        data = as_source(write(tmp_path / str(seed), parts))
        source = open_source(data, ReadConfig(), Skips(), labelled_columns(ReadConfig()))
        for part, written in zip(training_and_validation(source), expected, strict=True):
            images, labels, _ = labelled_rows(part) if part else ([], [], None)
            found = {(shade_of(image), label.removesuffix("s")) for image, label in zip(images, labels, strict=True)}
            assert found == {(item.shade, CLASSES[item.label]) for item in written}


@pytest.mark.parametrize(
    ("name", "split"),
    [("train2017", "train"), ("Training", "train"), ("train-00000-of-00001-1f3e", "train"), ("captions_val2014", "val"),
     ("devImages", "val"), ("TESTING", "test"), ("test-dev2017", "test"), ("strain", None),
     ("trainingset", "train"), ("testdata", "test"), ("holdout", "test"), ("contest", None), ("invalid", None)],
)  # fmt: skip
def test_split_names(name, split):
    assert split_of(name) == split


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("bullet_train", "test_tube"), ("invalid", "valid"), ("control", "placebo", "test")]
)
def test_a_class_is_no_part(tmp_path, classes):
    for shade, name in enumerate(classes):
        put(tmp_path / name / "a.png", pair_sets.png(shade))
    train, val = training_and_validation(open_source(tmp_path, ReadConfig(), Skips(), labelled_columns(ReadConfig())))
    assert (labelled_rows(train).labels, val) == (list(classes), None)


def test_a_test_part_is_never_trained_on(tmp_path, cli):
    class_folders(tmp_path / "a", {"test": items(range(6))})
    with pytest.raises(qp.UserError, match="no training part, only test"):
        read_splits(qp.pretrain_config(data={"train": tmp_path / "a"}))
    report = qp.check_data(tmp_path / "a")
    assert (report["images"], report["val_images"]) == (0, 6)
    class_folders(tmp_path / "b", {"train": items(range(6)), "test": items(range(6, 9))})
    splits = read_splits(qp.pretrain_config(data={"train": tmp_path / "b", "val": tmp_path / "a"}))
    assert (len(splits.train), len(splits.val), splits.skips.notes[0]) == (6, 6, "left out the test part (3 images)")


def test_a_set_that_the_hub_files_under_test_follows_its_split_column(tmp_path):
    column = ["train"] * 4 + ["val"] * 2 + ["test"]
    pair_sets.put_parquet(tmp_path / "data/test-00000-of-00001.parquet", items(range(7)), split=column)
    report = qp.check_data(tmp_path)
    assert (report["images"], report["val_images"]) == (4, 2)


def test_what_is_ambiguous_is_refused(tmp_path):
    for config in ("en", "de"):
        pair_sets.put_parquet(tmp_path / f"hub/{config}/train-00000-of-00001.parquet", items(range(3)))
    for name in ("new.csv", "old.csv"):
        put(tmp_path / "two" / name, "image,caption\na.png,x")
    class_folders(tmp_path / "extra", {"train": items(range(3)), "extra": items(range(3, 6))})
    for folder, message in (("hub", "several sets"), ("two", r"several tables \(new.csv, old.csv")):
        with pytest.raises(qp.UserError, match=message):
            qp.check_data(tmp_path / folder)
    with pytest.raises(qp.UserError, match="may be a class or a part"):
        qp.check_data(tmp_path / "extra", task="classification")


def test_a_set_for_scoring_alone_is_checked_for_a_task_too(tmp_path):
    report = qp.check_data(pair_sets.shards_with_json(tmp_path, {"test": items(range(6))}), task="classification")
    assert (report["images"], report["val_images"], report["classes"]) == (0, 6, CLASSES)
    assert "has no training part, only test" in report["notes"][-1]


def test_parts_with_names_of_their_own_do_not_pass_for_classes(tmp_path):
    class_folders(tmp_path, {"entrenamiento": items(range(6)), "prueba": items(range(6, 12))})
    with pytest.raises(qp.UserError, match="entrenamiento, prueba each hold apple, train, zebra"):
        qp.check_data(tmp_path, task="classification")
    assert qp.check_data(tmp_path, task="classification", classes="entrenamiento,prueba")["images"] == 12
    skips = Skips()
    single_labels(open_source(tmp_path, ReadConfig(), skips, labelled_columns(ReadConfig())))
    assert "may be parts and not classes" in skips.notes[0]


def test_a_named_table_is_read_whole_and_says_what_looks_like_parts(tmp_path):
    parts = {"train": items(range(4)), "test": items([4, 5])}
    report = qp.check_data(pair_sets.one_table_of_a_folder(tmp_path / "a", parts) / "all.csv")
    assert (report["images"], "some lie under test/, train/" in report["notes"][0]) == (6, True)
    report = qp.check_data(pair_sets.split_column(tmp_path / "b", dict(enumerate(parts.values(), 1))))
    assert (report["images"], "(1, 2) names no train, val or test part" in report["notes"][0]) == (6, True)
    report = qp.check_data(pair_sets.split_column(tmp_path / "c", {"train": parts["train"], "query": parts["test"]}))
    assert (report["images"], report["val_images"]) == (4, 0)


def test_a_row_with_a_missing_file_is_no_training_part(tmp_path):
    table = write_captioned(tmp_path / "val.csv", random_scenes(6, 0, (16, 16)))
    (tmp_path / "pairs.csv").write_text(table.read_text() + "typo.png,a typo\n")
    table.unlink()
    report = qp.check_data(tmp_path)
    assert (report["images"], report["val_images"], len(report["problems"])) == (7, 0, 1)
