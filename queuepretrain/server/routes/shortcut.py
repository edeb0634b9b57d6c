"""Takes `embed` straight to its handler. FastAPI's layers were a third of what a call costs beside the model."""

import re
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from queuepretrain.errors import UserError

EMBED = re.compile(r"/api/jobs/([^/]+)/embed")
REFUSALS = (UserError, HTTPException, ClientDisconnect)

Embed = Callable[[str, Request], Awaitable[Response]]
Refuse = Callable[[Request, Exception], Awaitable[Response]]


class Shortcut:
    def __init__(self, app: ASGIApp, embed: Embed, refuse: Refuse) -> None:
        self.app, self.embed, self.refuse = app, embed, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = scope.get("method") == "POST" and EMBED.fullmatch(scope["path"])
        if not match:
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await self.embed(match[1], request)
        except REFUSALS as error:
            response = await self.refuse(request, error)
        await response(scope, receive, send)
