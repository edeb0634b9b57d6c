import json
import os
import shutil
import tarfile
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import webdataset
from PIL import Image
from s3_bucket import serving_s3

import queuepretrain as qp
from queuepretrain.data import remote
from queuepretrain.data.batching.loaders import StepLoader, batch_loader
from queuepretrain.data.splits import read_splits


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    for number in range(200):
        Image.new("L", (8, 8), number).save(folder / f"{number}.png")
    rows = [f"{number}.png,text {number}" for number in range(200)]
    (folder / "t.csv").write_text("\n".join(["image,caption", *rows]))
    qp.pack_data(folder / "t.csv", folder / "shards", shard_size=30)
    return folder / "shards"


@pytest.fixture(autouse=True)
def always_stream(monkeypatch, tmp_path):
    monkeypatch.setattr("queuepretrain.data.pretraining.reader.MAX_INDEXED_SAMPLES", 0)
    monkeypatch.setattr(remote, "FIRST_WAIT", 0)
    monkeypatch.setenv(remote.CACHE_VARIABLE, str(tmp_path))


@pytest.fixture
def flaky_server(packed, tmp_path):
    """Serves a copy of the shards. Each file's first GET is a 503, and a shard's second is cut short."""
    folder, asked = shutil.copytree(packed, tmp_path / "served"), Counter()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked[self.path] += 1
            if self.path.endswith("0_stats.json"):  # as a bucket answers for a missing key
                return self.send_error(403)
            return self.send_error(503) if asked[self.path] == 1 else super().do_GET()

        def copyfile(self, source, target):
            target.write(source.read(999 if asked[self.path] == 2 and self.path.endswith(".tar") else -1))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", folder
        server.shutdown()


