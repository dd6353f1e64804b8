"""Carries sequences' new output from the engine thread to a reader on an event loop."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.engine.core.sequence import SequenceState
from surefoot.errors import SurefootError


class Delta(NamedTuple):
    """What one sequence has generated since its last delta."""

    seq_idx: int  # into `OutputStream.seqs`
    tokens: slice  # into the sequence's per-token lists, which only grow and so may be read from any thread
    text: str
    reasoning: str
    is_last: bool


def _new_answer(seq: SequenceState) -> str:
    """The answer's new text. One whose values may yet be nulled comes whole, at the end."""
    if seq.fields is not None and seq.fields.may_change_text:
        return seq.output.text if seq.is_finished else ""
    return seq.text.answer.take()


class OutputStream:
    """An async iterator over the deltas of sequences that are read together. If one of them fails, all do.

    The engine never waits for the reader, and a reader that lags holds no more than its sequences' text.
    Unless `is_streamed`, each sequence has a single delta, and the reader gets them all at once.
    """

    def __init__(self, seqs: Sequence[SequenceState], is_streamed: bool) -> None:
        self.seqs = seqs
        for seq in seqs:
            seq.is_streamed = is_streamed
        self.loop = asyncio.get_running_loop()
        self.wakeup = asyncio.Event()  # must be set on `loop`
        self._is_streamed = is_streamed
        self._deltas: deque[Delta] = deque()

        # Written by the engine thread, and `error` also by a thread that stops the engine.
        self.error: SurefootError | None = None
        self.num_unfinished = len(seqs)
        self._num_posted_tokens = [0] * len(seqs)

        # Written by the reader.
        self._num_unread = len(seqs)  # sequences whose last delta has not been read

    def post(self, seq_idx: int) -> bool:
        """Queues a sequence's new output, in the engine thread. Returns whether to wake the reader."""
        seq = self.seqs[seq_idx]
        is_last = seq.output.finish_reason is not None
        if is_last or self._is_streamed:
            tokens = slice(self._num_posted_tokens[seq_idx], len(seq.output.token_ids))
            reasoning = "" if seq.text.reasoning is None else seq.text.reasoning.take()
            self._deltas.append(Delta(seq_idx, tokens, _new_answer(seq), reasoning, is_last))
            self._num_posted_tokens[seq_idx] = tokens.stop
        if is_last:
            self.num_unfinished -= 1
        return self._is_readable

    @property
    def _is_readable(self) -> bool:
        return self._is_streamed or self.num_unfinished == 0

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> list[Delta]:
        """Waits for deltas, and returns all that have been posted since the last call."""
        while self._num_unread:
            self.wakeup.clear()
            error = self.error  # read first, as deltas that came before it must not be lost
            if self._deltas and self._is_readable:
                deltas = [self._deltas.popleft() for _ in range(len(self._deltas))]
                self._num_unread -= sum(delta.is_last for delta in deltas)
                return deltas
            if error is not None:
                raise error
            await self.wakeup.wait()
        raise StopAsyncIteration
