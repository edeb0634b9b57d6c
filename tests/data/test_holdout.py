"""Nothing that a run or its `init` trained on is held out, and a run knows its images."""

import json
import shutil

import numpy as np
import pytest
from pair_sets import class_folders, items, png, put, put_images, put_parquet, put_tar, shade_of
from PIL import Image

import queuepretrain as qp
from queuepretrain.config.loader import flatten, validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.holdout import held_out, held_out_by_position
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.refs import ImageBytes, exact_fingerprint, fingerprint
from queuepretrain.data.skips import Skips
from queuepretrain.data.splits import hold_out, read_splits


def table(folder, shades):
    put_images(folder, items(shades))
    return put(folder / "t.csv", "image,text\n" + "".join(f"{i.name},{i.captions[0]}\n" for i in items(shades)))


def config_of(data, init=None, out=None, **settings):
    return validate(PretrainConfig, flatten({"data": {"train": data, **settings}, "init": init, "out": out}))


def split(*arguments, **settings):
    return read_splits(config_of(*arguments, **settings))


def shades(pairs):
    return {int(text.split()[1]) for text in pairs.texts} if pairs else set()


def model_of(splits, folder):
    for name, content in (splits.model_files() | {"model.json": "{}"}).items():
        put(folder / "model" / name, content)
    return folder


def test_the_slice_is_the_same_in_any_order_and_any_form(tmp_path):
    held = shades(split(table(tmp_path / "a", range(100))).val)
    assert len(held) == 5
    assert shades(split(table(tmp_path / "b", range(99, -1, -1))).val) == held
    assert shades(split(put_parquet(tmp_path / "c.parquet", items(range(100)))).val) == held


@pytest.mark.parametrize(("before", "after"), [(0.05, 0.05), (0.05, 0.2), (0.3, 0.05), (0, 0.05)])
def test_nothing_that_init_or_its_init_trained_on_is_held_out(tmp_path, before, after):
    first = split(table(tmp_path / "a", range(150)), holdout=before)
    second = split(table(tmp_path / "b", range(150, 190)), model_of(first, tmp_path / "1"), holdout=0)
    third = split(table(tmp_path / "c", range(250)), model_of(second, tmp_path / "2"), holdout=after)
    assert len(shades(third.val)) == int(250 * after)
    assert not shades(third.val) & (shades(first.train) | shades(second.train) | shades(third.train))


def test_with_no_unseen_image_there_is_no_validation(tmp_path, caplog):
    data = table(tmp_path, range(100))
    init = model_of(split(data, holdout=0), tmp_path / "run")
    assert (split(data, init).val, "none can be held out" in caplog.text) == (None, True)
    assert "was trained on 9 validation" in split(data, init, val=table(tmp_path / "v", range(91, 105))).skips.notes[-1]


def test_a_trained_model_carries_its_record(trained, scenes, tmp_path):
    assert split(scenes / "train.csv").val
    assert split(scenes / "train.csv", shutil.copytree(trained.model, tmp_path / "moved")).val is None


def test_the_cap_passes_over_seen_images():
    marks = np.random.default_rng(0).integers(1, 2**63, 60_000).astype(np.uint64)
    trained = np.concatenate([~held_out(marks[:30_000], 0.05), np.zeros(30_000, bool)])
    held = held_out(marks, 0.05, trained)
    assert (held.sum(), (held & trained).sum()) == (1000, 0)


def test_a_second_slice_is_another(tmp_path):
    pairs = split(table(tmp_path, range(200)), holdout=0).train
    (rest, first), (_, second) = hold_out(pairs, 0.2, most=30), hold_out(pairs, 0.2, most=30, salt=1)
    assert (len(rest), len(first), len(second), shades(rest) & shades(first)) == (170, 30, 30, set())
    assert len(shades(first) & shades(second)) < 15


@pytest.mark.parametrize("most_indexed", [0, 1000])
def test_packed_images_are_known_by_their_originals(tmp_path, monkeypatch, most_indexed):
    monkeypatch.setattr("queuepretrain.data.pretraining.reader.MAX_INDEXED_SAMPLES", most_indexed)
    data = table(tmp_path / "a", range(200))
    for shade in range(200):  # large enough to be resized
        Image.new("L", (20, 20), shade).save(tmp_path / f"a/im_{shade:03}.png")
    qp.pack_data(data, tmp_path / "packed", size=16, shard_size=50)
    packed, plain = split(tmp_path / "packed"), split(data)
    assert shades(packed.val) == shades(plain.val) != set()
    assert shades(split(data, model_of(packed, tmp_path / "1"), holdout=0.3).val) == shades(plain.val)
    assert split(tmp_path / "packed", model_of(split(data, holdout=0), tmp_path / "2")).val is None


