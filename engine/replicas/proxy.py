"""Takes the API's requests and hands them to Ray's router.

Ray's own proxy cannot see a request's schema, and would cut a stream short without a word when its replica dies.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from surefoot.engine.replicas.affinity import Affinity
from surefoot.engine.server.errors import ApiError, queue_full

_FORWARDED = ("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string")


class Proxy:
    """An ASGI app, behind a `Guard` that has read the body."""

    def __init__(
        self, handle: DeploymentHandle[Any], aggregator: Any, running_replicas: Callable[[], int], capacity: int
    ) -> None:
        self._handle, self._board, self._running_replicas = handle, aggregator, running_replicas
        self._affinity = Affinity()
        # Ray's own limit counts requests that are still being routed as queued, so it refuses bursts that would fit.
        self._room = asyncio.Semaphore(capacity)
        self._stopped, self._why_stopped = asyncio.Event(), ""

    def stop(self, why: str) -> None:
        self._why_stopped = why
        self._stopped.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay, body = _Relay(send), (await receive())["body"]
        answering, leaving = (
            asyncio.create_task(self._answer(scope, body, receive, relay)),
            asyncio.ensure_future(receive()),
        )
        tasks: list[asyncio.Future[Any]] = [answering, leaving, asyncio.create_task(self._stopped.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if answering.done():
            failure = answering.result()
        else:
            failure = None if leaving.done() else ApiError(503, self._why_stopped, code="engine_stopped")
        if failure is not None and not relay.has_ended:
            await relay.fail(failure, scope, receive)

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, relay: "_Relay") -> ApiError | None:
        try:
            match scope["method"], scope["path"]:
                case "GET", "/health":
                    if not await asyncio.to_thread(self._running_replicas):
                        return ApiError(503, "no replica is running; Ray is starting them", code="engine_stopped")
                    await Response()(scope, receive, relay.send)
                case "GET", "/metrics":
                    await Response(await self._board.page.remote(), media_type=CONTENT_TYPE_LATEST)(
                        scope, receive, relay.send
                    )
                case _:
                    if self._room.locked():
                        return queue_full()
                    async with self._room:
                        await self._forward(scope, body, relay)
        except (RayError, RayServeException) as error:  # its message is left out, as it may quote a prompt
            logging.getLogger("surefoot").error("a request was lost with its replica (%s)", type(error).__name__)
            return ApiError(503, "the replica that had this request has stopped; send it again", code="replica_lost")
        return None

    async def _forward(self, scope: Scope, body: bytes, relay: "_Relay") -> None:
        request = {name: scope[name] for name in _FORWARDED}
        request["headers"] = [header for header in scope["headers"] if header[0] == b"content-type"]
        with self._affinity.session(body) as session:
            options = self._handle.options(method_name="exchange", stream=True, session_id=session)
            messages: Any = options.remote(request, body)
            try:
                async for message in messages:
                    await relay.send(message)
            finally:
                if not relay.has_ended:
                    messages.cancel()


class _Relay:
    """Holds a response's start back until it has a body, so that only a stream can fail halfway."""

    def __init__(self, send: Send) -> None:
        self._send, self._start, self._has_started, self.has_ended = send, dict[str, Any](), False, False

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        if not self._has_started:
            self._has_started = True
            await self._send(self._start)
        self.has_ended = not message.get("more_body")
        await self._send(message)

    async def fail(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        if self._has_started:
            await self._send({"type": "http.response.body", "body": error.last_events().encode()})
        else:
            await error.response()(scope, receive, self._send)
