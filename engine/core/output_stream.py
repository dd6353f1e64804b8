"""Carries replies from the engine's thread to a reader on an event loop. The engine never waits for the reader."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.engine.core.sequence import SequenceState
from surefoot.errors import SurefootError


class Delta(NamedTuple):
    """What a reply gained."""

    place: int  # of the reply in its feed
    tokens: slice  # of its lists by token, which only grow and so may be read from any thread
    text: str
    thoughts: str
    is_last: bool


class OutputStream:
    """Replies that are read together. If one fails, all do. A reader that lags holds no more than their text."""

    def __init__(self, replies: Sequence[SequenceState], is_streamed: bool) -> None:
        """Unless `is_streamed`, each reply has one delta, and the reader gets them all at once."""
        self.replies, self.loop, self.has_news = replies, asyncio.get_running_loop(), asyncio.Event()
        self.error: SurefootError | None = None
        self.open = len(replies)  # those that the engine has not finished
        self._is_streamed = is_streamed
        self._deltas: deque[Delta] = deque()
        self._posted, self._unread = [0] * len(replies), len(replies)

    def post(self, place: int) -> bool:
        """For the engine's thread, when a reply has moved. Returns whether to wake the reader."""
        reply = self.replies[place]
        is_last = reply.output.finish_reason is not None
        if is_last or self._is_streamed:
            tokens = slice(self._posted[place], len(reply.output.token_ids))
            thoughts = "" if reply.thoughts is None else reply.thoughts.take()
            self._deltas.append(Delta(place, tokens, reply.text.take(), thoughts, is_last))
            self._posted[place] = tokens.stop
        self.open -= is_last
        return self._is_streamed or not self.open

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> list[Delta]:
        """All that has come since the last time."""
        while self._unread:
            self.has_news.clear()
            error = self.error  # read first, as deltas that came before it must not be lost
            if self._deltas and (self._is_streamed or not self.open):
                deltas = [self._deltas.popleft() for _ in range(len(self._deltas))]
                self._unread -= sum(delta.is_last for delta in deltas)
                return deltas
            if error is not None:
                raise error
            await self.has_news.wait()
        raise StopAsyncIteration