def epoch_of(small, source, ranks=1, workers=0, batch=5):
    """The captions' numbers of one epoch, and the data module."""
    config = qp.pretrain_config("micro", **small | {"data.train": source, "data.val": None, "data.max_skipped": 0.5})
    data, seen = qp.PairDataModule(config, qp.DualEncoder.from_config(config)), []
    make_batch = partial(data.train.of_step, batch_size=batch, seed=0, chunk_size=None, few_shapes=False)
    for rank in range(ranks):
        load = partial(batch_loader, make_batch, workers=workers, pin=False)
        for one in StepLoader(load, data.splits.samples // (batch * ranks), rank, ranks):
            tokens = data.on_before_batch_transfer(one, 0)["texts"][0].tokens.tolist()
            seen += [int(data.tokenizer.decode(ids).split()[1]) for ids in tokens]
    return seen, data


def test_packed_shards_are_shuffled_resized_and_plain_webdataset(tmp_path, cli):
    for number in range(50):
        Image.new("RGB", (90, 60), (5 * number, 0, 0)).save(tmp_path / f"bottle_1.{number}l.png")
    rows = [f"bottle_1.{number // 2}l.png,{number}" for number in range(100)]
    (tmp_path / "t.csv").write_text("\n".join(["image,caption", *rows, "gone.png,x"]))
    code, out, _ = cli(
        "data", "pack", tmp_path / "t.csv", "--out", tmp_path / "p", "--size", 20, "--shard-size", 40, "--json"
    )
    assert (code, json.loads(out)["samples"], json.loads(out)["skipped_images"]) == (0, 100, 1)
    shards = [
        list(webdataset.WebDataset(str(p), shardshuffle=False).decode("pil"))
        for p in sorted((tmp_path / "p").glob("*.tar"))
    ]
    numbers = [[int(sample["txt"]) for sample in shard] for shard in shards]
    assert list(map(len, numbers)) == [32, 32, 32, 4]
    assert numbers[0] != sorted(numbers[0])
    assert not {n // 2 for n in numbers[-1]} & {n // 2 for shard in numbers[:-1] for n in shard}
    for sample in shards[0]:
        assert sample["jpg"].size == (30, 20)
        assert sample["jpg"].getpixel((9, 9))[0] == pytest.approx(5 * (int(sample["txt"]) // 2), abs=2)
    assert cli("data", "pack", tmp_path / "t.csv", "--out", tmp_path / "p")[0] == 2


@pytest.mark.parametrize(("pattern", "ranks", "workers"), [("", 2, 2), ("*.tar", 1, 0), ("{000000..000007}.tar", 2, 0)])
def test_each_sample_is_seen_once_an_epoch(small, packed, pattern, ranks, workers):
    seen, data = epoch_of(small, packed / pattern, ranks, workers)
    held = [int(text.split()[1]) for text in data.splits.val.texts]
    assert (len(held), sorted(seen + held)) == (10, list(range(200)))
    assert seen[:20] != [int(text.split()[1]) for text in data.splits.train.texts[:20]]


@pytest.mark.parametrize("pattern", ["", "/{000000..000007}.tar"])
def test_urls_stream_through_failures_as_the_folder_does(small, packed, flaky_server, tmp_path, monkeypatch, pattern):
    monkeypatch.setattr(remote, "FILES_KEPT", 5)
    assert epoch_of(small, flaky_server[0] + pattern, workers=2)[0] == epoch_of(small, packed)[0]
    assert len(list(tmp_path.glob("*.copy"))) <= 6


@pytest.mark.parametrize(("pattern", "may_list"), [("/{000000..000007}.tar", False), ("/*.tar", True), ("", True)])
def test_a_bucket_of_bare_shards_streams_as_the_folder_does(small, packed, tmp_path, monkeypatch, pattern, may_list):
    """No manifest and no _stats.json."""
    s3fs = pytest.importorskip("s3fs", reason="it pins fsspec and dateutil, so the dev extra leaves it out")
    folder = shutil.copytree(packed, tmp_path / "s3/bucket/set", ignore=shutil.ignore_patterns("*.json", "*prints"))
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serving_s3(tmp_path / "s3", may_list) as endpoint:
        client = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}
        client |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in client.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()  # each test has another endpoint
        seen = epoch_of(small, f"s3://bucket/set{pattern}", workers=int(not may_list))[0]
    assert len(seen) == 190 and seen == epoch_of(small, folder / "*.tar")[0]


def test_any_stores_own_not_found_is_believed_at_once(monkeypatch):
    asked = []

    def as_s3fs_does(_, path):
        asked.append(path)
        raise FileNotFoundError(path) from RuntimeError("NoSuchKey")

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.cat_file", as_s3fs_does)
    assert (remote.read_small("memory://set/0_stats.json"), len(asked)) == (None, 1)


@pytest.mark.parametrize("over_http", [False, True])
def test_damage_is_named_with_the_true_count(small, flaky_server, over_http):
    url, folder = flaky_server
    counts = [shard["samples"] for shard in json.loads((folder / "manifest.json").read_text())["shards"]]
    for name, cut in (("000000.tar", lambda m: m[8].offset_data + 5), ("000001.tar", lambda m: m[14].offset)):
        with tarfile.open(folder / name) as shard:
            (folder / name).write_bytes((folder / name).read_bytes()[: cut(shard.getmembers())])
    (folder / "000002.tar").unlink()
    seen, data = epoch_of(small, url if over_http else folder, batch=2 - over_http)
    lost = {problem.split(".tar")[0][-1]: count for problem, count in data.skips.lost.items()}
    assert lost == {"0": counts[0] - 4, "1": counts[1] - 7, "2": counts[2]}
    assert len(set(seen)) == len(seen) >= 189 - sum(lost.values())


def test_a_streamed_run_and_a_dead_server(small, flaky_server, tmp_path):
    run = qp.pretrain("micro", **small | {"data.train": flaky_server[0], "data.val": None}, out=tmp_path / "run")
    assert "mean_recall" in run.metrics
    assert qp.evaluate(run, f"{flaky_server[0]}/000007.tar")["images"] == 10
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as gone:
        url = f"http://127.0.0.1:{gone.server_port}/a.tar?signature=secret"
    with pytest.raises(qp.UserError, match=r"a\.tar after 6 attempts"):
        read_splits(qp.pretrain_config(data={"train": url}))
