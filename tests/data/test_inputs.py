"""Sets as they are found on people's disks, on the hub and in their programs."""

import json
import subprocess
import sys
import unicodedata

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pair_sets import CLASSES, class_folders, hub_parquet, items, png, put, put_images, put_parquet, put_tar, shade_of
from PIL import Image

import queuepretrain as qp
from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.data import remote
from queuepretrain.data.layout.walk import find_images
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.captions import read_pairs, read_rows
from queuepretrain.data.splits import read_splits
from queuepretrain.data.tables import parquet


def rows(data, **reading):
    pairs = read_pairs(as_source(data), ReadConfig(**reading), Skips())
    return [(shade_of(pairs.images[image]), pairs.texts[text]) for image, text in pairs.rows]


def expected(shades):
    return [(shade, f"shade {shade}") for shade in shades]


def splits_of(data, **settings):
    return read_splits(qp.pretrain_config(data={"train": data, **settings}))


def test_a_stray_archive_does_not_replace_a_folders_pairs(tmp_path):
    class_folders(tmp_path, {"": items(range(10))}, ".")
    put_tar(tmp_path / "backup.tar", {"0.png": png(99), "0.txt": "old"})
    report = qp.check_data(tmp_path)
    assert (report["pairs"], report["left_out"]) == (10, {"unread .tar files": 1})
    (tmp_path / "backup.tar").rename(tmp_path / "00000.tar")
    with pytest.raises(qp.UserError, match=r"both shards \(00000.tar\) and 10 images"):
        qp.check_data(tmp_path)


def test_thumbnails_links_back_and_runs_are_left_out(tmp_path):
    folder, skips = tmp_path / "set", Skips()
    for name in (
        "cat/a.png",
        "cat/@eaDir/a.png/THUMB.png",
        "#recycle/b.png",
        "run/curves.png",
        "cat/b.cr2",
        "../far/c.png",
    ):
        put(folder / name, png(1))
    put(folder / "run/run.json", "{}")
    put(folder / "run/config.yaml", "")
    for link, target in (("self", folder), ("cat/up", tmp_path), ("alias", folder / "cat"), ("dog", tmp_path / "far")):
        (folder / link).symlink_to(target)
    assert find_images(folder, skips=skips) == [folder / "cat/a.png", folder / "dog/c.png"]
    assert skips.left_out == {
        "system folders (#recycle)": 1, "system folders (@eaDir)": 1, "links back into the folder": 3, "run folders": 1,
        "unread .cr2 files": 1,
    }  # fmt: skip


def test_heic_is_decoded_and_a_stub_is_counted(tmp_path):
    import pillow_heif

    for name, shade in (("a", 40), ("b", 200)):
        pillow_heif.from_pillow(Image.new("RGB", (64, 64), (shade,) * 3)).save(tmp_path / f"{name}.HEIC")
        put(tmp_path / f"{name}.txt", name)
    assert [shade for shade, _ in rows(tmp_path)] == pytest.approx([40, 200], abs=3)
    put(tmp_path / "c.heic", b"\0\0\0\x18ftypheic" + bytes(40))
    put(tmp_path / "c.txt", "c")
    assert qp.check_data(tmp_path)["unreadable_images"] == 1


def test_names_find_files_in_another_unicode_form_case_or_folder(tmp_path):
    put(tmp_path / unicodedata.normalize("NFD", "été/café.png"), png(1))
    put(tmp_path / "b.PNG", png(2))
    assert rows(put(tmp_path / "t.csv", "image,text\nété/café.png,shade 1\nb.png,shade 2")) == expected([1, 2])
    put_images(tmp_path / "export/images/train", items([3, 4]))
    table = "image,text\nC:\\upload\\im_003.png,shade 3\n/data/upload/1/im_004.png,shade 4"
    assert rows(put(tmp_path / "export/t.csv", table)) == expected([3, 4])
    other_part = put(tmp_path / "export/t.csv", "image,text\nval/im_003.png,x")
    assert qp.check_data(other_part)["unreadable_images"] == 1


