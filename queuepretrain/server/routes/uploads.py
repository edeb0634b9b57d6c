"""The API for a job's files, before there is a job."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Path, Query, Request

from queuepretrain.server.jobs import Jobs
from queuepretrain.server.routes import replies

FileName = Annotated[str, Path(pattern=r"^[^./\\\x00][^/\\\x00]*$", max_length=1000, examples=["pairs.csv"])]
BINARY_BODY = {"requestBody": {"content": {"application/octet-stream": {"schema": {"format": "binary"}}}}}
DataSettings = Annotated[
    dict[str, Any],
    Body(embed=True, description="Only `data` settings.", examples=[{"data.train": "pairs.csv"}]),
]


def upload_routes(jobs: Jobs) -> APIRouter:
    api, uploads = APIRouter(tags=["Uploads"], prefix="/uploads"), jobs.uploads

    @api.post("", status_code=201, response_model=replies.Upload)
    def new_upload(job: Annotated[str | None, Query(description="Begin with this job's data.")] = None) -> Any:
        """A place for a job's files. One that no job uses is removed after a day."""
        return uploads.describe(jobs.new_upload(job))

    @api.put("/{upload}/{name}", openapi_extra=BINARY_BODY, response_model=replies.Received)
    async def put_file(upload: str, name: FileName, request: Request) -> Any:
        """A table, an image, a zip or tar of files, or a shard, streamed to disk. It replaces a file of that name."""
        return {"bytes": await uploads.receive(upload, name, request.stream())}

    @api.post("/{upload}/reading", response_model=replies.Reading)
    def read_upload(upload: str, settings: DataSettings = {}) -> Any:  # noqa: B006
        """Read the files in every way that training can: counts, classes, examples, and what would be skipped."""
        return jobs.read_upload(upload, settings)

    @api.get("", response_model=list[replies.Upload])
    def list_uploads() -> Any:
        """Those that no job has used, newest first."""
        return uploads.all()

    @api.get("/{upload}", response_model=replies.Upload)
    def get_upload(upload: str) -> Any:
        """Its files."""
        return uploads.describe(upload)

    @api.delete("/{upload}/{name}", status_code=204)
    def delete_file(upload: str, name: FileName) -> None:
        """Take one file out."""
        uploads.remove_file(upload, name)

    @api.delete("/{upload}", status_code=204)
    def delete_upload(upload: str) -> None:
        """Remove it, with its files."""
        uploads.remove(upload)

    return api
