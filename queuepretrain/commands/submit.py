"""Train on a server, and fetch the model."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from queuepretrain.client.bundle import Bundle
from queuepretrain.client.connection import Connection
from queuepretrain.config.data import as_source
from queuepretrain.config.loader import flatten
from queuepretrain.data import remote
from queuepretrain.errors import UserError
from queuepretrain.files import require_empty

log = logging.getLogger(__name__)

ARCHIVES = (".zip", ".tar.gz", ".tgz")


def submit(
    url: str,
    data: object = None,
    out: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    job: str | None = None,
    name: str = "",
    to: str = "model",
    token: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Upload `data`, or re-attach to `job`. With `out`, wait and leave the model there; else return the queued job.

    `data` is a data set, or the `data` section as a dict. `token` defaults to QUEUEPRETRAIN_TOKEN.
    """
    if (data is None) == (job is None):
        raise UserError("give the data to train on, or --job ID to re-attach, and not both")
    out, server = out and require_empty(Path(out)), Connection(url, token)
    with server.http:
        if data is not None:
            given = flatten(data if isinstance(data, dict) else {"train": data}, "data.") | flatten(settings)
            train = given.get("data.train")
            if train is None:
                raise UserError("data.train is required")
            name = name or (Path(remote.shown(os.fspath(train))).name if isinstance(train, str | os.PathLike) else "")
            job = _queue(server, {"name": name, "preset": preset}, given)
        job = quote(str(job), safe="")
        if not out:
            return _summary(server.call("GET", f"/jobs/{job}"))
        finished = server.wait_for(job)
        server.download(job, to, Path(out))
    return _summary(finished) | {"out": str(out)}


def _queue(server: Connection, request: dict[str, Any], settings: dict[str, Any]) -> str:
    upload = server.call("POST", "/uploads")["upload"]
    try:
        return _send(server, request | {"upload": upload}, settings)
    except BaseException:
        with suppress(httpx.TransportError):  # or it would fill the server's disk for a day
            server.http.delete(f"/uploads/{upload}", timeout=5)
        raise


def _send(server: Connection, request: dict[str, Any], settings: dict[str, Any]) -> str:
    settings = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in settings.items()}
    upload = request["upload"]
    own = [key for key in settings if key.endswith(("data.train", "data.val", ".path", "image_root", ".queries"))]
    plan = server.call("POST", "/plans", json=request | {"settings": settings | dict.fromkeys(own, "file")})
    bundle, source = Bundle(), as_source(settings["data.train"])
    if isinstance(source, Path) and source.name.lower().endswith(ARCHIVES):  # the other paths are then within it
        with source.open("rb") as file:
            server.call("PUT", f"/uploads/{upload}/data{''.join(source.suffixes[-2:])}", content=file)
        del settings["data.train"]
    else:
        settings = bundle.take(settings, plan["objective"] == "clicks")
        if bundle.size > server.call("GET", "/server")["limits"]["upload_gb"] * 2**30:
            raise UserError(f"the data is {bundle.size / 2**30:.1f} GB, past this server's limit, upload_gb")
        server.call("PUT", f"/uploads/{upload}/data.tar", content=_with_progress(bundle))
    log.info("uploaded; the server is checking the data")
    job = server.call("POST", "/jobs", json=request | {"settings": settings})
    for note in job.get("notes", ()):
        log.warning("%s", note)
    for problem in job["problems"]:
        log.warning("skipped %s", problem)
    log.info("job %s is queued; if this command stops, re-attach with --job %s", job["id"], job["id"])
    return job["id"]


def _with_progress(bundle: Bundle) -> Iterator[bytes]:
    console = Console(stderr=True)
    columns = "uploading", BarColumn(20), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=bundle.size)
        for chunk in bundle.chunks():
            yield chunk
            progress.advance(bar, len(chunk))


def _summary(job: dict[str, Any]) -> dict[str, Any]:
    return job["metrics"] | {"job": job["id"], "state": job["state"]}