def test_ids_find_their_files_and_a_parts_table_finds_the_parts_folder(tmp_path):
    put(tmp_path / "images/train/7.png", png(1))
    put(tmp_path / "images/val/7.png", png(2))
    assert rows(put(tmp_path / "annotations/val.csv", "image,text\n7.png,shade 2")) == expected([2])
    assert rows(put(tmp_path / "train.csv", "id,text\n7,shade 1"), image_column="id") == expected([1])


def test_a_column_of_arrays_is_kept_beside_the_captions():
    records = [{"image": png(1), "vector": np.zeros(3), "title": "x"}]
    found = read_rows(as_source(records), ReadConfig(), Skips(), with_columns=True)
    assert list(found.named_columns()) == ["vector", "title"]


def test_flickr30ks_table_with_its_broken_row(tmp_path):
    put_images(tmp_path / "flickr30k_images", items([0, 1]))
    lines = [
        "image_name| comment_number| comment",
        "im_000.png| 0| A , b .",
        "im_000.png| 1   Lost .",
        "im_001.png| 0| C",
    ]
    table = put(tmp_path / "results.csv", "\n".join(lines))
    assert (rows(table), qp.check_data(table)["empty_rows"]) == ([(0, "A , b ."), (1, "C")], 1)


def test_several_captions_in_columns_or_in_a_printed_list(tmp_path):
    put(tmp_path / "a.png", png(1))
    both = [(1, "x"), (1, "it's, y")]
    assert rows(put(tmp_path / "t.csv", 'image,Caption 1,Caption 2,Caption 3\na.png,x,,"it\'s, y"')) == both
    assert rows(put(tmp_path / "t.csv", 'image,de,en\na.png,"it\'s, y",x'), text_column="en,de") == both
    for between in (", ", " "):
        assert rows(put(tmp_path / "t.csv", f'image,captions\na.png,"[\'x\'{between}""it\'s, y""]"')) == both
    assert rows(put(tmp_path / "t.csv", "image,text\na.png,['x']\na.png,[new] cap")) == [(1, "['x']"), (1, "[new] cap")]


def test_a_blank_row_keeps_its_place_for_embed(tmp_path):
    for table in ("caption\na\n\nb\n", 'caption\na\n""\nb\n', "id,caption\n1,a\n,\n3,b\n"):
        assert read_rows(put(tmp_path / "t.csv", table), ReadConfig(), Skips()).texts == ["a", "", "b"]


