"""What `submit` sends, and what the server finds in an upload, is what training reads locally."""

import io
import json
import tarfile

import annotated_layouts as layouts
import pair_sets
import pyarrow
import pytest
from pair_sets import CLASSES, items, png, put, put_tar, shade_of
from pyarrow import parquet
from serving import files_under, zipped

import queuepretrain as qp
from queuepretrain.client.bundle import Bundle
from queuepretrain.data.splits import read_splits
from queuepretrain.server.store import read_images
from queuepretrain.tasks.splits import read_annotated_splits

PARTS = {"train": items(range(6)), "val": items([7, 8, 9]), "test": items([10, 11, 12])}


def uploaded(settings, folder):
    bundle = Bundle()
    sent = bundle.take(settings, is_clicks=False)
    with tarfile.open(fileobj=io.BytesIO(b"".join(bundle.chunks()))) as archive:
        archive.extractall(folder, filter="data")
    return sent | {key: folder / sent[key] for key in ("data.train", "data.val") if key in sent}


def two_sources(folder, parts):
    return [pair_sets.split_column(folder, parts), pair_sets.put_parquet(folder / "more.parquet", items([20, 21]))]


def shard_pattern(folder, parts):
    return pair_sets.shards_with_json(folder, parts) / "*/*.tar"


@pytest.mark.parametrize(
    "write",
    [pair_sets.spreadsheet, pair_sets.hub_parquet, pair_sets.parquet_pattern, pair_sets.karpathy, pair_sets.flickr,
     pair_sets.records, shard_pattern, two_sources],
)  # fmt: skip
def test_an_upload_reads_as_its_source_does(tmp_path, write):
    data = write(tmp_path / "set", PARTS)
    here, there = (
        read_splits(qp.pretrain_config(**settings))
        for settings in ({"data.train": data}, uploaded({"data.train": data}, tmp_path / "upload"))
    )
    assert (there.digest(), list(map(shade_of, there.val.images))) == (here.digest(), [7, 8, 9])


def test_declared_classes_keep_their_order(tmp_path):
    sent = uploaded({"task": "classification", "data.train": shard_pattern(tmp_path / "set", PARTS)}, tmp_path / "up")
    report = qp.check_data(sent["data.train"], task="classification", classes=sent["data.classes"])
    assert (report["classes"], report["images"], report["val_images"]) == (CLASSES, 6, 3)


def test_img2datasets_own_output_is_accepted(server, tmp_path):
    members = {f"{n:09}.png": png(n) for n in range(8)} | {f"{n:09}.txt": f"shade {n}" for n in range(8)}
    put_tar(tmp_path / "00000.tar", members)
    put(tmp_path / "00000_stats.json", json.dumps({"successes": 8}))
    parquet.write_table(
        pyarrow.table({"url": ["https://example.invalid"], "caption": ["x"]}), tmp_path / "00000.parquet"
    )
    job = server.post_job({path.name: path.read_bytes() for path in tmp_path.iterdir()}).json()
    assert (job["layout"], job["samples"], job["notes"]) == ("webdataset shards", 8, [])
    server.api.delete(f"/jobs/{job['id']}")


def test_a_hub_set_keeps_its_own_parts_and_lists_its_images_for_search(server, tmp_path):
    files = {"set.zip": zipped(files_under(pair_sets.hub_parquet(tmp_path, PARTS)))}
    job = server.post_job(files).json()
    listed = read_images(server.folder / "state/jobs" / job["id"])
    assert (job["samples"], list(map(shade_of, listed))) == (6, [0, 1, 2, 3, 4, 5, 7, 8, 9])
    server.api.delete(f"/jobs/{job['id']}")


def assert_the_same_there(task, data, folder):
    here, there = (
        read_annotated_splits(qp.finetune_config(init="random", **settings))
        for settings in ({"task": task, "data.train": data}, uploaded({"task": task, "data.train": data}, folder))
    )
    assert (there.train.classes, len(there.val), there.digest()) == (here.train.classes, len(here.val), here.digest())


@pytest.mark.parametrize(
    ("task", "write"),
    [("detection", write) for write in layouts.BOXES] + [("segmentation", write) for write in layouts.MASKS],
)
def test_an_upload_of_boxes_or_masks_reads_as_its_source_does(tmp_path, task, write):
    (tmp_path / "set").mkdir()
    for number, data in enumerate(write(tmp_path / "set", layouts.random_set(0))):
        if "*" in str(data):
            with pytest.raises(qp.UserError, match="name a file or a folder"):
                uploaded({"task": task, "data.train": data}, tmp_path)
        else:
            assert_the_same_there(task, data, tmp_path / f"upload{number}")


def test_a_part_brings_its_class_names_and_nothing_else_from_above(tmp_path):
    layouts.yolo_from_roboflow(tmp_path / "set", layouts.random_set(0))
    put(tmp_path / "set/diary.txt", "private")
    sent = uploaded({"task": "detection", "data.train": tmp_path / "set/train"}, tmp_path / "up")
    assert qp.check_data(sent["data.train"], task="detection")["classes"] == layouts.NAMES
    assert sorted(path.name for path in sent["data.train"].parent.iterdir()) == ["data.yaml", "train"]


def test_a_teachers_images_are_sent_without_their_other_columns(tmp_path):
    settings = {"data.train": pair_sets.split_column(tmp_path / "set", PARTS), "data.captions": "false"}
    sent = uploaded(settings | {"teacher.model": "any/teacher"}, tmp_path / "up")
    assert json.loads(sent["data.train"].read_text().splitlines()[0]).keys() == {"image", "split"}
    assert len(read_splits(qp.pretrain_config(**sent)).uncaptioned) == 6
