"""Runs an engine in a thread of its own, for readers on event loops."""

import contextlib
import logging
import queue
import threading
import time
import traceback
from asyncio import AbstractEventLoop
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.output_stream import OutputStream
from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.sequence import SequenceState
from surefoot.errors import StoppedError, SurefootError, one_line


class StatsLogger:
    """Is told of progress in the engine's thread, before the readers are."""

    def moved(self, reply: SequenceState, tokens_before: int) -> None:
        """The reply has more tokens, or has ended in whatever way."""

    def ended(self, replies: Sequence[SequenceState]) -> None:
        """All of a feed's replies have."""


@dataclass
class _Entry:
    feed: OutputStream
    place: int
    tokens: int = 0


class EngineThread:
    def __init__(self, start: Callable[[], Engine], stream_interval: float = 0.0) -> None:
        """Returns once the engine has loaded. It loads in its own thread, so that only one has a team of workers.

        Readers are woken at most once in `stream_interval` seconds, except for a reply's first token and its end.
        """
        self.stats_logger = StatsLogger()
        self.stopped: StoppedError | None = None
        self._entries: dict[SequenceState, _Entry] = {}
        self._sent = self._added = 0  # replies; each count has one writer at a time
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._to_wake: set[OutputStream] = set()
        self._stream_interval, self._next_wake = stream_interval, 0.0
        self._door = threading.Lock()  # no command gets in behind the last one that is run
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(start, loaded), name="surefoot-engine", daemon=True)
        self._thread.start()
        loaded.result()

    @property
    def num_open_sequences(self) -> int:
        return self._sent - self._added + len(self._entries)

    @contextlib.contextmanager
    def feed(self, arrivals: Sequence[PendingRequest], is_streamed: bool) -> Iterator[OutputStream]:
        """Queues the arrivals. Leaving the block aborts whatever has not finished."""
        feed = OutputStream([reply for arrival in arrivals for reply in arrival.replies], is_streamed)
        if not self._send(partial(self._add, feed, arrivals), len(feed.replies)):
            raise StoppedError(str(self.stopped))
        try:
            yield feed
        finally:
            if feed.open:
                self.abort(feed)

    def abort(self, feed: OutputStream) -> None:
        """Its reader gets the finish reason "abort"."""
        self._send(partial(self._abort, feed))

    def stop(self, why: str) -> None:
        """Open requests get an error once the current step has ended."""
        self._send(partial(self._stop, why))

    def close(self, why: str) -> None:
        self.stop(why)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send(self, command: Callable[[], None], replies: int = 0) -> bool:
        with self._door:
            if self.stopped is None:
                self._sent += replies
                self._commands.put(command)
            return self.stopped is None

    def _run(self, start: Callable[[], Engine], loaded: Future[None]) -> None:
        try:
            self.engine = start()
        except BaseException as error:
            loaded.set_exception(error)
            return
        if self.engine.ranks is not None:
            self.engine.ranks.on_failure.append(self._lose_rank)
        loaded.set_result(None)
        try:
            while self.stopped is None:
                self._turn()
        except BaseException as error:  # a step is shared, and half of one cannot be undone
            # Its message is left out of the log, as it may quote a prompt.
            where = "".join(traceback.format_tb(error.__traceback__))
            logging.getLogger("surefoot").error("the engine died of %s\n%s", type(error).__name__, where)
            cause = one_line(error) if isinstance(error, SurefootError) else type(error).__name__
            self._stop(f"the engine died ({cause}); restart it")
        while not self._commands.empty():
            self._commands.get()()
        self._wake()
        self.engine.close()

    def _lose_rank(self, why: str) -> None:
        logging.getLogger("surefoot").error("%s", why)
        self.stop(why)

    def _turn(self) -> None:
        for _ in range(self._commands.qsize() or not self.engine.is_busy):  # an idle engine waits for one
            self._commands.get()()
        if self.stopped is None and self.engine.is_busy:
            self._post(self.engine.step())
        if self._to_wake and (now := time.monotonic()) >= self._next_wake:
            self._next_wake = now + self._stream_interval
            self._wake()

    def _add(self, feed: OutputStream, arrivals: Sequence[PendingRequest]) -> None:
        self._entries.update((reply, _Entry(feed, place)) for place, reply in enumerate(feed.replies))
        self._added += len(feed.replies)
        if self.stopped is not None:
            self._fail(feed, StoppedError(str(self.stopped)))
            return
        for arrival in arrivals:
            self.engine.enqueue(arrival)

    def _abort(self, feed: OutputStream) -> None:
        if self.stopped is None:
            self.engine.abort(replies := [reply for reply in feed.replies if reply in self._entries])
            self._post(replies)

    def _post(self, replies: Iterable[SequenceState]) -> None:
        for reply in replies:
            if (entry := self._entries.get(reply)) is None:
                continue
            feed, tokens = entry.feed, len(reply.output.token_ids)
            if (error := reply.request.error) is not None:
                self.engine.abort(feed.replies)
                self._fail(feed, error)
            elif reply.output.finish_reason is not None or tokens > entry.tokens:
                self.stats_logger.moved(reply, entry.tokens)
                if not entry.tokens or reply.output.finish_reason is not None:
                    self._next_wake = 0.0
                entry.tokens = tokens
                if reply.output.finish_reason is not None:
                    del self._entries[reply]
                    if feed.open == 1:
                        self.stats_logger.ended(feed.replies)
                if feed.post(entry.place):
                    self._to_wake.add(feed)

    def _fail(self, feed: OutputStream, error: SurefootError) -> None:
        entries = [(reply, entry) for reply in feed.replies if (entry := self._entries.pop(reply, None))]
        if self.stopped is None:
            for reply, entry in entries:
                self.stats_logger.moved(reply, entry.tokens)
            self.stats_logger.ended(feed.replies)
        feed.error, self._next_wake = error, 0.0
        self._to_wake.add(feed)

    def _stop(self, why: str) -> None:
        with self._door:
            self.stopped = self.stopped or StoppedError(why)
        for feed in {entry.feed for entry in self._entries.values()}:
            self._fail(feed, StoppedError(why))

    def _wake(self) -> None:
        by_loop: defaultdict[AbstractEventLoop, list[OutputStream]] = defaultdict(list)
        while self._to_wake:
            feed = self._to_wake.pop()
            by_loop[feed.loop].append(feed)
        for loop, feeds in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_tell, feeds)


def _tell(feeds: Iterable[OutputStream]) -> None:
    for feed in feeds:
        feed.has_news.set()
