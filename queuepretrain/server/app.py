"""The FastAPI application: the API, its errors and the page."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from queuepretrain import __version__
from queuepretrain.config.loader import Settings
from queuepretrain.errors import UserError
from queuepretrain.server.guard import Guard
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.limits import Limits
from queuepretrain.server.routes.jobs import job_routes
from queuepretrain.server.routes.models import model_routes
from queuepretrain.server.serving import Models

POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"


class _Page(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Any:
        response = super().file_response(*args, **kwargs)
        response.headers.update({"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"})
        return response


def create_app(root: Path, token: str, presets: dict[str, Settings], limits: Limits, device: str) -> FastAPI:
    jobs = Jobs(root, presets, limits)
    models = Models(jobs, device)

    @asynccontextmanager
    async def running_jobs(app: FastAPI) -> AsyncIterator[None]:
        jobs.runner.start()
        yield
        jobs.runner.close()

    # FastAPI's own documentation pages load scripts from a CDN; /docs/ is drawn from the same schema without one.
    app = FastAPI(title="queuepretrain", version=__version__, lifespan=running_jobs, docs_url=None, redoc_url=None)
    app.include_router(model_routes(models, limits), prefix="/api")
    app.include_router(job_routes(jobs, models), prefix="/api")
    app.openapi()["security"] = [{"token": []}]
    app.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    app.mount("/", _Page(packages=[(__package__, "page")], html=True))
    app.add_middleware(Guard, token=token, limits=limits)

    @app.exception_handler(UserError)
    async def refuse(request: Request, error: UserError) -> JSONResponse:
        return JSONResponse({"detail": jobs.store.without_paths(str(error))}, getattr(error, "status", 422))

    @app.exception_handler(RequestValidationError)
    async def explain(request: Request, error: RequestValidationError) -> JSONResponse:
        faults = (f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}" for fault in error.errors())
        return JSONResponse({"detail": "; ".join(faults)}, 422)

    @app.exception_handler(ClientDisconnect)
    async def drop(request: Request, error: ClientDisconnect) -> JSONResponse:
        return JSONResponse({"detail": "the upload was cut short"}, 400)

    return app
