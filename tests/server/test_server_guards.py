"""What the server refuses. Every path and URL named here belongs to the test."""

import asyncio
import io
import json
import tarfile

import httpx
import pytest
from annotated_scenes import write_voc
from PIL import Image
from serving import Server, files_under, zipped
from starlette.requests import Request

from queuepretrain.data.refs import ImageBytes
from queuepretrain.errors import UserError
from queuepretrain.server.routes.multipart import multipart_fields

LIMITS = (
    "upload_gb=0.001",
    "unpacked_gb=0.002",
    "files=100",
    "megapixels=1",
    "steps=50",
    "request_items=3",
    "request_mb=1",
)


@pytest.fixture(scope="module")
def strict(small, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("strict"), small, *LIMITS) as server:
        yield server


@pytest.fixture(scope="module")
def photos(scenes):
    return {"photos.zip": zipped(files_under(scenes / "val", "val/")), "val.csv": (scenes / "val.csv").read_bytes()}


def assert_refused(server, reply, status, words):
    assert (reply.status_code, words in reply.json()["detail"]) == (status, True), reply.text
    assert str(server.folder / "state") not in reply.text
    assert not list((server.folder / "state/jobs").iterdir())


def test_every_api_call_needs_the_token(strict):
    schema = strict.api.get(f"{strict.url}/openapi.json").json()
    calls = [(method, path) for path, methods in schema["paths"].items() for method in methods]
    assert len(calls) > 12
    with httpx.Client(base_url=strict.url, trust_env=False) as stranger:
        for method, path in calls:
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert stranger.request(method, path, headers=headers).status_code == 401


def test_settings_name_nothing_of_the_servers(strict, scenes, trained):
    here = str(scenes / "train.csv")
    refused = {
        "data.train": [here, "../../x.csv", f"{strict.url}/a.tar", "pipe:true", "~/x.csv"],
        "data.sources.more.path": [here],
        "data.image_root": [str(scenes)],
        "clicks.queries": [here],
        "out": ["elsewhere"],
        "init": [str(trained.path), "resnet18"],
        "teacher.model": [str(trained.path), "someone/model", "abc123"],
        "cache.folder": [str(scenes)],
        "text.model": ["someone/model"],
        "image.model": [f"local-dir:{scenes}"],
        "image.options.checkpoint_path": [here],
        "image.options.depth": [10**6],
        "data.workers": [999],
        "train.steps": [51],
    }
    for key, values in refused.items():
        for value in values:
            reply = strict.post_job({}, settings={key: value})
            assert reply.status_code in (404, 413, 422)
            assert key in reply.text or "no job" in reply.text, reply.text
    assert_refused(strict, strict.post_job({}, preset=here), 422, "offers the presets small")
    assert_refused(strict, strict.post_job({}, settings={"queue.sise": 1}), 422, "did you mean queue.size")


def test_tables_name_nothing_outside_the_upload(strict, scenes, photos, tmp_path):
    for name in (scenes / "val/00000.png", "../plan.json", "..\\plan.json", f"{strict.url}/a.png", "pipe:true"):
        table = photos["val.csv"] + f"{name},outside\n".encode()
        assert_refused(strict, strict.post_job(photos | {"val.csv": table}), 422, "outside the upload: name files")
    assert_refused(
        strict, strict.post_job(photos, settings={"data.train": "{.,.}{.,.}/*.tar"}), 422, "outside the upload"
    )
    manifest = json.dumps({"shards": [{"name": "../files/a.tar", "samples": 1, "bytes": 1, "held_out": False}]})
    assert_refused(strict, strict.post_job({"manifest.json": manifest}), 422, "outside the upload")
    write_voc(tmp_path)
    voc = files_under(tmp_path) | {"Annotations/x.xml": f"<a><filename>{scenes}/val/00000.png</filename></a>"}
    voc = {name: content for name, content in voc.items() if "ImageSets" not in name}
    reply = strict.post_job({"voc.zip": zipped(voc)}, settings={"task": "detection", "init": "random"})
    assert_refused(strict, reply, 422, "outside the upload")


def test_archives_stay_in_their_folder(strict, tmp_path):
    for name in ("../../escaped", str(tmp_path / "escaped"), "..\\escaped"):
        assert_refused(strict, strict.post_job({"a.zip": zipped({name: "x"})}), 422, "outside the job's folder")
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(link)
    assert_refused(strict, strict.post_job({"a.tgz": file.getvalue()}), 422, "is a link")
    assert_refused(strict, strict.post_job({"a.zip": b"not a zip"}), 422, "a.zip is not a whole")
    assert not [*strict.folder.rglob("escaped"), *tmp_path.iterdir()]


