"""Uploads, jobs and messages, without a server's process."""

import asyncio
import json
import os

import pytest

from queuepretrain.errors import UserError
from queuepretrain.server.jobs import Jobs, flush_to_disk
from queuepretrain.server.limits import GB, Limits
from queuepretrain.server.messages import Messages
from queuepretrain.server.models.batcher import Batcher
from queuepretrain.server.store import stored_name


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path, {}, Limits(upload_gb=1000 / GB))


async def slowly(size, content=b"x"):
    for _ in range(size // 100):
        yield content * 100
        await asyncio.sleep(0.001)


def at_once(*calls):
    async def gathered():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gathered())


def test_parallel_files_share_the_limit(jobs):
    upload = jobs.new_upload()
    results = at_once(*(jobs.uploads.receive(upload, name, slowly(600)) for name in "abcd"))
    assert sum("upload_gb" in str(result) for result in results) >= 3
    held = sum(path.stat().st_size for path in jobs.uploads.folder(upload).iterdir())
    assert held == 600 * results.count(600)
    assert at_once(jobs.uploads.receive(upload, "e", slowly(1000 - held))) == [
        1000 - held
    ]  # refusals freed their share


def test_a_killed_uploads_remains_do_not_count(jobs, tmp_path):
    upload = jobs.new_upload()
    (partial := jobs.uploads.folder(upload) / ".0123456789abcdef").write_bytes(bytes(900))
    assert at_once(jobs.uploads.receive(upload, "a", slowly(900))) == [900]
    Jobs(tmp_path, {}, Limits())
    assert not partial.exists()


def test_the_last_copy_of_a_file_to_begin_is_kept(jobs):
    upload = jobs.new_upload()
    at_once(*(jobs.uploads.receive(upload, "t.csv", slowly(*copy)) for copy in ((800, b"o"), (100, b"n"))))
    assert (jobs.uploads.folder(upload) / "t.csv").read_bytes() == b"n" * 100
    at_once(jobs.uploads.receive(upload, "t.csv", slowly(1100)))
    assert jobs.uploads.describe(upload)["files"] == {}  # and not the older one


def test_an_abandoned_upload_expires(jobs):
    old, new = jobs.new_upload(), jobs.new_upload()
    os.utime(jobs.uploads.folder(old), (0, 0))
    assert {jobs.new_upload(), new} == {upload["upload"] for upload in jobs.uploads.all()}


def test_long_names_stay_apart_and_keep_their_suffix():
    names = [stored_name(f"{'猫' * 60}{middle}{'猫' * 60}.tar.gz") for middle in "ab"]
    assert len(set(names)) == 2
    assert all(name.endswith("猫.tar.gz") and len(name.encode()) <= 255 for name in names)


@pytest.mark.parametrize("key", ["init", "teacher.model"])
def test_a_job_that_a_stopped_one_needs_goes_only_by_force(jobs, key):
    for job, state, settings in (("aa", "finished", {}), ("bb", "cancelled", {key: "../aa/run"})):
        jobs.store.add(job, {})
        jobs.store.move(job, ("queued",), state)
        jobs.store.folder(job).mkdir()
        (jobs.store.folder(job) / "plan.json").write_text(json.dumps({"settings": settings}))
    with pytest.raises(UserError, match="job bb is cancelled, and needs this one"):
        jobs.delete("aa", force=False)
    jobs.delete("aa", force=True)
    with pytest.raises(UserError, match="was deleted"):
        jobs.retry("bb")


def test_a_job_is_flushed_where_there_is_no_sync(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.delattr(os, "sync", raising=False)
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file).st_ino))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.png").touch()
    flush_to_disk(tmp_path)
    assert flushed == [(tmp_path / "data/a.png").stat().st_ino]


def test_messages_name_no_folder_of_the_servers(tmp_path):
    root, clip = tmp_path / "state", tmp_path / "models/clip"
    words = Messages(root, {"clip": str(clip)}).for_client
    assert words(f"{root}/jobs/ab/data/set/data/a.png: bad") == "set/data/a.png: bad"
    assert words(f"{root}/uploads/ab/.reading/data holds no images") == "the upload holds no images"
    assert words(f"init={root}/jobs/ab/run is a detection model") == "init=job ab is a detection model"
    assert words(f"cannot load {clip}: {root}/jobs/ab/run/checkpoints") == "cannot load clip: checkpoints"
    assert os.path.dirname(json.__file__) not in words(f'File "{json.__file__}", line 1')


def test_calls_that_come_together_share_a_batch():
    batches = []

    def doubled(items):
        batches.append(items)
        return [2 * item for item in items]

    async def client(batched, number):
        return [await batched("kind", doubled, [number]) for _ in range(3)]

    batched = Batcher()
    assert at_once(*(client(batched, number) for number in range(8))) == [[[2 * number]] * 3 for number in range(8)]
    assert len(batches) <= 5 and max(map(len, batches)) == 8
