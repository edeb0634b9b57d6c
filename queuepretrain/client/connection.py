"""Calls to a training server."""

import hashlib
import logging
import os
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import httpx

from queuepretrain.errors import UserError
from queuepretrain.files import atomic
from queuepretrain.formats.placing import fit_to_place
from queuepretrain.progress import SECONDS_BETWEEN_PLAIN_LINES, step_bar

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "QUEUEPRETRAIN_TOKEN"
SECONDS_BETWEEN_POLLS = 0.5
PATIENCE = 600  # seconds for a server that has gone away to come back


class UnreachableError(UserError):
    pass


class Connection:
    def __init__(self, url: str, token: str | None) -> None:
        if not (token := (token or os.environ.get(TOKEN_VARIABLE) or "").strip()) or not token.isascii():
            raise UserError(f"set {TOKEN_VARIABLE} to the token that the server printed when it started")
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        timeout = httpx.Timeout(None, connect=10)  # checking a large upload takes as long as it takes
        try:
            local = httpx.URL(self.url).host in ("127.0.0.1", "localhost", "::1")  # a proxy must not see its token
            headers = {"Authorization": f"Bearer {token}"}
            self.http = httpx.Client(base_url=f"{self.url}/api", headers=headers, timeout=timeout, trust_env=not local)
        except httpx.InvalidURL as error:
            raise UserError(f"{url} is not a URL: {error}") from None

    def call(self, method: str, path: str, **request: Any) -> Any:
        try:
            return _accepted(self.http.request(method, path, **request)).json()
        except httpx.TransportError as error:
            raise UnreachableError(f"cannot reach {self.url}: {error}") from None

    def wait_for(self, job_id: str) -> dict[str, Any]:
        """Shows progress until the job has finished. It outlasts a restart of the server."""
        heard, printed = time.monotonic(), 0.0
        with step_bar() as progress:
            bar = progress.add_task("")
            while True:
                try:
                    job, heard = self.call("GET", f"/jobs/{job_id}", timeout=60), time.monotonic()
                except UnreachableError as error:
                    if time.monotonic() - heard > PATIENCE or not printed:
                        raise UserError(f"{error}. Re-attach with --job {job_id}") from None
                else:
                    status = job["state"] + (f"  loss {job['loss']:.3f}" if job["loss"] else "")
                    progress.update(bar, total=job["steps"], completed=job["step"], description=status, refresh=True)
                    if heard - printed > SECONDS_BETWEEN_PLAIN_LINES or not printed:
                        printed = heard
                        if progress.disable:
                            log.info("step %d/%d  %s", job["step"], job["steps"], status)
                    if job["state"] == "finished":
                        return job
                    if job["state"] in ("failed", "cancelled"):
                        raise UserError(f"job {job_id} {job['state']}" + (f": {job['error']}" if job["error"] else ""))
                time.sleep(SECONDS_BETWEEN_POLLS)

    def download(self, job_id: str, form: str, out: Path) -> None:
        """`out` appears only once the checksum has matched."""
        with atomic(out) as folder, tempfile.TemporaryFile(dir=folder.parent) as file:
            digest = hashlib.sha256()
            try:
                with self.http.stream("GET", f"/jobs/{job_id}/model", params={"to": form}) as response:
                    for chunk in _accepted(response).iter_bytes():
                        digest.update(chunk)
                        file.write(chunk)
            except httpx.TransportError as error:
                raise UserError(f"the download broke off ({error}): try again with --job {job_id}") from None
            if digest.hexdigest() != response.headers.get("X-Checksum-SHA256"):
                raise UserError(f"the download does not match its checksum: try again with --job {job_id}")
            with zipfile.ZipFile(file) as archive:
                archive.extractall(folder)
            fit_to_place(folder, out)


def _accepted(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    is_ours = response.headers.get("content-type") == "application/json" and "detail" in response.json()
    raise UserError(f"the server refused: {response.json()['detail'] if is_ours else response.status_code}")
