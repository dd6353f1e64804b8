"""Bounds the rows of a job that are in memory, and runs coroutines under that bound."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable, Iterator
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_HELD_PER_RUNNING = 16  # how far other rows may get ahead of a slow one, when results come in order


class Window(Generic[Result]):
    """Numbers the rows as they start, and holds their results until they are taken.

    With `in_order`, a result waits for those of all earlier rows.
    """

    def __init__(self, max_running: int, in_order: bool) -> None:
        self._max_running = max_running
        self._in_order = in_order
        self._max_open = max_running * (_HELD_PER_RUNNING if in_order else 1)
        self._finished: dict[int, Result] = {}
        self._num_started = 0
        self._num_taken = 0

    @property
    def has_room(self) -> bool:
        num_open = self._num_started - self._num_taken
        return num_open < self._max_open and num_open - len(self._finished) < self._max_running

    def start(self) -> int:
        """Counts one more row as running, and returns its index."""
        self._num_started += 1
        return self._num_started - 1

    def finish(self, index: int, result: Result) -> None:
        self._finished[index] = result

    def take(self) -> Iterator[Result]:
        """Yields the results that are due, and forgets them."""
        while (index := self._num_taken if self._in_order else next(iter(self._finished), -1)) in self._finished:
            self._num_taken += 1
            yield self._finished.pop(index)


async def map_concurrently(
    work: Callable[[int, Item], Coroutine[Any, Any, Result]],
    items: Iterable[Item] | AsyncIterable[Item],
    max_running: int,
    in_order: bool,
) -> AsyncGenerator[Result]:
    """Yields `await work(index, item)` for each item. An error, or closing the generator, cancels the rest."""
    window: Window[Result] = Window(max_running, in_order)
    source = _as_async(items)
    indexes: dict[asyncio.Task[Result], int] = {}
    # Reading is a task too, so that results are not held up by a source that waits.
    reading: asyncio.Future[Item] | None = None
    is_exhausted = False
    try:
        while indexes or not is_exhausted:
            if reading is None and window.has_room and not is_exhausted:
                reading = asyncio.ensure_future(anext(source))
            await asyncio.wait(_tasks(indexes, reading), return_when=asyncio.FIRST_COMPLETED)
            if reading is not None and reading.done():
                is_exhausted = isinstance(reading.exception(), StopAsyncIteration)
                if not is_exhausted:
                    index = window.start()
                    indexes[asyncio.create_task(work(index, reading.result()))] = index
                reading = None
            for task in [task for task in indexes if task.done()]:
                window.finish(indexes.pop(task), task.result())
                for result in window.take():
                    yield result
    finally:
        unfinished = _tasks(indexes, reading)
        for future in unfinished:
            future.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await source.aclose()


def _tasks(running: Iterable[asyncio.Future[Any]], reading: asyncio.Future[Any] | None) -> list[asyncio.Future[Any]]:
    return list(running) if reading is None else [*running, reading]


async def _as_async(items: Iterable[Item] | AsyncIterable[Item]) -> AsyncGenerator[Item]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
