"""Checks the token and the size of each API call before any of its body is read."""

import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queuepretrain.server.limits import GB, MB, Limits, past_limit


class Guard:
    def __init__(self, app: ASGIApp, token: str, limits: Limits) -> None:
        self.app, self.expected, self.limits = app, f"Bearer {token}".encode(), limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("authorization", "").encode("latin-1")
        if scope["path"].startswith("/api") and not secrets.compare_digest(given, self.expected):
            detail = {"detail": "the token is wrong or missing"}
            return await JSONResponse(detail, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
        name, unit = ("upload_gb", GB) if scope["method"] == "PUT" else ("request_mb", MB)
        left, too_large = getattr(self.limits, name) * unit, str(past_limit("the request is", name, self.limits))
        if int(headers.get("content-length", 0)) > left:
            return await JSONResponse({"detail": too_large}, 413)(scope, receive, send)

        async def counted() -> Message:
            nonlocal left
            message = await receive()
            if (left := left - len(message.get("body", b""))) < 0:
                raise HTTPException(413, too_large)
            return message

        await self.app(scope, counted, send)