def test_each_limit_is_named(strict, photos):
    upload = strict.api.post("/uploads").json()["upload"]
    assert strict.api.put(f"/uploads/{upload}/a", content=bytes(600_000)).is_success
    for content in (bytes(600_000), bytes(1_100_000), iter([bytes(1_100_000)])):
        assert_refused(strict, strict.api.put(f"/uploads/{upload}/b", content=content), 413, "upload_gb")
    assert_refused(strict, strict.post_job({"a.zip": zipped({"zeros": bytes(3 * 2**20)})}), 413, "unpacked_gb")
    assert_refused(strict, strict.post_job({"a.zip": zipped({str(n): "" for n in range(101)})}), 413, "files=100")
    assert_refused(strict, strict.post_job(photos, settings={"train.epochs": 99}), 413, "steps=50")
    Image.new("1", (1001, 1000)).save(huge := io.BytesIO(), "png")
    files = photos | {"huge.png": huge.getvalue(), "val.csv": photos["val.csv"] + b"huge.png,big\n"}
    assert_refused(strict, strict.post_job(files), 413, "huge.png has a number of pixels")
    assert_refused(strict, strict.api.post("/jobs/x/embed", files={"images": huge.getvalue()}), 413, "megapixels")
    assert_refused(strict, strict.api.post("/jobs/x/embed", data={"texts": list("abcd")}), 413, "request_items")
    assert_refused(strict, strict.api.post("/jobs", content=bytes(1_100_000)), 413, "request_mb")


def test_bad_data_is_named_before_the_job_is_queued(strict, photos):
    assert_refused(strict, strict.post_job({"val.csv": photos["val.csv"]}), 422, "The first: val/00000.png")
    assert_refused(strict, strict.post_job(photos | {"val.csv": b"a,b\n1,2"}), 422, "val.csv has no image column")
    assert_refused(strict, strict.post_job(photos | {"more.csv": b""}), 422, "to train on as data.train")
    assert_refused(strict, strict.post_job({}), 422, "empty")


def test_a_field_that_is_misnamed_or_of_the_wrong_kind_is_refused(strict):
    for call, files, fields, words in [
        ("embed", {"image": b"x"}, {"texts": "a cat"}, "no field `image`: did you mean `images`?"),
        ("embed", {"texts": b"x"}, {}, "texts: Input should be a valid string"),
        ("embed", {}, {"images": "cat.jpg"}, "images: send it as a file"),
        ("predict", {"images": b"x"}, {"label": "cat"}, "did you mean `labels`?"),
        ("search", {}, {"text": ["a", "b"]}, "`text` takes one value"),
    ]:
        assert_refused(strict, strict.api.post(f"/jobs/x/{call}", files=files, data=fields), 422, words)


def test_a_long_name_is_taken_and_an_upload_can_be_deleted(strict):
    name, upload = "猫" * 150 + ".csv", strict.api.post("/uploads").json()["upload"]
    assert strict.api.put(f"/uploads/{upload}/{name}", content=b"a,b\n1,2").json() == {"bytes": 7}
    reading = strict.api.post(f"/uploads/{upload}/reading", json={"settings": {"data.train": name}}).json()
    assert "猫.csv has no image column" in reading["refusals"][reading["likeliest_refusal"]]
    for settings in ({"data.train": "../plan.json"}, {"data.workers": 9}, {"init": "someone/model"}):
        reply = strict.api.post(f"/uploads/{upload}/reading", json={"settings": settings})
        assert_refused(strict, reply, 422, next(iter(settings)))
    assert strict.api.delete(f"/uploads/{upload}/{name}").status_code == 204
    assert strict.api.get(f"/uploads/{upload}").json()["files"] == {}
    assert strict.api.delete(f"/uploads/{upload}").status_code == 204
    assert not (strict.folder / "state/uploads" / upload).exists()


def test_forms_are_read_as_starlette_reads_them():
    names = ['a "b"; name="c".png', "猫.jpg", "back\\slash.png"]
    files = [("images", (name, b"\r\n--\r\n\r\n" + bytes(range(256)) * number)) for number, name in enumerate(names)]
    request = httpx.Request("POST", "http://127.0.0.1/", data={"texts": ["", "two\r\n\r\nlines", "café"]}, files=files)
    kind, body = request.headers["content-type"], request.read()

    async def with_starlette():
        async def receive():
            return {"type": "http.request", "body": body}

        async with Request({"type": "http", "headers": [(b"content-type", kind.encode())]}, receive).form() as form:
            return [
                (name, value if isinstance(value, str) else ImageBytes(value.filename, await value.read()))
                for name, value in form.multi_items()
            ]

    assert multipart_fields(kind, body) == asyncio.run(with_starlette())
    for damaged in (body[:-20], b"", body.replace(b"name=", b"nome=")):
        with pytest.raises(UserError):
            multipart_fields(kind, damaged)