def test_yolos_label_files_are_no_captions(tmp_path):
    put(tmp_path / "a.png", png(1))
    put(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.1 0.1\n")
    with pytest.raises(qp.UserError, match="YOLO's label files"):
        qp.check_data(tmp_path)


def test_the_hubs_objects_take_their_declared_names(tmp_path):
    import datasets

    objects = {"bbox": datasets.List(datasets.List(datasets.Value("int32")))}
    objects["category"] = datasets.List(datasets.ClassLabel(names=CLASSES))
    cells = {"image": [png(1)], "objects": [{"bbox": [[0, 0, 3, 3]], "category": [1]}]}
    dataset = datasets.Dataset.from_dict(cells, datasets.Features(image=datasets.Image(), objects=objects))
    dataset.to_parquet(tmp_path / "a.parquet")
    for data in (dataset, tmp_path):
        assert qp.check_data(data, task="detection")["classes"] == CLASSES


def test_half_an_emoji_is_dropped(tmp_path):
    put(tmp_path / "a.png", png(1))
    assert rows(put(tmp_path / "t.jsonl", r'{"image": "a.png", "text": "\ud83d\ude00 cut \ud83d"}')) == [(1, "😀 cut")]


def test_shard_members_by_longer_names(tmp_path):
    members = {f"s{n}.input.png": png(n) for n in range(4)} | {f"s{n}.outputs.txt": f"shade {n}" for n in range(4)}
    assert rows(put_tar(tmp_path / "shard-0.tar", members)) == expected(range(4))
    with pytest.raises(qp.UserError, match=r"members: 1 \.png, 1 \.npy"):
        rows(put_tar(tmp_path / "shard-0.tar", {"a.png": png(1), "a.npy": "x"}))


TWO_WITH_ONE_ID = {"images": [{"id": 7, "file_name": "a.png"}, {"id": 7, "file_name": "b.png"}], "annotations": []}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cap.json", json.dumps(TWO_WITH_ONE_ID), "two images have the id 7"),
        ("chat.json", '[{"image": "a.png", "conversations": [{"from": "gpt", "value": "x"}]}]', "conversations"),
        ("gcc.tsv", "a , b , c , d\thttps://example.invalid/0.jpg\n" * 3, "URLs.*img2dataset"),
        ("urls.csv", "url,caption\nhttps://example.invalid/0.jpg,x", "URLs.*img2dataset"),
        ("deep.json", "[" * 100_000, "nested too deeply"),
        ("deep.jsonl", '{"image": "a.png", "text": ' + "[" * 700 + "]" * 700 + "}", "lists within a list"),
        pytest.param("deep.jsonl", "[" * 10**6, "nested", id="deeper"),
        ("cut.csv.gz", "image,text", "not a whole gzip"),
        ("set.zip", b"PK\x03\x04\xff", "compressed archive: unpack it"),
        ("000.tar.gz", b"\x1f\x8b", "compressed archive: unpack it"),
        ("a.png", png(0), "is one image"),
        ("data.yaml", "names: [a]", "the task is detection or segmentation"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_refusals_name_the_true_cause(tmp_path, name, content, message):
    with pytest.raises(qp.UserError, match=message):
        qp.check_data(put(tmp_path / name, content))


def test_a_row_group_is_decoded_once_however_its_images_are_drawn(tmp_path, monkeypatch):
    images = splits_of(put_parquet(tmp_path / "a.parquet", items(range(30)), rows_a_group=10)).train.images
    decoded, contents = [], parquet._contents
    monkeypatch.setattr(parquet, "_contents", lambda *where: decoded.append(where[2]) or contents(*where))
    order = np.random.default_rng(0).permutation(60) % 30
    assert [shade_of(images[row]) for row in order] == order.tolist()
    assert sorted(decoded) == [0, 1, 2]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Answers for hf:// from memory, and gives the function that uploads a folder."""

    class Hub(MemoryFileSystem):
        protocol, store, pseudo_dirs = "hf", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.removeprefix("hf://").strip("/")

        def unstrip_protocol(self, name):
            return f"hf:/{name}"

    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (Hub(), Hub._strip_protocol(url)))
    monkeypatch.setenv(remote.CACHE_VARIABLE, str(tmp_path / "cache"))
    return lambda folder: Hub().put(str(folder), "/datasets/me/set", recursive=True)


def test_a_hub_repository_by_its_name_a_pattern_or_a_file(hub, tmp_path):
    hub(hub_parquet(tmp_path / "set", {"train": items(range(5)), "validation": items([7, 8]), "test": items([9, 10])}))
    for name in ("", "/data", "/data/*.parquet"):
        splits = splits_of(f"hf://datasets/me/set{name}")
        assert [list(map(shade_of, part.images)) for part in (splits.train, splits.val)] == [[0, 1, 2, 3, 4], [7, 8]]
    assert rows("hf://datasets/me/set/data/test-00001-of-00002.parquet") == expected([10])
    with pytest.raises(qp.UserError, match="does not exist"):
        rows("hf://datasets/me/set/data/none.parquet")


def test_a_large_parquet_set_streams_with_few_files_on_the_disk(hub, small, tmp_path, monkeypatch):
    for number in range(12):
        put_parquet(tmp_path / f"set/train-{number:05}.parquet", items(range(10 * number, 10 * number + 10)))
    hub(tmp_path / "set")
    monkeypatch.setattr("queuepretrain.data.shards.stream.MAX_UNPACKED_BYTES", 0)
    config = qp.pretrain_config("micro", **small | {"data.train": "hf://datasets/me/set", "data.val": None})
    data = qp.PairDataModule(config, qp.DualEncoder.from_config(config))
    seen = data.train.of_step(0, data.splits.samples, 0, None, False)["pixels"][:, 0, 0, 0].tolist()
    assert sorted(seen) == list(range(114)) != seen
    assert list(map(shade_of, data.splits.val.images)) == list(range(114, 120))
    assert len(list((tmp_path / "cache").glob("*.c*"))) <= remote.FILES_KEPT


def test_a_list_of_sources_keeps_each_ones_parts(tmp_path):
    first = class_folders(tmp_path / "a", {"train": items([0, 1]), "val": items([2]), "test": items([3])})
    second = put_parquet(tmp_path / "b.parquet", items([4, 5]))
    splits = splits_of([first, str(second)])
    assert [sorted(map(shade_of, part.images)) for part in (splits.train, splits.val)] == [[0, 1, 4, 5], [2]]
    assert rows([first, second]) == expected([2, 4, 5])


def test_records_hold_paths_bytes_arrays_or_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [
        "0.png",
        put(tmp_path / "1.png", png(1)),
        png(2),
        np.full((4, 4, 3), 3, np.uint8),
        Image.new("L", (4, 4), 4),
    ]
    put(tmp_path / "0.png", png(0))
    assert rows([{"image": image, "text": f"shade {n}"} for n, image in enumerate(images)]) == expected(range(5))
    for wrong, message in (([], "empty"), (7, "expected a path"), ([{"image": object(), "text": "x"}], "is a object")):
        with pytest.raises(qp.UserError, match=message):
            rows(wrong)


def test_a_dataset_trains_and_is_scored(small, tmp_path):
    import datasets

    features = datasets.Features(
        img=datasets.Image(), text=datasets.Value("string"), label=datasets.ClassLabel(names=CLASSES)
    )
    cells = {"img": [png(n) for n in range(9)], "text": [f"shade {n}" for n in range(9)], "label": [0, 1, 2] * 3}
    dataset = datasets.Dataset.from_dict(cells, features)
    assert rows(dataset.select([5, 2])) == expected([5, 2])
    assert qp.check_data(dataset, task="classification")["classes"] == CLASSES
    parts = datasets.DatasetDict(train=dataset.select(range(6)), test=dataset.select(range(6, 9)))
    assert rows(parts) == expected([6, 7, 8])
    settings = small | {
        "data.train": parts["train"],
        "data.val": parts["test"],
        "train.steps": 2,
        "out": tmp_path / "run",
    }
    run = qp.pretrain("micro", **settings)
    assert qp.evaluate(run, parts)["mean_recall"] == pytest.approx(run.metrics["mean_recall"])
    with pytest.raises(qp.UserError, match="other data"):
        qp.pretrain("micro", **settings | {"data.train": dataset})
    with pytest.raises(qp.UserError, match="data in memory"):
        qp.pretrain("micro", **settings | {"train.devices": 2, "out": tmp_path / "two"})


def test_a_run_says_what_it_read_and_how_many_captions_are_cut(small, tmp_path, cli):
    folder = class_folders(
        tmp_path / "set", {"train": items(range(4)), "val": items([5, 6]), "test": items([7])}, "{split}"
    )
    for name, end in (("im_000", "red"), ("im_001", "blue")):
        put(folder / f"train/{name}.txt", "on white " * 40 + end)
    put(folder / "train/scan.cr2", "")
    assert qp.check_data(folder)["cut_captions"] == 0.5
    settings = {key: value for key, value in small.items() if key != "image.options"} | {
        "data.train": folder,
        "data.val": "",
        "train.steps": 1,
    }
    said = cli("pretrain", "micro", *(f"{key}={value}" for key, value in settings.items()), f"out={tmp_path / 'run'}")[
        2
    ]
    for words in (
        "images with caption files: 4 training pairs of 4 images; 2 validation pairs of 2 images (the set's own)",
        "left out 1 unread .cr2 files",
        "left out the test part (1 images)",
        "50.0% of the captions are cut at text.max_tokens=64, which makes some different ones the same",
    ):
        assert words in said


@pytest.mark.parametrize("task", [[], ["--task", "classification"]])
def test_data_check_needs_no_torch(tmp_path, task):
    hub_parquet(tmp_path, {"train": items(range(6)), "test": items([7, 8])})
    script = (
        "import sys; from queuepretrain.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    report = json.loads(
        subprocess.check_output([sys.executable, "-c", script, "data", "check", tmp_path, "--json", *task])
    )
    assert (report["images"], report["val_images"], report.get("classes")) == (6, 2, CLASSES if task else None)
