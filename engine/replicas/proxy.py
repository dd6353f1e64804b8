"""Takes the API's requests and hands them to Ray's router.

Ray's own proxy is not used: it cannot see a request's schema, and when a replica dies it ends the stream with no error.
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
from surefoot.engine.server.json_encoding import count_events

_FORWARDED_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string")


class Proxy:
    """An ASGI app that forwards requests to the replicas, and answers /health and /metrics itself.

    It must be behind `RequestLimitsMiddleware`, which delivers the body as one message. Beyond `capacity` open
    requests it answers 429.
    """

    def __init__(
        self, handle: DeploymentHandle[Any], aggregator: Any, count_running_replicas: Callable[[], int], capacity: int
    ) -> None:
        self._handle = handle
        self._aggregator = aggregator
        self._count_running_replicas = count_running_replicas
        self._affinity = Affinity()
        # Ray's own limit counts requests that are still being routed as queued, so it refuses bursts that would fit.
        self._capacity = asyncio.Semaphore(capacity)
        self._stopped = asyncio.Event()
        self._stop_message = ""

    def stop(self, message: str) -> None:
        """Fails the open requests with a 503."""
        self._stop_message = message
        self._stopped.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        sender = _ResponseSender(send)
        responding = asyncio.create_task(self._respond(scope, body, receive, sender))
        disconnect = asyncio.ensure_future(receive())
        stopped = asyncio.create_task(self._stopped.wait())
        tasks: list[asyncio.Future[Any]] = [responding, disconnect, stopped]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if responding.done():
            error = responding.result()
        elif disconnect.done():
            error = None
        else:
            error = ApiError(503, self._stop_message, code="engine_stopped")
        if error is not None and not sender.has_ended:
            await sender.fail(error, scope, receive)

    async def _respond(self, scope: Scope, body: bytes, receive: Receive, sender: "_ResponseSender") -> ApiError | None:
        """Sends the response, or returns the error to send in its place."""
        try:
            match scope["method"], scope["path"]:
                case "GET", "/health":
                    num_running = await asyncio.to_thread(self._count_running_replicas)
                    if num_running == 0:
                        return ApiError(503, "no replica is running; Ray is starting them", code="engine_stopped")
                    await Response()(scope, receive, sender.send)
                case "GET", "/metrics":
                    page = await self._aggregator.render.remote()
                    await Response(page, media_type=CONTENT_TYPE_LATEST)(scope, receive, sender.send)
                case _:
                    if self._capacity.locked():
                        return queue_full()
                    async with self._capacity:
                        await self._forward(scope, body, sender)
        except (RayError, RayServeException) as error:  # its message is left out, as it may quote a prompt
            logging.getLogger("surefoot").error("a request was lost with its replica (%s)", type(error).__name__)
            return ApiError(503, "the replica that had this request has stopped; send it again", code="replica_lost")
        return None

    async def _forward(self, scope: Scope, body: bytes, sender: "_ResponseSender") -> None:
        forwarded_scope = {key: scope[key] for key in _FORWARDED_SCOPE_KEYS}
        forwarded_scope["headers"] = [header for header in scope["headers"] if header[0] == b"content-type"]
        with self._affinity.session(body) as session_id:
            method = self._handle.options(method_name="handle_http", stream=True, session_id=session_id)
            messages: Any = method.remote(forwarded_scope, body)
            try:
                async for message in messages:
                    await sender.send(message)
            finally:
                if not sender.has_ended:
                    messages.cancel()


class _ResponseSender:
    """Sends ASGI messages, holding the status back until there is a body, so that only a stream can fail halfway."""

    def __init__(self, send: Send) -> None:
        self.has_ended = False
        self._send = send
        self._start_message: dict[str, Any] = {}
        self._has_sent_status = False
        self._num_sent_events = 0

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            self._start_message = message
            return
        if not self._has_sent_status:
            self._has_sent_status = True
            await self._send(self._start_message)
        self.has_ended = not message.get("more_body")
        self._num_sent_events += count_events(message.get("body", b""))
        await self._send(message)

    async def fail(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        if self._has_sent_status:
            events = error.last_events(scope, self._num_sent_events)
            await self._send({"type": "http.response.body", "body": events.encode()})
        else:
            await error.response(scope)(scope, receive, self._send)
