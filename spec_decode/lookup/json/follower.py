"""Follows a reply through its reasoning and its tool calls, and into its JSON."""

from collections.abc import Sequence
from typing import NamedTuple

from surefoot.spec_decode.lookup.json.state import Expect, JsonState, Layout
from surefoot.structured.json_schema.summary import SchemaSummary
from surefoot.structured.matcher import Matcher
from surefoot.structured.tools.reader import CallPhase, CallReader, Segment


class ReplyState(NamedTuple):
    """Where a reply stands: in its reasoning, in or between tool calls, and in its JSON."""

    json_state: JsonState | None  # None where there is no schema to follow
    partial_marker: bytes | None  # the start of the reasoning marker that the text ends with; None after reasoning
    call_reader: CallReader | None  # None unless the reply may call tools

    @property
    def open_json(self) -> JsonState | None:
        """The JSON that the next token is part of. None during reasoning, and outside a call's arguments."""
        is_in_json = self.call_reader is None or self.call_reader.phase in (CallPhase.ARGUMENTS, CallPhase.ANSWER)
        return self.json_state if is_in_json and self.partial_marker is None else None

    @property
    def text_after_json(self) -> bytes:
        """What closes the tool call that the reply is in, if any."""
        return (self.call_reader and self.call_reader.expected.closing) or b""


class ReplyFollower:
    """Parses a reply only when its state is asked for, and then only the text that is new."""

    def __init__(self, tokens: Sequence[int], prompt_length: int, matcher: Matcher) -> None:
        self._tokens = tokens
        self._token_bytes = matcher.vocabulary.token_bytes
        self._reasoning_end = matcher.options.reasoning_end
        self._calls = matcher.hints.calls
        start = ReplyState(
            json_state=_initial_json_state(matcher.hints.schema_summary),
            partial_marker=b"" if self._reasoning_end else None,
            call_reader=self._calls.start if self._calls else None,
        )
        self._num_confirmed = prompt_length
        self._confirmed_state = self._after(start, matcher.hints.continued_text)
        self._draft_tokens: Sequence[int] = []  # as last asked for
        self._draft_state = self._confirmed_state

    def state_after(self, draft_tokens: Sequence[int]) -> ReplyState:
        """The state after the confirmed tokens and `draft_tokens`."""
        if len(self._tokens) > self._num_confirmed:
            self._confirmed_state = self._draft_state = self._follow(self._tokens[self._num_confirmed :])
            self._num_confirmed = len(self._tokens)
            self._draft_tokens = []
        if draft_tokens != self._draft_tokens:
            self._draft_state = self._follow(draft_tokens)
            self._draft_tokens = list(draft_tokens)
        return self._draft_state

    def may_force_text(self, draft_tokens: Sequence[int]) -> bool:
        """Whether the grammar may force something here that a forecast of the JSON would miss.

        That is so between tool calls, in a string with a pattern, and wherever the reply may end.
        """
        state = self.state_after(draft_tokens)
        json_state = state.open_json
        if json_state is None:
            return state.partial_marker is None
        if json_state.expect is Expect.REST_OF_STRING:
            return json_state.value_schema.has_pattern and not json_state.value_schema.literals
        return not json_state.stack and json_state.expect is not Expect.VALUE

    def _follow(self, tokens: Sequence[int]) -> ReplyState:
        """The state when `tokens` follow the confirmed ones. It goes on from the last draft, if they start with it."""
        state = self._confirmed_state
        if tokens[: len(self._draft_tokens)] == self._draft_tokens:
            state = self._draft_state
            tokens = tokens[len(self._draft_tokens) :]
        return self._after(state, b"".join([self._token_bytes[token] for token in tokens]))

    def _after(self, state: ReplyState, data: bytes) -> ReplyState:
        """Returns the state after `data`. Only the part of it that is JSON goes to the JSON parser."""
        json_state, partial_marker, call_reader = state
        if partial_marker is not None and self._reasoning_end is not None:
            partial_marker, answer = self._reasoning_end.scan(partial_marker, data)
            if answer is None:
                return state._replace(partial_marker=partial_marker)
            data = answer
        if call_reader is None or self._calls is None:
            return ReplyState(json_state and json_state.after(data), None, None)
        segments: list[Segment] = []
        call_reader = call_reader.after(data, segments)
        for tool, text, is_new_call in segments:
            if is_new_call and tool is not None:
                json_state = _initial_json_state(self._calls.schema_summaries[tool])
            json_state = json_state and json_state.after(text)
        return ReplyState(json_state, None, call_reader)


def _initial_json_state(schema_summary: SchemaSummary | None) -> JsonState | None:
    return None if schema_summary is None else JsonState(schema_summary, Layout(), schema_summary[0])
