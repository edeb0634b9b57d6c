"""The FastAPI application: the API, its errors and the page."""

import mimetypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from queuepretrain import __version__
from queuepretrain.config.loader import Settings
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.limits import Limits
from queuepretrain.server.models.loaded import Models
from queuepretrain.server.routes.guard import Guard
from queuepretrain.server.routes.jobs import job_routes
from queuepretrain.server.routes.models import model_routes
from queuepretrain.server.routes.plans import plan_routes
from queuepretrain.server.routes.shortcut import REFUSALS, Shortcut
from queuepretrain.server.routes.uploads import upload_routes

# The evaluation report is shown in a frame that inherits this, and has its styles inline.
POLICY = "default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


class _Page(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Any:
        response = super().file_response(*args, **kwargs)
        response.headers.update({"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"})
        return response


def create_app(root: Path, token: str, presets: dict[str, Settings], limits: Limits, device: str) -> ASGIApp:
    jobs = Jobs(root, presets, limits)
    models = Models(jobs, device)

    @asynccontextmanager
    async def running_jobs(app: FastAPI) -> AsyncIterator[None]:
        jobs.runner.start()
        yield
        jobs.runner.close()

    # FastAPI's own documentation pages load scripts from a CDN; /docs/ is drawn from the same schema without one.
    app = FastAPI(title="queuepretrain", version=__version__, lifespan=running_jobs, docs_url=None, redoc_url=None)
    of_models, embed = model_routes(models, limits)
    for routes in (of_models, job_routes(jobs, models), plan_routes(jobs), upload_routes(jobs)):
        app.include_router(routes, prefix="/api")
    describe = app.openapi

    def with_token() -> dict[str, Any]:
        schema = describe()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"token": []}]}

    app.openapi = with_token  # type: ignore[method-assign]  # when it is first asked for, and not at each start
    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which browsers refuse to run
    app.mount("/", _Page(packages=[(__package__, "page")], html=True))

    async def refuse(request: Request, error: Exception) -> Response:
        match error:
            case RequestValidationError():
                faults = (f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}" for fault in error.errors())
                return JSONResponse({"detail": "; ".join(faults)}, 422)
            case ClientDisconnect():
                return JSONResponse({"detail": "the upload was cut short"}, 400)
            case HTTPException():
                return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        return JSONResponse({"detail": jobs.messages.for_client(str(error))}, getattr(error, "status", 422))

    for kind in (*REFUSALS, RequestValidationError):
        app.add_exception_handler(kind, refuse)
    return Guard(Shortcut(app, embed, refuse), token, limits)
