"""Spreads out the work on large responses and bodies, so that it holds up neither the event loop nor the engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator

BLOCK_CHARS = 64 << 10  # about 3 ms of work
# The engine's thread needs the GIL many times in a step, and waits for it each time that it is taken.
_REST_PER_SECOND_OF_WORK = 4


class Pacer:
    """Shared by a server's responses. While the engine has work, the large ones together take a fifth of the time."""

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self._is_engine_busy = is_engine_busy
        self._turn = asyncio.Lock()
        self._next_turn_time = 0.0

    async def blocks(self, pieces: Iterator[str]) -> AsyncIterator[bytes]:
        """Joins the pieces into blocks. The first comes at once, and only the last is shorter than `BLOCK_CHARS`."""
        block = _next_block(pieces)
        while len(block) >= BLOCK_CHARS:
            yield block
            async with self._turn:
                await asyncio.sleep(self._next_turn_time - time.monotonic() if self._is_engine_busy() else 0)
                started = time.thread_time()
                block = _next_block(pieces)
                self._next_turn_time = time.monotonic() + _REST_PER_SECOND_OF_WORK * (time.thread_time() - started)
        yield block

    def rests(self) -> Callable[[], None]:
        """Returns a function for this thread to call between pieces of work. It sleeps while the engine has work."""
        started = time.thread_time()

        def rest() -> None:
            nonlocal started
            if self._is_engine_busy():
                time.sleep(_REST_PER_SECOND_OF_WORK * (time.thread_time() - started))
            started = time.thread_time()

        return rest


def _next_block(pieces: Iterator[str]) -> bytes:
    taken = []
    num_chars = 0
    for piece in pieces:
        taken.append(piece)
        num_chars += len(piece)
        if num_chars >= BLOCK_CHARS:
            break
    return "".join(taken).encode()
