"""A real server process on loopback, and ways to give it jobs."""

import io
import os
import socket
import subprocess
import sys
import time
import zipfile

import httpx
import yaml

TOKEN = "test-token"


class Server:
    def __init__(self, folder, small, *limits):
        self.folder, self.limits, self.presets = folder, limits, []
        settings = {key: value for key, value in small.items() if not key.startswith("data.")}
        for name, preset in {"small": "micro", "captions": "coca_micro", "log": "clicks_micro"}.items():
            self.offer(name, {"preset": preset} | settings)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.api = httpx.Client(base_url=f"{self.url}/api", headers=headers, timeout=120, trust_env=False)

    def offer(self, name, settings):
        self.presets.append(self.folder / f"{name}.yaml")
        self.presets[-1].write_text(yaml.safe_dump(settings))

    def start(self):
        words = ["serve", "--port", str(self.port), "--folder", self.folder / "state", "--presets", *self.presets]
        command = [sys.executable, "-m", "queuepretrain", *words, *(["--limit", *self.limits] if self.limits else [])]
        self.process = subprocess.Popen(command, env=os.environ | {"QUEUEPRETRAIN_TOKEN": TOKEN})
        wait_until(self._answers)
        return self

    def _answers(self):
        assert self.process.poll() is None
        try:
            return self.api.get("/server").is_success
        except httpx.TransportError:
            return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.api.close()
        self.process.terminate()
        self.process.wait(90)

    def post_job(self, files, **request):
        upload = self.api.post("/uploads").json()["upload"]
        for name, content in files.items():
            self.api.put(f"/uploads/{upload}/{name}", content=content).raise_for_status()
        return self.api.post("/jobs", json={"upload": upload, **request})

    def job(self, job_id):
        return self.api.get(f"/jobs/{job_id}").json()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def files_under(folder, prefix=""):
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}
