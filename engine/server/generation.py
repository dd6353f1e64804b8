"""Runs one request through admission and the engine, for as long as its client stays connected."""

import asyncio
from collections.abc import Callable, Iterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.core.output_stream import OutputStream
from surefoot.engine.server.admission import AdmissionControl
from surefoot.engine.server.errors import to_api_error
from surefoot.engine.server.json_encoding import count_events
from surefoot.engine.server.metrics import Metrics
from surefoot.engine.server.pacing import BLOCK_CHARS, Pacer
from surefoot.engine.server.service import PreparedRequest, Writer
from surefoot.errors import GrammarError

Generate = Callable[[int, Callable[[], PreparedRequest]], Response]
"""Makes a `GenerationResponse` from the number of sequences, and a function that prepares them."""

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


class GenerationResponse(Response):
    """A response that generates its body, whole or as server-sent events. A client that leaves aborts the request.

    The status is not sent before the first token, so that a refusal is a plain 400 even to a client that streams.
    """

    def __init__(
        self,
        engine_thread: EngineThread,
        admission: AdmissionControl,
        metrics: Metrics,
        pacer: Pacer,
        num_seqs: int,
        prepare: Callable[[], PreparedRequest],
    ) -> None:
        super().__init__()
        self._engine_thread = engine_thread
        self._admission = admission
        self._metrics = metrics
        self._pacer = pacer
        self._num_seqs = num_seqs
        self._prepare = prepare
        self._has_sent_status = False
        self._num_sent_events = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.ensure_future(self._respond(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        try:
            await asyncio.wait([responding, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            disconnect.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            prepared = await self._admission.admit(scope, self._num_seqs, self._prepare)
            with self._engine_thread.submit(prepared.requests, prepared.wants_deltas) as stream:
                if prepared.stream:
                    await self._send_events(prepared.writer, stream, send)
                else:
                    await self._send_whole(prepared.writer.write_whole(await anext(stream)), send)
        except TimeoutError:  # the client has stopped reading
            raise
        except Exception as error:
            if isinstance(error, GrammarError):
                self._metrics.grammar_refusals.inc()
            api_error = to_api_error(error, scope)
            if self._has_sent_status:
                await _send_body(send, api_error.last_events(scope, self._num_sent_events).encode(), is_last=True)
            else:
                await api_error.response(scope)(scope, receive, send)

    async def _send_whole(self, pieces: Iterator[str], send: Send) -> None:
        """Sends a body of one block with its length, and a longer one in chunks as it is made."""
        async for block in self._pacer.blocks(pieces):
            is_last = len(block) < BLOCK_CHARS
            if not self._has_sent_status:
                length = [(b"content-length", b"%d" % len(block))] if is_last else []
                await self._send_status(_JSON_HEADERS + length, send)
            await _send_body(send, block, is_last)

    async def _send_events(self, writer: Writer, stream: OutputStream, send: Send) -> None:
        async for deltas in stream:
            if not self._has_sent_status:
                await self._send_status(_STREAM_HEADERS, send)
            async for block in self._pacer.blocks(writer.write_events(deltas)):
                if block:
                    await _send_body(send, block, is_last=False)
                    self._num_sent_events += count_events(block)
        await _send_body(send, writer.end_of_stream.encode(), is_last=True)

    async def _send_status(self, headers: list[tuple[bytes, bytes]], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_sent_status = True


async def _send_body(send: Send, body: bytes, is_last: bool) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": not is_last})
