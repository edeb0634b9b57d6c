import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from click_logs import write_log
from published_models import write_transformers_clip
from serving import TOKEN, Server, wait_until

import queuepretrain as qp
from queuepretrain.client.connection import Connection
from queuepretrain.data.splits import read_splits
from queuepretrain.files import write_text


def same_weights(*folders):
    return len({Path(folder, "model.safetensors").read_bytes() for folder in folders}) == 1


def picture(path):
    return "images", (path.name, path.read_bytes())


def test_a_server_starts_without_torch(tmp_path):
    script = (
        "import sys, uvicorn, queuepretrain as qp; uvicorn.run = lambda *_, **__: print('torch' in sys.modules);"
        "qp.serve(folder=sys.argv[1])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == ["False"]


def test_submit_gives_the_local_runs_model_without_importing_torch(server, small, scenes, tmp_path):
    script = (
        "import sys; from queuepretrain.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    words = [
        "submit",
        server.url,
        "train.csv",
        "--out",
        tmp_path / "m",
        "--preset",
        "small",
        "data.val=val.csv",
        "--json",
    ]
    environment = os.environ | {"QUEUEPRETRAIN_TOKEN": TOKEN}
    result = json.loads(subprocess.check_output([sys.executable, "-c", script, *words], cwd=scenes, env=environment))
    local = qp.pretrain("micro", **small, out=tmp_path / "local")
    assert same_weights(tmp_path / "m", local.model)
    assert result["mean_recall"] == local.metrics["mean_recall"]
    qp.submit(server.url, job=result["job"], out=tmp_path / "again", token=TOKEN)
    assert same_weights(tmp_path / "again", local.model)


def test_many_clients_get_their_own_vectors_despite_a_broken_call(server, served, scenes):
    (job, folder), files = served["pretrain"], sorted((scenes / "val").iterdir())[:24]
    model, calls = qp.load(folder), [picture(file) for file in files] + [("images", ("bad.png", b"no"))]

    def embed(call):
        return server.api.post(f"/jobs/{job}/embed", files=[call], data={"texts": [call[1][0]]})

    with ThreadPoolExecutor(16) as pool:
        *replies, broken = pool.map(embed, calls)
    assert (broken.status_code, "bad.png" in broken.text) == (422, True)
    for side, expected in (
        ("image", model.encode_images(files)),
        ("text", model.encode_texts([f.name for f in files])),
    ):
        np.testing.assert_allclose([reply.json()[side][0] for reply in replies], expected, atol=1e-5)


def test_every_kind_of_model_answers_as_it_does_locally(server, served, scenes):
    image = scenes / "val/00003.png"
    for kind, options in [
        ("pretrain", {"labels": ["white", "grey"]}),
        ("captions", {}),
        ("detection", {"min_score": 0}),
        ("segmentation", {}),
    ]:
        job, folder = served[kind]
        reply = server.api.post(f"/jobs/{job}/predict", files=[picture(image)], data=options).json()
        assert reply == [qp.predict(folder, image, **options)[0] | {"image": image.name}], kind
    job = served["pretrain"][0]
    query = {"image": ("q.png", (scenes / "train/00005.png").read_bytes())}
    best, *others = server.api.post(f"/jobs/{job}/search", files=query, data={"top": 1000}).json()
    assert best["image"] == "images0/00005.png"
    assert {match["image"].partition("/")[0] for match in others} == {"images0", "images1"}  # validation's too
    assert server.api.get(f"/jobs/{job}/images/{best['row']}").headers["content-type"] == "image/jpeg"


def test_an_export_comes_with_its_checksum(server, served, tmp_path, monkeypatch):
    job = served["pretrain"][0]
    (exports := server.folder / f"state/jobs/{job}/exports").mkdir(exist_ok=True)
    for name in ("timm.zip", "timm.sha256"):
        (exports / name).write_text("made by the first release")
    reply = server.api.get(f"/jobs/{job}/model", params={"to": "timm"})
    assert hashlib.sha256(reply.content).hexdigest() == reply.headers["X-Checksum-SHA256"]
    assert "config.json" in zipfile.ZipFile(io.BytesIO(reply.content)).namelist()
    (exports / "timm.2.zip").write_bytes(reply.content[:-1])
    with pytest.raises(qp.UserError, match="checksum"):
        Connection(server.url, TOKEN).download(job, "timm", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_click_log_and_shards_are_accepted_and_no_search_id_is_sent(server, scenes, tmp_path):
    qp.pack_data(scenes / "train.csv", tmp_path / "shards", shard_size=100)
    shards = {path.name: path.read_bytes() for path in (tmp_path / "shards").iterdir()}
    log = write_log(scenes, tmp_path / "log.csv", words=True)
    jobs = [server.post_job(shards).json()["id"], qp.submit(server.url, log, preset="log", token=TOKEN)["job"]]
    assert server.job(jobs[0])["samples"] == len(
        read_splits(qp.pretrain_config(data={"train": scenes / "train.csv"})).train
    )
    tables = list((server.folder / f"state/jobs/{jobs[1]}/data").glob("*.jsonl"))
    assert len(tables) == 2
    assert not any("search" in table.read_text() for table in tables)
    for job in jobs:
        assert server.api.delete(f"/jobs/{job}").status_code == 204
        assert (server.api.get(f"/jobs/{job}").status_code, (server.folder / "state/jobs" / job).exists()) == (
            404,
            False,
        )


def test_a_preset_adapts_a_hub_model_with_its_features_in_the_jobs_folder(small, scenes, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--clip"
    write_transformers_clip(repository / "snapshots" / ("0" * 40))
    write_text(repository / "refs/main", "0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setenv("QUEUEPRETRAIN_CACHE", str(tmp_path / "users_cache"))
    server = Server(tmp_path, small)
    server.offer("shop", {"preset": "adapt", "init": "someone/clip", "adapt.blocks": 1, "train.steps": 6})
    with server:
        with pytest.raises(qp.UserError, match=r"cannot set cache\.folder"):
            qp.submit(server.url, scenes / "val.csv", preset="shop", token=TOKEN, cache={"folder": "elsewhere"})
        job = qp.submit(server.url, scenes / "val.csv", preset="shop", token=TOKEN, adapt={"guard": 0.5})["job"]
        features = tmp_path / "state/jobs" / job / "features"
        wait_until(features.exists)
        qp.submit(server.url, job=job, out=tmp_path / "model", token=TOKEN)
    assert qp.load(tmp_path / "model").encode_texts("a red circle").shape == (1, 16)
    assert not features.exists()
    assert not (tmp_path / "users_cache/features").exists()


def workers_of(server):
    lists = Path(f"/proc/{server.process.pid}/task").glob("*/children")
    return [int(pid) for children in lists for pid in children.read_text().split()]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the job's process in /proc")
def test_jobs_outlive_a_killed_server_a_crash_and_a_cancel(small, scenes, tmp_path):
    loop = {"train.steps": 600, "train.checkpoint_every": 10, "train.log_every": 5}
    with Server(tmp_path, small, "waiting_jobs=1") as server:

        def submit(**settings):
            return qp.submit(server.url, scenes / "train.csv", token=TOKEN, **settings)["job"]

        def run_on(job):
            start = server.job(job)["step"]
            wait_until(lambda: server.job(job)["step"] >= start + 25)

        long, short = submit(**loop), submit()
        with pytest.raises(qp.UserError, match="waiting_jobs=1"):
            submit()
        run_on(long)
        assert server.api.post(f"/jobs/{long}/embed", data={"texts": ["a"]}).status_code == 409
        server.process.kill()
        server.process.wait()
        server.start()
        run_on(long)
        assert [server.job(job)["state"] for job in (long, short)] == ["running", "queued"]
        os.kill(*workers_of(server), signal.SIGKILL)
        wait_until(lambda: server.job(short)["state"] == "finished")
        assert "memory" in server.job(long)["error"]
        # The server's first model takes seconds to load, in which a running job could finish.
        assert server.api.post(f"/jobs/{short}/embed", data={"texts": ["a"]}).is_success
        server.api.post(f"/jobs/{long}/retry")
        run_on(long)
        assert server.api.post(f"/jobs/{short}/embed", data={"texts": ["a"]}).is_success
        assert server.api.post(f"/jobs/{long}/cancel").json()["state"] == "cancelled"
        assert not workers_of(server)
        server.api.post(f"/jobs/{long}/retry")
        qp.submit(server.url, job=long, out=tmp_path / "model", token=TOKEN)
        assert server.api.get(f"/jobs/{long}/log").text.count("resuming") == 3
    unbroken = qp.pretrain(
        "micro", **small | loop | {"data.val": None, "train.checkpoint_every": None}, out=tmp_path / "u"
    )
    assert same_weights(tmp_path / "model", unbroken.model)
    assert torch.isfinite(qp.load(tmp_path / "model").encode_texts("a")).all()