def test_pack_keeps_a_sets_own_parts(tmp_path):
    class_folders(tmp_path / "set", {"train": items(range(50)), "val": items([60, 61, 62]), "test": items([70])})
    qp.pack_data(tmp_path / "set", tmp_path / "packed")
    for data in (tmp_path / "packed", tmp_path / "packed/*.tar"):
        assert (shades(split(data).train), shades(split(data).val)) == (set(range(50)), {60, 61, 62})


def shard(path, numbers):
    members = {f"{n}_{shade}.png": png(shade) for n, shade in enumerate(numbers)}
    put_tar(path, members | {f"{n}_{shade}.txt": f"shade {shade}" for n, shade in enumerate(numbers)})


def test_a_stream_holds_out_nothing_that_it_or_its_init_trained_on(small, tmp_path, monkeypatch):
    monkeypatch.setattr("queuepretrain.data.pretraining.reader.MAX_INDEXED_SAMPLES", 0)
    shard(tmp_path / "set/00.tar", [*range(48), 97, 96])  # with copies of the last two
    shard(tmp_path / "set/01.tar", range(48, 98))
    config = qp.pretrain_config("micro", **small | {"data.train": tmp_path / "set", "data.val": None})
    data = qp.PairDataModule(config, qp.DualEncoder.from_config(config))
    assert set(data.train.of_step(0, 95, 0, None, False)["pixels"][:, 0, 0, 0].tolist()) == set(range(93))
    init = model_of(data.splits, tmp_path / "run")
    assert shades(split(tmp_path / "set", init, holdout=0.3).val) == shades(data.splits.val) == set(range(93, 98))
    shard(tmp_path / "set/00.tar", [*range(100, 148), 97, 96])
    assert split(tmp_path / "set").digest() != data.splits.digest()


def test_the_digest_covers_the_images_and_not_their_place(tmp_path):
    data = table(tmp_path / "a", range(20))
    digest = split(data).digest()
    assert split(shutil.copytree(tmp_path / "a", tmp_path / "b") / "t.csv").digest() == digest
    put(tmp_path / "b/im_003.png", png(4))
    put(tmp_path / "b/im_004.png", png(3))
    put(tmp_path / "a/im_003.png", png(99))
    assert len({digest, split(data).digest(), split(tmp_path / "b/t.csv").digest()}) == 3
    with_val = [split(data, val=tmp_path / "b/t.csv").digest()]
    put(tmp_path / "b/im_004.png", png(98))
    assert split(data, val=tmp_path / "b/t.csv").digest() not in with_val


def test_large_files_that_differ_in_one_byte_are_two_images(tmp_path):
    for start in (b"BM", b"\xff\xd8"):
        contents = [start + bytes(99_000) + end for end in (b"a", b"b", b"a")]
        files = [str(put(tmp_path / str(n), content)) for n, content in enumerate(contents)]
        assert Fingerprints.of(files, Skips()).first.tolist() == [0, 1, 0]
        stored = ImageBytes("x", contents[0])
        assert (fingerprint(stored), exact_fingerprint(stored)) == (fingerprint(files[0]), exact_fingerprint(files[0]))
        assert exact_fingerprint(files[0]) != exact_fingerprint(files[1])


def released_run(folder, data, everything):
    """A finished run as format 1 left it, and the shades that it held out."""
    pairs = Pairs.of([item.name for item in everything], [item.captions[0] for item in everything])
    held = held_out_by_position(len(pairs), 0.05)
    settings = flatten(config_of(data, out=folder).model_dump(mode="json"))
    put(
        folder / "run.json",
        json.dumps({"settings": settings, "data": pairs.select(~held).digest() + pairs.select(held).digest()}),
    )
    put(folder / "model/model.json", "{}")
    return folder, shades(pairs.select(held))


def test_a_released_run_keeps_its_split_where_the_set_has_parts(tmp_path):
    data = class_folders(tmp_path / "set", {"train": items(range(80)), "val": items(range(80, 100))}, "{split}")
    run, held = released_run(tmp_path / "run", data, items(range(100)))
    resumed = split(data, out=run)
    assert (set(map(shade_of, resumed.val.images)), len(resumed.train)) == (held, 95)
    assert resumed.digest() == json.loads((run / "run.json").read_text())["data"]
    (data / "val/im_099.png").unlink()
    with pytest.raises(qp.UserError, match="earlier version with other data"):
        split(data, out=run)


def test_a_released_inits_images_are_found_from_its_run(tmp_path, caplog):
    data = table(tmp_path / "a", range(100))
    run, held = released_run(tmp_path / "run", data, items(range(100)))
    assert shades(split(data, run, holdout=0.2).val) == held
    table(tmp_path / "a", range(120))  # which rows it saw is no longer known, so all of them count
    assert shades(split(table(tmp_path / "b", range(125)), run / "model").val) == set(range(120, 125))
    shutil.rmtree(tmp_path / "a")
    assert split(tmp_path / "b/t.csv", run).val
    assert "no record of its training images" in caplog.text
