"""Takes one request through the queue and the engine, for as long as its client is there."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.core.output_stream import OutputStream
from surefoot.engine.server.config import MAX_REPLIES
from surefoot.engine.server.errors import api_error, queue_full
from surefoot.engine.server.metrics import Metrics
from surefoot.engine.server.request_limits import BODY_BYTES
from surefoot.engine.server.response_writer import PreparedRequest
from surefoot.errors import GrammarError, OptionError

Result = TypeVar("Result")
_WORKERS = 4
_LARGE_BODY = 256 << 10  # bytes; tokenizing one may take seconds, so they take turns in a thread of their own
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


class AdmissionControl:
    """Bounds the work that has been taken on."""

    def __init__(self, engine_thread: EngineThread, metrics: Metrics, max_queued: int) -> None:
        self.engine_thread, self.metrics = engine_thread, metrics
        self._capacity = engine_thread.engine.config.max_num_seqs + max_queued
        self._preparing = 0
        self._threads = ThreadPoolExecutor(_WORKERS, "surefoot-intake")
        self._slow_lane = ThreadPoolExecutor(1, "surefoot-large-intake")

    async def prepare(self, scope: Scope, replies: int, work: Callable[[], Result]) -> Result:
        """Runs `work` off the event loop, if there is room for more."""
        if replies > MAX_REPLIES:
            raise OptionError(f"n times the number of prompts is {replies}; ask for at most {MAX_REPLIES} replies")
        # A grammar goes on compiling when its client has left, so those count too. One with tools holds two entries.
        compiling = len(self.engine_thread.engine.processor.compiler.pending) - _WORKERS
        if max(self._preparing + self.engine_thread.num_open_sequences, compiling) >= self._capacity:
            self.metrics.turned_away.inc()
            raise queue_full()
        self._preparing += replies
        threads = self._slow_lane if scope[BODY_BYTES] > _LARGE_BODY else self._threads
        future = asyncio.get_running_loop().run_in_executor(threads, work)
        future.add_done_callback(lambda _: self._release(future, replies))
        return await asyncio.shield(future)  # a thread cannot be stopped, so it keeps its place until it ends

    def _release(self, future: asyncio.Future[Result], replies: int) -> None:
        future.exception()  # or, with its client gone, asyncio would log it
        asyncio.get_running_loop().call_soon(self._vacate, replies)

    def _vacate(self, replies: int) -> None:
        self._preparing -= replies


class GenerationResponse(Response):
    """Its status waits for the first token, so that a refusal is a plain 400 even to a client that streams."""

    def __init__(self, admission: AdmissionControl, replies: int, make_job: Callable[[], PreparedRequest]) -> None:
        super().__init__()
        self._gate, self._replies, self._make_job = admission, replies, make_job
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering, leaving = asyncio.ensure_future(self._answer(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            job = await self._gate.prepare(scope, self._replies, self._make_job)
            with self._gate.engine_thread.feed(job.arrivals, job.is_streamed) as feed:
                if job.body.stream:
                    await self._stream(job, feed, send)
                    ending = "data: [DONE]\n\n"
                else:
                    response = Response(await job.whole(await anext(feed)), media_type="application/json")
        except TimeoutError:  # the client has stopped reading
            raise
        except Exception as error:
            if isinstance(error, GrammarError):
                self._gate.metrics.refusals.inc()
            failure = api_error(error)
            response, ending = failure.response(), failure.last_events()
        if self._has_started:
            await send({"type": "http.response.body", "body": ending.encode()})
        else:
            await response(scope, receive, send)

    async def _stream(self, job: PreparedRequest, feed: OutputStream, send: Send) -> None:
        async for deltas in feed:
            if not self._has_started:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._has_started = True
            if events := await job.events(deltas):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
