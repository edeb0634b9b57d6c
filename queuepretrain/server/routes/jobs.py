"""The API for jobs."""

import json
import os
import shutil
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse, HTMLResponse, PlainTextResponse

from queuepretrain.formats.names import FormatName
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.models.loaded import Models
from queuepretrain.server.plans import JobRequest
from queuepretrain.server.routes import replies

LOG_BYTES = 20_000
Force = Annotated[bool, Query(description="Even if a failed or cancelled job needs it, and could then not go on.")]


class Zip(FileResponse):
    media_type = "application/zip"


def job_routes(jobs: Jobs, models: Models) -> APIRouter:
    api = APIRouter(tags=["Jobs"], prefix="/jobs")

    @api.post("", status_code=201, response_model=replies.Job)
    def create_job(request: JobRequest) -> Any:
        """Unpack and check the upload, and queue the job. `notes` and `problems` say what training will skip."""
        return jobs.create(request)

    @api.get("", response_model=list[replies.Job])
    def list_jobs() -> Any:
        """Newest first."""
        return jobs.describe_all()

    @api.get("/{job}", response_model=replies.Job)
    def get_job(job: str) -> Any:
        """Its state, progress and scores."""
        return jobs.describe(jobs.store.get(job))

    @api.get("/{job}/metrics")
    def get_metrics(job: str, after: int = -1) -> list[dict[str, float]]:
        """The lines of `metrics.jsonl` past step `after`. Each has `step`, and keys such as `train/loss`."""
        return [line for line in jobs.run_of(job).history() if line["step"] > after]

    @api.get("/{job}/log", response_class=PlainTextResponse)
    def get_log(job: str) -> str:
        """The end of what its processes printed."""
        with suppress(FileNotFoundError), (jobs.run_of(job).path.parent / "log.txt").open("rb") as file:
            if file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_BYTES)):
                file.readline()  # half a line could hold half a path
            return jobs.messages.for_client(file.read().decode(errors="replace"))
        return ""

    @api.get("/{job}/settings")
    def get_settings(job: str) -> dict[str, Any]:
        """What it runs with, by dotted key."""
        return jobs.settings(job)

    @api.get("/{job}/data", response_model=replies.Data)
    def get_data(job: str) -> Any:
        """What was read from its files."""
        stored = jobs.run_of(job).path.parent / "data.json"
        return json.loads(stored.read_bytes()) if stored.exists() else jobs.store.get(job)

    @api.get("/{job}/evaluation", response_model=replies.Evaluation)
    def get_evaluation(job: str) -> Any:
        """Its score on its validation set, before and after training. The first call may have to score it."""
        return json.loads((jobs.evaluation(job, models.device) / "scores.json").read_bytes())

    @api.get("/{job}/report", response_class=HTMLResponse)
    def get_report(job: str) -> str:
        """The evaluation report, as one file: its scores, and the cases that it does worst on."""
        return (jobs.evaluation(job, models.device) / "report.html").read_text(encoding="utf-8")

    @api.get("/{job}/model", response_class=Zip)
    def download(job: str, to: FormatName = "model") -> Any:
        """A zip of the model folder or of an export. The header `X-Checksum-SHA256` is the zip's."""
        path, digest = jobs.archive(job, to)
        return Zip(path, filename=f"{job}-{to}.zip", headers={"X-Checksum-SHA256": digest})

    @api.post("/{job}/cancel", response_model=replies.Job)
    def cancel_job(job: str) -> Any:
        """Stop it at a checkpoint, and keep its files."""
        jobs.runner.cancel(job)
        return get_job(job)

    @api.post("/{job}/retry", response_model=replies.Job)
    def retry_job(job: str) -> Any:
        """Queue a failed or cancelled job again. It resumes from its checkpoint."""
        jobs.retry(job)
        return get_job(job)

    @api.delete("/{job}", status_code=204)
    def delete_job(job: str, force: Force = False) -> None:
        """Stop it, and remove its data and its model. Refused while an unfinished job needs it."""
        jobs.delete(job, force)
        models.forget(job)  # first, since Windows keeps a file that is in use
        shutil.rmtree(jobs.store.folder(job), ignore_errors=True)

    return api
