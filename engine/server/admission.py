"""Bounds the work that the server takes on, and prepares admitted requests off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.types import Scope

from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.core.preparing import wait_or_cancel
from surefoot.engine.server.config import LARGE_BODY_BYTES, MAX_SEQUENCES, ServerConfig
from surefoot.engine.server.errors import queue_full
from surefoot.engine.server.metrics import Metrics
from surefoot.engine.server.request_limits import BODY_BYTES_KEY
from surefoot.engine.server.service import PreparedRequest
from surefoot.errors import OptionError

Result = TypeVar("Result")
_NUM_WORKERS = 4


class AdmissionControl:
    """Refuses requests with a 429 once `max_num_seqs + max_queued_requests` sequences are in preparation or open."""

    def __init__(self, engine_thread: EngineThread, metrics: Metrics, config: ServerConfig) -> None:
        self._engine_thread = engine_thread
        self._metrics = metrics
        self._capacity = engine_thread.engine.config.max_num_seqs + config.max_queued_requests
        self._max_step_seconds = config.max_step_seconds
        self._num_preparing = 0  # sequences
        self._workers = ThreadPoolExecutor(_NUM_WORKERS, "surefoot-input")
        self._large_body_worker = ThreadPoolExecutor(1, "surefoot-large-input")

    async def run(self, scope: Scope, work: Callable[[], Result]) -> Result:
        """If there is room, runs work that needs no engine in a worker thread, and returns its result."""
        return await asyncio.shield(self._start(scope, 1, work))

    async def admit(self, scope: Scope, num_seqs: int, prepare: Callable[[], PreparedRequest]) -> PreparedRequest:
        """If there is room and the engine is healthy, prepares a request in a worker thread."""
        self._engine_thread.check_health(self._max_step_seconds)
        return await wait_or_cancel(self._start(scope, num_seqs, prepare))

    def _start(self, scope: Scope, num_seqs: int, prepare: Callable[[], Result]) -> asyncio.Future[Result]:
        if num_seqs > MAX_SEQUENCES:
            raise OptionError(f"n times the number of prompts is {num_seqs}; ask for at most {MAX_SEQUENCES} replies")
        if self._is_full():
            self._metrics.rejected_requests.inc()
            raise queue_full()
        self._num_preparing += num_seqs
        workers = self._large_body_worker if scope[BODY_BYTES_KEY] > LARGE_BODY_BYTES else self._workers
        future = asyncio.get_running_loop().run_in_executor(workers, prepare)
        # A thread cannot be cancelled, so its sequences count until it ends, even if the client has left.
        future.add_done_callback(partial(self._on_prepared, num_seqs))
        return future

    def _is_full(self) -> bool:
        return self._num_preparing + self._engine_thread.num_open_sequences >= self._capacity

    def _on_prepared(self, num_seqs: int, future: asyncio.Future[Any]) -> None:
        future.exception()  # marks any error as seen; with the client gone, asyncio would otherwise log it
        # A turn of the loop later, when the request is about to be counted by the engine thread.
        asyncio.get_running_loop().call_soon(self._release, num_seqs)

    def _release(self, num_seqs: int) -> None:
        self._num_preparing -= num_seqs
