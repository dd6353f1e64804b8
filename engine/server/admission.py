"""Bounds the work that the server takes on, and prepares admitted requests off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.types import Scope

from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.server.config import MAX_SEQUENCES
from surefoot.engine.server.errors import queue_full
from surefoot.engine.server.metrics import Metrics
from surefoot.engine.server.request_limits import BODY_BYTES_KEY
from surefoot.errors import OptionError

Result = TypeVar("Result")
_NUM_WORKERS = 4
_LARGE_BODY_BYTES = 256 << 10  # tokenizing a larger body may take seconds, so those take turns in a thread of their own


class AdmissionControl:
    """Refuses requests with a 429 once `max_num_seqs + max_queued` sequences are being prepared or are open."""

    def __init__(self, engine_thread: EngineThread, metrics: Metrics, max_queued: int) -> None:
        self._engine_thread = engine_thread
        self._metrics = metrics
        self._capacity = engine_thread.engine.config.max_num_seqs + max_queued
        self._num_preparing = 0  # sequences
        self._workers = ThreadPoolExecutor(_NUM_WORKERS, "surefoot-input")
        self._large_body_worker = ThreadPoolExecutor(1, "surefoot-large-input")

    async def admit(self, scope: Scope, num_seqs: int, prepare: Callable[[], Result]) -> Result:
        """If there is room, runs `prepare` in a worker thread and returns its result."""
        if num_seqs > MAX_SEQUENCES:
            raise OptionError(f"n times the number of prompts is {num_seqs}; ask for at most {MAX_SEQUENCES} replies")
        if self._is_full():
            self._metrics.rejected_requests.inc()
            raise queue_full()
        self._num_preparing += num_seqs
        workers = self._large_body_worker if scope[BODY_BYTES_KEY] > _LARGE_BODY_BYTES else self._workers
        future = asyncio.get_running_loop().run_in_executor(workers, prepare)
        future.add_done_callback(partial(self._on_prepared, num_seqs))
        # A thread cannot be cancelled, so its sequences count until it ends, even if the client has left.
        return await asyncio.shield(future)

    def _is_full(self) -> bool:
        num_seqs = self._num_preparing + self._engine_thread.num_open_sequences
        # A grammar goes on compiling when its client has left, so those count too. One with tools holds two entries.
        num_compiling = len(self._engine_thread.engine.processor.compiler.pending) - _NUM_WORKERS
        return max(num_seqs, num_compiling) >= self._capacity

    def _on_prepared(self, num_seqs: int, future: asyncio.Future[Any]) -> None:
        future.exception()  # marks any error as seen; with the client gone, asyncio would otherwise log it
        # A turn of the loop later, when the request is about to be counted by the engine thread.
        asyncio.get_running_loop().call_soon(self._release, num_seqs)

    def _release(self, num_seqs: int) -> None:
        self._num_preparing -= num_seqs
