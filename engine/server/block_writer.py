"""Writes a reply as a list of blocks (reasoning, text and tool calls), as the Responses and Messages APIs do.

A response that is not streamed is made of the same blocks from a single delta, so that the two forms cannot differ.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from surefoot.engine.core.output_stream import Delta
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.reply_parser import ReplyParser
from surefoot.engine.server.choices import finish_reason
from surefoot.engine.server.json_encoding import json_pieces, named_event
from surefoot.engine.server.protocol import Json

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A run of reasoning or of text, or one tool call."""

    kind: BlockKind
    index: int  # in the reply
    call_id: str | None = None
    name: str | None = None  # of the tool
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        """All so far. For a call, it is the JSON text of the arguments."""
        return "".join(self.pieces)


class TokenCounts(NamedTuple):
    prompt: int
    cached: int  # of the prompt's
    output: int
    reasoning: int  # of the output's


class BlockWriter(ABC):
    """Cuts one sequence's reply into blocks, of which one is open at a time. A subclass gives the API's events."""

    end_of_stream = ""

    def __init__(self, seq: SequenceState) -> None:
        self._seq = seq
        self._blocks: list[Block] = []
        self._parser = ReplyParser(seq)
        self._has_started = False
        self._text_after_calls = ""  # held to the end, as a delta does not tell where among its calls it came

    @abstractmethod
    def _start_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _block_start_events(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _block_delta_events(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def _block_stop_events(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _stop_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self) -> Json:
        """The body of the response, once the reply has ended."""

    def write_whole(self, deltas: Sequence[Delta]) -> Iterator[str]:
        [delta] = deltas
        for _ in self._block_events(delta):
            pass
        return json_pieces(self._whole())

    def write_events(self, deltas: Sequence[Delta]) -> Iterator[str]:
        return map(self._event_text, self._events(deltas))

    def _event_text(self, event: Json) -> str:
        return named_event(event)

    @property
    def _is_cut_short(self) -> bool:
        return finish_reason(self._seq) == "length"

    def _token_counts(self) -> TokenCounts:
        seq = self._seq
        return TokenCounts(
            prompt=seq.sampling.prompt_length,
            cached=seq.request.num_cached_tokens,
            output=len(seq.output.token_ids),
            reasoning=seq.text.num_reasoning_tokens,
        )

    def _events(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            yield from self._start_events()
        for delta in deltas:
            yield from self._block_events(delta)
            if delta.is_last:
                yield from self._stop_events()

    def _block_events(self, delta: Delta) -> Iterator[Json]:
        parsed = self._parser.push(delta.text, delta.reasoning, delta.is_last)
        yield from self._append("reasoning", parsed.reasoning)
        if self._open_kind == "call":
            self._text_after_calls += parsed.content
        else:
            yield from self._append("text", parsed.content)
        for call in parsed.tool_calls:
            if call.name is not None:
                yield from self._open("call", call.id, call.name)
            yield from self._append("call", call.arguments)
        if delta.is_last:
            yield from self._finish()

    @property
    def _open_kind(self) -> BlockKind | None:
        return self._blocks[-1].kind if self._blocks else None

    def _append(self, kind: BlockKind, piece: str) -> Iterator[Json]:
        if not piece:
            return
        if self._open_kind != kind:
            yield from self._open(kind)
        self._blocks[-1].pieces.append(piece)
        yield from self._block_delta_events(self._blocks[-1], piece)

    def _open(self, kind: BlockKind, call_id: str | None = None, name: str | None = None) -> Iterator[Json]:
        if self._blocks:
            yield from self._block_stop_events(self._blocks[-1])
        self._blocks.append(Block(kind, len(self._blocks), call_id, name))
        yield from self._block_start_events(self._blocks[-1])

    def _finish(self) -> Iterator[Json]:
        if self._open_kind == "call":
            self._blocks[-1].is_cut_short = self._is_cut_short and not is_json(self._blocks[-1].text)
        if self._text_after_calls.strip():
            yield from self._append("text", self._text_after_calls)
        ends_with_no_answer = self._open_kind == "reasoning" and not self._is_cut_short
        if not self._blocks or ends_with_no_answer:  # clients expect an answer, even if an empty one
            yield from self._open("text")
        if self._open_kind != "call":
            self._blocks[-1].is_cut_short = self._is_cut_short
        yield from self._block_stop_events(self._blocks[-1])


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
