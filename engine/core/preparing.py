"""Waits, on an event loop, for a request that a worker thread is preparing."""

import asyncio
from typing import Protocol, TypeVar


class _Cancellable(Protocol):
    def cancel(self) -> None: ...


Prepared = TypeVar("Prepared", bound=_Cancellable)


async def wait_or_cancel(preparing: asyncio.Future[Prepared]) -> Prepared:
    """Returns the prepared request. If the waiting task is cancelled, the request is too, once it is ready.

    A thread cannot be interrupted, and the compile that it starts would otherwise run for nobody.
    """
    try:
        return await asyncio.shield(preparing)
    except asyncio.CancelledError:
        preparing.add_done_callback(_cancel_result)
        raise


def _cancel_result(preparing: asyncio.Future[Prepared]) -> None:
    if not preparing.cancelled() and preparing.exception() is None:
        preparing.result().cancel()
