"""Stands before the routes: checks the key, and bounds what a client can make the server hold or wait for."""

import asyncio
import contextlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.engine.server.config import ServerConfig
from surefoot.engine.server.errors import ApiError

BODY_BYTES = "surefoot.body_bytes"  # a key of the scope


class RequestLimitsMiddleware:
    def __init__(self, app: ASGIApp, config: ServerConfig, open_paths: Collection[str]) -> None:
        self._app, self._config, self._open_paths = app, config, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._config.client_timeout_seconds):
                await send(message)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        headers = Headers(scope=scope)
        try:
            if scope["path"] not in self._open_paths:
                self._check_key(headers)
            body = await self._body(headers, receive)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return
        if body is not None:
            scope[BODY_BYTES] = len(body)
            unread: list[Message] = [{"type": "http.request", "body": body}]
            with contextlib.suppress(TimeoutError):  # the connection is then closed
                await self._app(scope, replay, send_in_time)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        key = self._config.api_key
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), key.encode())):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    async def _body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has left."""
        limit, seconds, body = self._config.max_body_bytes, self._config.client_timeout_seconds, bytearray()
        try:
            async with asyncio.timeout(seconds):
                while max(len(body), int(headers.get("content-length", 0))) <= limit:
                    if (message := await receive())["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= limit:
                        return bytes(body)
        except TimeoutError:
            message_text = f"the body did not arrive within {seconds:g} s; send it again"
            raise ApiError(408, message_text, headers={"Connection": "close"}) from None
        raise ApiError(413, f"the body is above max_body_bytes ({limit}); send less, or raise that limit")
