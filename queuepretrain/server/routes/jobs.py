"""The API for uploads and jobs."""

import os
import secrets
import shutil
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Path, Request
from fastapi.responses import FileResponse, PlainTextResponse

from queuepretrain import __version__
from queuepretrain.formats.names import FormatName
from queuepretrain.server.archives import SPARE_DISK
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.limits import GB, RefusalError, past_limit
from queuepretrain.server.plans import JobRequest
from queuepretrain.server.serving import Models

LOG_BYTES = 20_000
FileName = Annotated[str, Path(pattern=r"^[^./\\\x00][^/\\\x00]*$", max_length=200)]
BINARY_BODY = {"requestBody": {"content": {"application/octet-stream": {"schema": {"format": "binary"}}}}}


def job_routes(jobs: Jobs, models: Models) -> APIRouter:
    api = APIRouter(tags=["jobs"])

    @api.get("/server")
    def server() -> dict[str, Any]:
        """The presets on offer, and the limits."""
        return {"version": __version__, "presets": list(jobs.presets), "limits": jobs.limits}

    @api.post("/uploads", status_code=201)
    def new_upload() -> dict[str, str]:
        """A place for a job's files. One that no job uses is removed after a day."""
        return {"upload": jobs.new_upload()}

    @api.put("/uploads/{upload}/{name}", openapi_extra=BINARY_BODY)
    async def put_file(upload: str, name: FileName, request: Request) -> dict[str, int]:
        """A table, an image, a zip or tar of files, or a shard, streamed to disk."""
        folder, size = jobs.upload_folder(upload), 0
        allowed = jobs.limits.upload_gb * GB - sum(f.stat().st_size for f in folder.iterdir() if f.name != name)
        room, partial = shutil.disk_usage(folder).free - SPARE_DISK, folder / f".{secrets.token_hex(8)}"
        try:
            async with await anyio.open_file(partial, "wb") as file:
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > allowed:
                        raise past_limit("the upload is", "upload_gb", jobs.limits)
                    if size > room:
                        raise RefusalError(507, "the server's disk is full")
                    await file.write(chunk)
            partial.replace(folder / name)
        finally:
            partial.unlink(missing_ok=True)
        return {"bytes": size}

    @api.post("/plans")
    def check_plan(request: JobRequest) -> dict[str, Any]:
        """Check a request's settings, before its files are sent."""
        return {key: value for key, value in jobs.plan(request).items() if key in ("verb", "preset", "objective")}

    @api.post("/jobs", status_code=201)
    def create_job(request: JobRequest) -> dict[str, Any]:
        """Unpack and check the upload, and queue the job. `problems` names what training will skip."""
        return jobs.create(request)

    @api.get("/jobs")
    def list_jobs() -> list[dict[str, Any]]:
        """Newest first."""
        return [jobs.describe(job["id"]) for job in reversed(jobs.store.jobs())]

    @api.get("/jobs/{job}")
    def get_job(job: str) -> dict[str, Any]:
        """Its `state`, `step` of `steps`, `loss`, last validation `metrics`, and `error`."""
        return jobs.describe(job)

    @api.get("/jobs/{job}/metrics")
    def get_metrics(job: str, after: int = -1) -> list[dict[str, float]]:
        """The lines of `metrics.jsonl` past step `after`."""
        return [line for line in jobs.run_of(job).history() if line["step"] > after]

    @api.get("/jobs/{job}/log", response_class=PlainTextResponse)
    def get_log(job: str) -> str:
        """The end of what its processes printed."""
        with (jobs.run_of(job).path.parent / "log.txt").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_BYTES))
            return jobs.store.without_paths(file.read().decode(errors="replace"))

    @api.post("/jobs/{job}/cancel")
    def cancel_job(job: str) -> dict[str, Any]:
        """Stop it at a checkpoint, and keep its files."""
        jobs.runner.cancel(job)
        return jobs.describe(job)

    @api.post("/jobs/{job}/retry")
    def retry_job(job: str) -> dict[str, Any]:
        """Queue a failed or cancelled job again. It resumes from its checkpoint."""
        jobs.retry(job)
        return jobs.describe(job)

    @api.delete("/jobs/{job}", status_code=204)
    def delete_job(job: str) -> None:
        """Stop it, and remove its data and its model."""
        jobs.delete(job)
        models.forget(job)

    @api.get("/jobs/{job}/model", response_class=FileResponse)
    def download(job: str, to: FormatName = "model") -> Any:
        """A zip of the model folder or of an export. `X-Checksum-SHA256` is the zip's."""
        path, digest = jobs.archive(job, to)
        return FileResponse(path, filename=f"{job}-{to}.zip", headers={"X-Checksum-SHA256": digest})

    return api
