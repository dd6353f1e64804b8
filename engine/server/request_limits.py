"""Checks the API key, and bounds what a client can make the server hold or wait for."""

import asyncio
import contextlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.engine.server.config import MAX_SEQUENCES, ServerConfig
from surefoot.engine.server.errors import ApiError

BODY_BYTES_KEY = "surefoot.body_bytes"  # where the ASGI scope holds the size of the body
# Parsing an array or object costs far more than its two bytes. A message or a part of one takes over 20.
_MIN_BYTES_PER_CONTAINER = 16
_ALWAYS_ALLOWED_CONTAINERS = 1 << 16


class RequestLimitsMiddleware:
    """Reads the whole body before the app runs, and hands it over as one message. `public_paths` need no key."""

    def __init__(self, app: ASGIApp, config: ServerConfig, public_paths: Collection[str]) -> None:
        self._app = app
        self._config = config
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            if scope["path"] not in self._public_paths:
                self._check_key(headers)
            body = await self._read_body(headers, receive)
            self._check_containers(body or b"")
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
            return
        if body is None:
            return
        scope[BODY_BYTES_KEY] = len(body)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_body_first() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_timeout(message: Message) -> None:
            async with asyncio.timeout(self._config.client_timeout_seconds):
                await send(message)

        with contextlib.suppress(TimeoutError):  # the connection is then closed
            await self._app(scope, receive_body_first, send_with_timeout)

    def _check_key(self, headers: Headers) -> None:
        key = self._config.api_key
        if not key:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in offered):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """The whole body, or None if the client has left."""
        self._check_size(int(headers.get("content-length", 0)))
        timeout = self._config.client_timeout_seconds
        body = bytearray()
        try:
            async with asyncio.timeout(timeout):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise ApiError(
                408, f"the body did not arrive within {timeout:g} s; send it again", headers={"Connection": "close"}
            ) from None

    def _check_size(self, num_bytes: int) -> None:
        limit = self._config.max_body_bytes
        if num_bytes > limit:
            raise ApiError(413, f"the body is above max_body_bytes ({limit}); send less, or raise that limit")

    def _check_containers(self, body: bytes) -> None:
        """Refuses a body of very many arrays and objects without parsing it."""
        limit = max(_ALWAYS_ALLOWED_CONTAINERS, self._config.max_body_bytes // _MIN_BYTES_PER_CONTAINER)
        if _count_openings(body) <= limit:
            return
        without_escapes = body.replace(b"\\\\", b"").replace(b'\\"', b"")
        count = _count_openings(b"".join(without_escapes.split(b'"')[::2]))  # those outside strings
        if count > limit:
            raise ApiError(
                400,
                f"the body has {count} arrays and objects, above the limit of {limit}; "
                f"send at most {MAX_SEQUENCES} prompts, simplify the schemas, or raise max_body_bytes",
            )


def _count_openings(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")
