"""Splits a reply, as it streams, into content, reasoning and tool calls, in no particular API's shape."""

import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.tool_history import CALL_ID_LENGTH
from surefoot.engine.outputs import ToolCall
from surefoot.structured.tools.parser import CallParser

_CALL_ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class ToolCallDelta:
    """More of one tool call. Only a call's first delta has its id and name."""

    index: int  # of the call in the reply
    arguments: str  # the next piece of their JSON text
    id: str | None = None
    name: str | None = None


class ParsedDelta(NamedTuple):
    content: str
    reasoning: str
    tool_calls: list[ToolCallDelta]


class ReplyParser:
    """Parses one sequence's reply. The pieces add up to the same, however the text is cut, or if it comes whole."""

    def __init__(self, seq: SequenceState) -> None:
        self._seq = seq
        self._opening_tag = _OpeningTagFilter(seq.text.kept_start)
        self._call_parser: CallParser | None = None

    @property
    def may_call_tools(self) -> bool:
        """Whether the request has tools to call. It is known after the first `push`."""
        return self._call_parser is not None

    @property
    def has_called_tools(self) -> bool:
        return self._call_parser is not None and self._call_parser.num_calls > 0

    def push(self, text: str, reasoning: str, is_last: bool) -> ParsedDelta:
        """Takes the text and the reasoning that are new, and returns what has become certain."""
        reasoning = self._opening_tag.push(reasoning, is_last=is_last or bool(text))
        matcher = self._seq.matcher  # not read earlier, as it is attached only once the grammar has compiled
        syntax = None if matcher is None else matcher.call_syntax
        if syntax is None:
            return ParsedDelta(text, reasoning, [])

        if self._call_parser is None:
            self._call_parser = CallParser(syntax)
        content, pieces = self._call_parser.push(text, is_last)
        calls = [
            ToolCallDelta(piece.index, piece.arguments)
            if piece.tool_idx is None
            else ToolCallDelta(piece.index, piece.arguments, _new_call_id(), syntax.tool_names[piece.tool_idx])
            for piece in pieces
        ]
        return ParsedDelta(content, reasoning, calls)


def with_new_calls(calls: Sequence[ToolCall], deltas: Sequence[ToolCallDelta]) -> list[ToolCall]:
    """The calls so far, with the deltas added."""
    extended = list(calls)
    for delta in deltas:
        if delta.id is not None and delta.name is not None:
            extended.append(ToolCall(delta.name, delta.arguments, delta.index, delta.id))
        else:
            extended[-1] = replace(extended[-1], arguments=extended[-1].arguments + delta.arguments)
    return extended


class _OpeningTagFilter:
    """Drops the tag that opens the reasoning, such as <think>, if the reasoning has kept it."""

    def __init__(self, tag: str) -> None:
        self._tag = tag  # empty if there is none to look for, or once the start of the reasoning has passed
        self._held = ""  # what may yet become the tag

    def push(self, text: str, is_last: bool) -> str:
        if not self._tag:
            return text
        text = self._held + text
        stripped = text.lstrip()
        if stripped.startswith(self._tag):
            text = stripped.removeprefix(self._tag)
        elif self._tag.startswith(stripped) and not is_last:
            self._held = text
            return ""
        self._tag = ""
        return text


def _new_call_id() -> str:
    return "".join(secrets.choice(_CALL_ID_CHARACTERS) for _ in range(CALL_ID_LENGTH))
