import json
import shutil
import tarfile
from pathlib import Path

import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from pair_sets import png, put_tar

import queuepretrain as qp
from queuepretrain.config.data import ReadConfig
from queuepretrain.data.batching.order import rows_of_step
from queuepretrain.data.images import open_image
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.captions import read_pairs
from queuepretrain.data.splits import read_splits


def shades_and_texts(source, skips=None):
    pairs = read_pairs(Path(source), ReadConfig(), skips or Skips())
    return [(open_image(pairs.images[i]).getpixel((0, 0))[0], pairs.texts[t]) for i, t in pairs.rows]


def write_shard(path, shades):
    with webdataset.TarWriter(str(path)) as shard:
        for shade in shades:
            shard.write({"__key__": f"{shade:09}", "png": png(shade), "txt": f"shade {shade}", "json": {}})
    path.with_name(f"{path.stem}_stats.json").write_text(json.dumps({"successes": len(shades)}))


@pytest.fixture
def bottles(tmp_path):
    (tmp_path / "set" / "photos").mkdir(parents=True)
    (tmp_path / "set/photos/bottle_1.5l.png").write_bytes(png(1))
    (tmp_path / "set/photos/bottle_1.75l.png").write_bytes(png(2))
    return tmp_path / "set"


BOTTLES = [(1, "small"), (2, "large")]


def test_paths_are_relative_to_the_table_with_either_slash(bottles, tmp_path, monkeypatch):
    (bottles / "t.csv").write_text("image,caption\nphotos\\bottle_1.5l.png,small\n./photos/bottle_1.75l.png,large\n")
    monkeypatch.chdir(tmp_path)
    assert shades_and_texts("set/t.csv") == BOTTLES


def test_a_path_that_lacks_its_file_name_is_no_clip(bottles):
    (bottles / "t.csv").write_text("image,caption\nphotos/bottle_1.5l.png,small\nphotos/,no photo\n")
    assert shades_and_texts(bottles / "t.csv") == BOTTLES[:1]


def test_a_folder_with_text_files(bottles):
    (bottles / "photos/bottle_1.5l.txt").write_text("small\n")
    (bottles / "photos/bottle_1.75l.txt").write_text("\ufefflarge")
    (bottles / "photos/._bottle_1.5l.png").write_text("macOS metadata")
    (bottles / "photos/uncaptioned.png").write_bytes(png(3))
    skips = Skips()
    assert shades_and_texts(bottles, skips) == BOTTLES
    assert skips.empty_rows == 1


def test_coco_captions_in_cocos_layout(bottles):
    images = [{"id": 7, "file_name": "bottle_1.5l.png"}, {"id": 3, "file_name": "bottle_1.75l.png"}]
    notes = [{"image_id": 7, "caption": "small"}, {"image_id": 3, "caption": "large\n"}]
    (bottles / "annotations").mkdir()
    (bottles / "annotations/captions_photos.json").write_text(json.dumps({"images": images, "annotations": notes}))
    assert shades_and_texts(bottles / "annotations/captions_photos.json") == BOTTLES


def test_a_record_with_several_captions(bottles):
    (bottles / "metadata.jsonl").write_text('{"file_name": "photos/bottle_1.5l.png", "text": ["small", 7]}')
    assert shades_and_texts(bottles) == [(1, "small"), (1, "7")]


def test_no_break_spaces_and_nul_padding_are_cleaned(bottles):
    (bottles / "t.csv").write_text("image,text\nphotos/bottle_1.5l.png,a\xa0bottle \0", encoding="utf-8")
    assert shades_and_texts(bottles / "t.csv") == [(1, "a bottle")]


def test_a_shard_with_images_first_and_dots_in_its_keys(tmp_path):
    members = {"b_1.5l.png": png(1), "b_1.75l.png": png(2), "b_1.75l.txt": b"large", "b_1.5l.txt": b"small"}
    put_tar(tmp_path / "a.tar", members)
    skips = Skips()
    assert shades_and_texts(tmp_path / "a.tar", skips) == BOTTLES
    assert not skips.lost


@pytest.mark.parametrize("pattern", ["", "*.tar", "{00000..00002}.tar"])
def test_uneven_shards_give_each_sample_once(tmp_path, pattern):
    for number, shades in enumerate([range(10), range(10, 20), range(20, 23)]):
        write_shard(tmp_path / f"{number:05}.tar", shades)
    assert shades_and_texts(tmp_path / pattern) == [(shade, f"shade {shade}") for shade in range(23)]


def test_damaged_shards_are_named_with_the_number_lost(tmp_path):
    paths = [tmp_path / f"{number:05}.tar" for number in range(4)]
    for number, path in enumerate(paths):
        write_shard(path, range(10 * number, 10 * number + 10))
    with tarfile.open(paths[0]) as shard:
        members = shard.getmembers()
    paths[0].write_bytes(paths[0].read_bytes()[: members[3 * 4 + 1].offset_data + 5])
    paths[1].write_bytes(paths[1].read_bytes()[: members[3 * 7].offset])
    paths[2].unlink()
    skips = Skips()
    assert len(shades_and_texts(tmp_path, skips)) == 21
    assert {Path(problem.split(":")[0]).name: lost for problem, lost in skips.lost.items()} == {
        "00000.tar": 6,
        "00001.tar": 3,
        "00002.tar": 10,
    }
    assert skips.total == 40
    (tmp_path / "00001_stats.json").unlink()
    assert "cut short after 7 samples" in qp.check_data(paths[1])["problems"][0]


def test_the_held_out_slice_shares_no_image_even_under_another_name(tmp_path):
    for index in range(100):
        (tmp_path / f"{index}.png").write_bytes(png(index % 50))
    (tmp_path / "t.csv").write_text("image,text\n" + "".join(f"{n % 100}.png,text {n}\n" for n in range(300)))
    splits = read_splits(qp.pretrain_config(data={"train": tmp_path / "t.csv", "holdout": 0.2}))
    train, val = splits.train, splits.val
    train_bytes, val_bytes = ({Path(image).read_bytes() for image in pairs.images} for pairs in (train, val))
    assert (len(train), len(val), len(train_bytes), len(val_bytes)) == (240, 60, 40, 10)
    assert not train_bytes & val_bytes


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 9))
def test_each_row_is_seen_once_an_epoch(count, batch_size, seed):
    seen = [row for step in range(2 * count) for row in rows_of_step(step, batch_size, count, seed)]
    assert sorted(seen[:count]) == sorted(seen[count : 2 * count]) == list(range(count))


def test_data_check_reports_each_fault(bottles, cli):
    shutil.copy(bottles / "photos/bottle_1.5l.png", bottles / "copy.png")
    (bottles / "cut.png").write_bytes(png(9)[:45])
    rows = ["photos/bottle_1.5l.png,a", "copy.png,a", "cut.png,b", "gone.png,c", "copy.png,"]
    (bottles / "t.csv").write_text("\n".join(["image,text", *rows]))
    (bottles / "v.csv").write_text("image,text\ncopy.png,a")
    code, out, _ = cli("data", "check", bottles / "t.csv", "--val", bottles / "v.csv", "--json")
    report = json.loads(out)
    assert (code, report["unreadable_images"], report["empty_rows"], report["copied_images"]) == (1, 2, 1, 1)
    assert all(word in " ".join(report["problems"]) for word in ("cut.png", "gone.png", "1 validation images"))
    assert cli("data", "check", bottles / "v.csv")[0] == 0
