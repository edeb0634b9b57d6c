"""A job's life: from an upload, through its checks and the queue, to downloads and deletion."""

import hashlib
import json
import os
import secrets
import shutil
import threading
import zipfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import Any

from queuepretrain.config.loader import Settings
from queuepretrain.files import atomic, write_text
from queuepretrain.server.limits import Limits, RefusalError
from queuepretrain.server.messages import Messages
from queuepretrain.server.models.abilities import abilities_of
from queuepretrain.server.offers import STARTS, offered_models
from queuepretrain.server.plans import JobRequest, job_named, plan_job, reading_settings, settings_of
from queuepretrain.server.runner import Runner, Worker
from queuepretrain.server.store import EVALUATION, PLAN, Job, JobStore
from queuepretrain.server.uploads import Uploads
from queuepretrain.training.run import Run

LISTED_FACTS = ("layout", "notes", "samples", "steps", "skipped_images", "problems")


class Jobs:
    def __init__(self, root: Path, presets: dict[str, Settings], limits: Limits) -> None:
        self.store, self.presets, self.limits = JobStore(root), presets, limits
        self.messages = Messages(root, {offer.name: offer.model for offer in offered_models(presets)})
        self.uploads, self.runner = Uploads(root / "uploads", limits), Runner(self.store, self.messages)
        self._admission, self._checks = threading.Lock(), threading.Semaphore(2)
        self._exporting, self._evaluating = threading.Lock(), threading.Lock()
        known = {job["id"] for job in self.store.jobs()}
        for folder in (root / "jobs").iterdir():
            if folder.name not in known and (folder / "unaccepted").exists():  # the last server died checking it
                shutil.rmtree(folder)

    def new_upload(self, job_id: str | None = None) -> str:
        """Empty, or with a job's data."""
        self._check_room()
        return self.uploads.new(self.run_of(job_id).path.parent / "data" if job_id else None)

    def read_upload(self, upload: str, settings: dict[str, Any]) -> dict[str, Any]:
        reading = self.uploads.read(upload, reading_settings(settings), self._checks)
        refusals = {kind: self.messages.for_client(message) for kind, message in reading["refusals"].items()}
        return reading | {"kinds": list(map(self._worded, reading["kinds"])), "refusals": refusals}

    def _worded(self, facts: dict[str, Any]) -> dict[str, Any]:
        return facts | {key: list(map(self.messages.for_client, facts[key])) for key in ("problems", "notes")}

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
        job_id = secrets.token_hex(6)
        folder = self.store.folder(job_id)
        with self.uploads.held(request.upload) as upload:
            plan = self.plan(request)
            try:
                facts = self._check(upload, plan, folder)
                details = {"name": request.name, "preset": plan["preset"], "settings": plan["given"]}
                with self._admission:
                    self.plan(request)  # the queue may have filled, or `init` been deleted
                    self.store.add(job_id, details | {key: facts[key] for key in LISTED_FACTS})
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / "unaccepted").unlink()
            self.runner.wake()
            shutil.rmtree(upload, ignore_errors=True)
        return self.describe(self.store.get(job_id))

    def _check(self, upload: Path, plan: dict[str, Any], folder: Path) -> dict[str, Any]:
        write_text(folder / "unaccepted", "")
        write_text(folder / PLAN, json.dumps(plan | {"start": self._title_of(plan["settings"].get("init"))}))
        with self._checks:
            facts = self._worded(Worker(folder, "check", str(upload), self.limits.model_dump_json()).result())
        write_text(folder / "data.json", json.dumps(facts))
        flush_to_disk(folder)
        return facts

    def _title_of(self, model: str | None) -> str:
        job = self.store.get(job_id) if (job_id := job_named(model)) else None
        return f"#{job['number']} {job['name']}".strip() if job else self.messages.without_paths(model or "")

    def run_of(self, job_id: str, finished: bool = False) -> Run:
        state = self.store.get(job_id)["state"]
        if finished and state != "finished":
            raise RefusalError(409, f"job {job_id} is {state}, and has no model")
        return Run(self.store.folder(job_id) / "run")

    def plan_of(self, job_id: str) -> dict[str, Any]:
        return _stored_plan(self.store.folder(job_id) / PLAN)

    def describe(self, job: Job) -> Job:
        folder, plan = self.store.folder(job["id"]), self.plan_of(job["id"])
        metrics, run = folder / "run/metrics.jsonl", Run(folder / "run")
        written = metrics.exists() and (metrics.stat().st_size, metrics.stat().st_mtime_ns)
        progress = _progress(run, (written, job["state"]))
        return job | progress | {
            "task": plan["settings"].get("task") or plan.get("objective") or "contrastive",
            "needs": self._needed_by(job["id"]),
            "model": abilities_of(run.model) if job["state"] == "finished" else None,
            "evaluated": job["state"] == "finished" and (folder / EVALUATION).exists(),
        }  # fmt: skip

    def describe_all(self) -> list[Job]:
        """Newest first."""
        described = []
        for job in reversed(self.store.jobs()):
            with suppress(FileNotFoundError):  # it is being deleted
                described.append(self.describe(job))
        return described

    def _needed_by(self, job_id: str) -> list[str]:
        settings = self.plan_of(job_id)["settings"]
        return [needed for key in STARTS if (needed := job_named(settings.get(key)))]

    def _require_its_starts(self, job_id: str, doing: str) -> None:
        if set(self._needed_by(job_id)) - {job["id"] for job in self.store.jobs()}:
            raise RefusalError(409, f"this job cannot {doing}: the job that it starts or learns from was deleted")

    def settings(self, job_id: str) -> Settings:
        """All of them once it has begun to train, and until then those of its preset and its request."""
        run = self.run_of(job_id)
        has_begun = (run.path / "run.json").exists()
        settings = run.started_with()["settings"] if has_begun else settings_of(self.plan_of(job_id))
        shown = {key: value for key, value in settings.items() if key != "out"}
        return {key: self.messages.without_paths(v) if isinstance(v, str) else v for key, v in shown.items()}

    def retry(self, job_id: str) -> None:
        self._check_room()
        with self._admission:
            state = self.store.get(job_id)["state"]
            self._require_its_starts(job_id, "go on")
            if not self.store.move(job_id, ("failed", "cancelled"), "queued"):
                raise RefusalError(409, f"job {job_id} is {state}, not failed or cancelled")
        self.runner.wake()

    def delete(self, job_id: str, force: bool) -> None:
        with self._admission:
            self.store.get(job_id)
            for job in self.store.jobs("queued", "running", *(() if force else ("failed", "cancelled"))):
                if job_id in self._needed_by(job["id"]):
                    is_active = job["state"] in ("queued", "running")
                    advice = "wait for it, or cancel it" if is_active else "delete that first, or send force=true"
                    raise RefusalError(409, f"job {job['id']} is {job['state']}, and needs this one: {advice}")
            self.runner.cancel(job_id)
            write_text(self.store.folder(job_id) / "unaccepted", "")
            self.store.remove(job_id)

    def evaluation(self, job_id: str, device: str) -> Path:
        """The folder with its scores and its report. It is made once."""
        folder = self.run_of(job_id, finished=True).path.parent
        if not (folder / EVALUATION).exists():
            with self._evaluating:
                if not (folder / EVALUATION).exists():
                    self._require_its_starts(job_id, "be scored")
                    Worker(folder, "evaluate", device).result()
        return folder / EVALUATION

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


def flush_to_disk(folder: Path) -> None:
    """So that an accepted job survives a power cut too. Windows can flush only a file at a time."""
    if hasattr(os, "sync"):
        os.sync()
        return
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@lru_cache(maxsize=4096)
def _stored_plan(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


@lru_cache(maxsize=4096)
def _progress(run: Run, version: object) -> dict[str, Any]:
    """Clients ask every second, and a long run's history is read only when it has changed."""
    history = run.history()
    loss = next((line["train/loss"] for line in reversed(history) if "train/loss" in line), None)
    rates = [rate for line in history[-20:] for key, rate in line.items() if key.endswith("_per_second")]
    progress = {"step": history[-1]["step"] if history else 0, "loss": loss, "metrics": run.metrics}
    if not (rates and (run.path / "run.json").exists()):
        return progress | {"seconds_a_step": None}
    settings = run.started_with()["settings"]  # `train.memory_gb` decides the batch only as the run starts
    batch = settings["train.batch_size"] * settings.get("train.devices", 1)
    return progress | {"steps": settings["train.steps"], "seconds_a_step": batch / median(rates)}
