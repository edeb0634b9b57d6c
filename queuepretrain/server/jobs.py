"""A job's life: from an upload, through its checks and the queue, to downloads and deletion."""

import hashlib
import json
import os
import secrets
import shutil
import threading
import time
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from queuepretrain.config.loader import Settings
from queuepretrain.files import atomic, write_text
from queuepretrain.server.limits import Limits, RefusalError
from queuepretrain.server.plans import JobRequest, plan_job
from queuepretrain.server.runner import Runner, Worker
from queuepretrain.server.store import Job, JobStore
from queuepretrain.training.run import Run

UPLOAD_LIFETIME = 24 * 3600


class Jobs:
    def __init__(self, root: Path, presets: dict[str, Settings], limits: Limits) -> None:
        self.store, self.presets, self.limits = JobStore(root), presets, limits
        self.runner = Runner(self.store)
        self._admission, self._exporting, self._checks = threading.Lock(), threading.Lock(), threading.Semaphore(2)
        known = {job["id"] for job in self.store.jobs()}
        for folder in (root / "jobs").iterdir():
            if folder.name not in known and (folder / "unaccepted").exists():  # the last server died checking it
                shutil.rmtree(folder)

    def new_upload(self) -> str:
        self._check_room()
        for old in (self.store.root / "uploads").iterdir():
            if time.time() - max(map(os.path.getmtime, [old, *old.iterdir()])) > UPLOAD_LIFETIME:
                shutil.rmtree(old, ignore_errors=True)
        name = secrets.token_hex(8)
        (self.store.root / "uploads" / name).mkdir()
        return name

    def upload_folder(self, upload: str) -> Path:
        folder = self.store.root / "uploads" / upload
        if not upload.isalnum() or not folder.is_dir():
            raise RefusalError(404, "there is no such upload: it may have expired, or become a job")
        return folder

    def _check_room(self) -> None:
        if len(self.store.jobs("queued")) >= self.limits.waiting_jobs:
            raise RefusalError(
                429, f"the queue is full: this server's limit is waiting_jobs={self.limits.waiting_jobs}"
            )

    def plan(self, request: JobRequest) -> dict[str, Any]:
        self._check_room()
        return plan_job(request, self.presets, self.store, self.limits)

    def create(self, request: JobRequest) -> Job:
        """After a refusal the upload is still there, so that only the request needs mending."""
        upload, plan, job_id = self.upload_folder(request.upload), self.plan(request), secrets.token_hex(6)
        folder = self.store.folder(job_id)
        try:
            write_text(folder / "unaccepted", "")
            write_text(folder / "plan.json", json.dumps(plan))
            shutil.copytree(upload, folder / "files", copy_function=os.link)
            with self._checks:
                report = Worker(folder, "check", self.limits.model_dump_json()).result()
            shutil.rmtree(folder / "files")
            os.sync()  # an accepted job survives a power cut too
            for key in ("problems", "notes"):
                report[key] = list(map(self.store.without_paths, report[key]))
            details = {"name": request.name, "preset": plan["preset"], "settings": plan["given"], **report}
            with self._admission:
                self.plan(request)  # the queue may have filled, or `init` been deleted
                self.store.add(job_id, details)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        (folder / "unaccepted").unlink()
        shutil.rmtree(upload, ignore_errors=True)
        self.runner.wake()
        return self.describe(job_id)

    def run_of(self, job_id: str, finished: bool = False) -> Run:
        state = self.store.get(job_id)["state"]
        if finished and state != "finished":
            raise RefusalError(409, f"job {job_id} is {state}, and has no model")
        return Run(self.store.folder(job_id) / "run")

    def describe(self, job_id: str) -> Job:
        job, path = self.store.get(job_id), self.store.folder(job_id) / "run/metrics.jsonl"
        return job | _progress(path.parent, path.exists() and (path.stat().st_size, path.stat().st_mtime_ns))

    def retry(self, job_id: str) -> None:
        self._check_room()
        if not self.store.move(job_id, ("failed", "cancelled"), "queued"):
            raise RefusalError(409, f"job {job_id} is {self.store.get(job_id)['state']}, not failed or cancelled")
        self.runner.wake()

    def delete(self, job_id: str) -> None:
        with self._admission:
            self.store.get(job_id)
            for job in self.store.jobs("queued", "running"):
                if job["settings"].get("init") == job_id:
                    raise RefusalError(409, f"job {job['id']} starts from this one: wait for it, or cancel it")
            self.runner.cancel(job_id)
            write_text(self.store.folder(job_id) / "unaccepted", "")
            self.store.remove(job_id)
        shutil.rmtree(self.store.folder(job_id), ignore_errors=True)

    def archive(self, job_id: str, form: str) -> tuple[Path, str]:
        """A zip of the model folder or of an export, and its SHA-256. Each is made once."""
        model, folder = self.run_of(job_id, finished=True).model, self.store.folder(job_id)
        name = form if form == "model" else f"{form}.2"  # format 1 kept exports with faults that are since mended
        target, digest = folder / f"exports/{name}.zip", folder / f"exports/{name}.sha256"
        with self._exporting:
            if not digest.exists():
                source = model if form == "model" else folder / "exports" / form
                if not source.exists():
                    Worker(folder, "export", form).result()
                with atomic(target) as path, zipfile.ZipFile(path, "w") as archive:
                    for file in sorted(source.rglob("*")):
                        archive.write(file, file.relative_to(source))
                with target.open("rb") as zipped:
                    write_text(digest, hashlib.file_digest(zipped, "sha256").hexdigest())
                shutil.rmtree(folder / "exports" / form, ignore_errors=True)
        return target, digest.read_text()


@lru_cache(maxsize=4096)
def _progress(run: Path, version: object) -> dict[str, Any]:
    """Clients ask every second, and a long run's history is read only when it has changed."""
    history = Run(run).history()
    loss = next((line["train/loss"] for line in reversed(history) if "train/loss" in line), None)
    return {"step": history[-1]["step"] if history else 0, "loss": loss, "metrics": Run.last_scores(history)}
