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

logger = logging.getLogger("surefoot")


class StatsLogger:
    """Hooks for metrics, which do nothing here. They run in the engine thread, before readers see the progress."""

    def on_progress(self, seq: SequenceState, num_previous_tokens: int) -> None:
        """Called when a sequence has more tokens, or has finished for any reason."""

    def on_stream_end(self, seqs: Sequence[SequenceState]) -> None:
        """Called once all the sequences of an output stream have finished."""


@dataclass
class _OpenSequence:
    """Where an unfinished sequence's output goes."""

    stream: OutputStream
    seq_idx: int  # into `stream.seqs`
    num_reported_tokens: int = 0


class EngineThread:
    """Steps an engine in a loop, runs other threads' commands between steps, and posts output to `OutputStream`s.

    The public methods may be called from any thread. The private ones, but for `_send` and `_on_rank_failure`, run
    in the engine thread.
    """

    def __init__(self, start_engine: Callable[[], Engine], stream_interval: float = 0.0) -> None:
        """Returns once the engine has loaded. It loads in the new thread, so that only one has a pool of CPU workers.

        Readers are woken at most once in `stream_interval` seconds, except for a sequence's first token and its end.
        """
        self.stats_logger = StatsLogger()
        self.stop_message: str | None = None  # why the engine has died or been stopped, once it has

        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._send_lock = threading.Lock()  # so that no command is queued behind the last one that is run
        self._num_sent_seqs = 0  # written under the lock
        self._num_received_seqs = 0  # written by the engine thread
        self._open_seqs: dict[SequenceState, _OpenSequence] = {}
        self._read_streams: set[OutputStream] = set()  # whose readers are inside `submit`; written under the lock
        self._step_start_time: float | None = None  # None while the thread waits for a command

        self._streams_to_wake: set[OutputStream] = set()
        self._stream_interval = stream_interval
        self._next_wake_time = 0.0

        loaded: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(start_engine, loaded), name="surefoot-engine", daemon=True
        )
        self._thread.start()
        loaded.result()

    @property
    def num_open_sequences(self) -> int:
        """Sequences that have been submitted and have not finished, those still in the command queue included."""
        return self._num_sent_seqs - self._num_received_seqs + len(self._open_seqs)

    def check_health(self, max_step_seconds: float) -> None:
        """Raises `StoppedError` if the engine has stopped, or if its current step has taken longer than this."""
        if self.stop_message is not None:
            raise StoppedError(self.stop_message)
        start_time = self._step_start_time
        if start_time is not None and time.monotonic() - start_time > max_step_seconds:
            raise StoppedError(
                f"the engine has been stuck in one step for over {max_step_seconds:g} s; "
                "restart it, or raise max_step_seconds if its steps are that slow"
            )

    @contextlib.contextmanager
    def submit(self, requests: Sequence[PendingRequest], is_streamed: bool) -> Iterator[OutputStream]:
        """Queues the requests and yields one stream for them all. Leaving the block aborts what has not finished."""
        stream = OutputStream([seq for request in requests for seq in request.seqs], is_streamed)
        with self._send_lock:
            self._read_streams.add(stream)
        try:
            was_queued = self._send(partial(self._add, stream, requests), len(stream.seqs))
            if not was_queued:
                raise StoppedError(self.stop_message)
            yield stream
        finally:
            with self._send_lock:
                self._read_streams.remove(stream)
            if stream.num_unfinished:
                self.abort(stream)
            if self.stop_message is not None:  # no abort is run any more
                for request in requests:
                    request.cancel()

    def abort(self, stream: OutputStream) -> None:
        """Ends the stream's sequences with the finish reason "abort"."""
        self._send(partial(self._abort, stream))

    def stop(self, message: str) -> None:
        """Stops the engine after the current step. Open streams raise a `StoppedError` with the message.

        They raise it at once, as the step may never end.
        """
        with self._send_lock:
            if self.stop_message is not None:
                return
            self._commands.put(partial(self._stop, message))  # which also wakes an idle engine
            self.stop_message = message
            streams = list(self._read_streams)
        for stream in streams:
            stream.error = stream.error or StoppedError(message)
        _wake(streams)

    def close(self, message: str, timeout: float | None = None) -> bool:
        """Stops the engine, and waits until the thread has closed it. Returns False if it has not, in `timeout` s."""
        self.stop(message)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _send(self, command: Callable[[], None], num_seqs: int = 0) -> bool:
        """Queues a command for the engine thread. Returns False if the engine has stopped."""
        with self._send_lock:
            if self.stop_message is not None:
                return False
            self._num_sent_seqs += num_seqs
            self._commands.put(command)
            return True

    def _on_rank_failure(self, message: str) -> None:
        logger.error("%s", message)
        self.stop(message)

    def _run(self, start_engine: Callable[[], Engine], loaded: Future[None]) -> None:
        try:
            self.engine = start_engine()
        except BaseException as error:
            loaded.set_exception(error)
            return
        if self.engine.ranks is not None:
            self.engine.ranks.on_failure.append(self._on_rank_failure)
        loaded.set_result(None)

        try:
            while self.stop_message is None:
                self._run_once()
        except BaseException as error:  # fatal, as requests share a step, and half a step cannot be undone
            # The error's message is left out of the log, as it may quote a prompt.
            stack = "".join(traceback.format_tb(error.__traceback__))
            logger.error("the engine died of %s\n%s", type(error).__name__, stack)
            cause = one_line(error) if isinstance(error, SurefootError) else type(error).__name__
            self._stop(f"the engine died ({cause}); restart it")
        with self._send_lock:
            num_commands = self._commands.qsize()  # no more can be queued
        self._run_commands(num_commands)
        self._wake_readers()
        self.engine.close()

    def _run_once(self) -> None:
        """Runs the queued commands and one step, and wakes readers if that is due."""
        if self._commands.empty() and not self.engine.is_busy:
            self._step_start_time = None
            self._run_commands(1)  # blocks until one comes
        self._step_start_time = time.monotonic()
        self._run_commands(self._commands.qsize())

        if self.stop_message is None and self.engine.is_busy:
            self._post_outputs(self.engine.step())

        now = time.monotonic()
        if self._streams_to_wake and now >= self._next_wake_time:
            self._next_wake_time = now + self._stream_interval
            self._wake_readers()

    def _run_commands(self, count: int) -> None:
        for _ in range(count):
            command = self._commands.get()
            command()

    def _add(self, stream: OutputStream, requests: Sequence[PendingRequest]) -> None:
        self._open_seqs.update((seq, _OpenSequence(stream, seq_idx)) for seq_idx, seq in enumerate(stream.seqs))
        self._num_received_seqs += len(stream.seqs)
        if self.stop_message is not None:
            self._fail(stream, StoppedError(self.stop_message))
            return
        for request in requests:
            self.engine.enqueue(request)

    def _abort(self, stream: OutputStream) -> None:
        if self.stop_message is None:
            seqs = [seq for seq in stream.seqs if seq in self._open_seqs]
            self.engine.abort(seqs)
            self._post_outputs(seqs)

    def _stop(self, message: str) -> None:
        with self._send_lock:
            if self.stop_message is None:
                self.stop_message = message
        for stream in {entry.stream for entry in self._open_seqs.values()}:
            self._fail(stream, StoppedError(message))

    def _post_outputs(self, seqs: Iterable[SequenceState]) -> None:
        """Passes on what these sequences have gained. A sequence with an error fails its whole stream."""
        for seq in seqs:
            entry = self._open_seqs.get(seq)
            if entry is None:
                continue
            if seq.request.error is not None:
                self.engine.abort(entry.stream.seqs)
                self._fail(entry.stream, seq.request.error)
            elif seq.output.finish_reason is not None or len(seq.output.token_ids) > entry.num_reported_tokens:
                self._post_progress(seq, entry)

    def _post_progress(self, seq: SequenceState, entry: _OpenSequence) -> None:
        stream = entry.stream
        is_finished = seq.output.finish_reason is not None
        self.stats_logger.on_progress(seq, entry.num_reported_tokens)
        if is_finished or entry.num_reported_tokens == 0:
            self._next_wake_time = 0.0
        entry.num_reported_tokens = len(seq.output.token_ids)
        if is_finished:
            del self._open_seqs[seq]
            if stream.num_unfinished == 1:
                self.stats_logger.on_stream_end(stream.seqs)
        should_wake = stream.post(entry.seq_idx)
        if should_wake:
            self._streams_to_wake.add(stream)

    def _fail(self, stream: OutputStream, error: SurefootError) -> None:
        """Forgets the stream's sequences, and has its reader raise the error."""
        for seq in stream.seqs:
            entry = self._open_seqs.pop(seq, None)
            if entry is not None and self.stop_message is None:
                self.stats_logger.on_progress(seq, entry.num_reported_tokens)
        if self.stop_message is None:
            self.stats_logger.on_stream_end(stream.seqs)
        stream.error = error
        self._next_wake_time = 0.0
        self._streams_to_wake.add(stream)

    def _wake_readers(self) -> None:
        _wake(self._streams_to_wake)
        self._streams_to_wake.clear()


def _wake(streams: Iterable[OutputStream]) -> None:
    """Wakes the streams' readers, with one call into each event loop."""
    streams_by_loop: defaultdict[AbstractEventLoop, list[OutputStream]] = defaultdict(list)
    for stream in streams:
        streams_by_loop[stream.loop].append(stream)
    for loop, its_streams in streams_by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_set_wakeups, its_streams)


def _set_wakeups(streams: Iterable[OutputStream]) -> None:
    for stream in streams:
        stream.wakeup.set()
