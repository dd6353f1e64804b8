"""Follows a reply through its reasoning and its tool calls, and into its JSON."""

from collections.abc import Sequence
from typing import NamedTuple

from surefoot.spec_decode.lookup.json.state import Expect, JsonState, Layout
from surefoot.structured.json_schema.summary import SchemaSummary
from surefoot.structured.matcher import Matcher
from surefoot.structured.reasoning.reader import ReasoningReader
from surefoot.structured.tools.reader import CallPhase, CallReader, Segment

_ARGUMENTS_LAYOUT = Layout(multiline_root=False)


class ReplyState(NamedTuple):
    """Where a reply stands: in its reasoning, in or between tool calls, and in its JSON."""

    json_state: JsonState | None  # None where there is no schema to follow
    reasoning: ReasoningReader | None  # None once the answer has begun
    call_reader: CallReader | None  # None unless the reply may call tools
    tool_summaries: Sequence[SchemaSummary | None] = ()
    has_content: bool = False  # whether a reply that may call tools has other text than whitespace

    @property
    def is_in_reasoning(self) -> bool:
        """Whether the next text is reasoning, or the rest of a marker."""
        return self.reasoning is not None and (self.reasoning.is_reasoning or bool(self.reasoning.held))

    @property
    def open_json(self) -> JsonState | None:
        """The JSON that the next token is part of. None during reasoning, and outside a call's arguments."""
        is_in_json = self.call_reader is None or self.call_reader.phase in (CallPhase.ARGUMENTS, CallPhase.ANSWER)
        return self.json_state if is_in_json and not self.is_in_reasoning else None

    def after(self, data: bytes) -> "ReplyState | None":
        """Returns the state after `data`, or None if that breaks a call's format. Only JSON goes to the JSON parser."""
        json_state, reasoning, call_reader, tool_summaries, has_content = self
        if reasoning is not None:
            reasoning, _, data = reasoning.read(data)
            if not reasoning.is_answering:
                return self._replace(reasoning=reasoning)
        if call_reader is None:
            return ReplyState(json_state and json_state.after(data), None, None)
        segments: list[Segment] = []
        call_reader = call_reader.read(data, segments)
        if call_reader is None:
            return None
        for tool, text, is_new_call in segments:
            if tool is None:
                has_content = has_content or not text.isspace()
            elif is_new_call:
                json_state = _initial_json_state(tool_summaries[tool], _ARGUMENTS_LAYOUT)
            json_state = json_state and json_state.after(text)
        return ReplyState(json_state, None, call_reader, tool_summaries, has_content)


class ReplyFollower:
    """Parses a reply only when its state is asked for, and then only the text that is new."""

    def __init__(self, tokens: Sequence[int], prompt_length: int, matcher: Matcher) -> None:
        self._tokens = tokens
        self._token_bytes = matcher.vocabulary.token_bytes
        calls = matcher.hints.calls
        markers = matcher.options.reasoning
        reasoning = None
        continued_answer = matcher.hints.continued_text
        if markers is not None:
            reasoning, _, continued_answer = markers.start.read_prompt(continued_answer)
        start = ReplyState(
            json_state=_initial_json_state(matcher.hints.schema_summary, Layout()),
            reasoning=reasoning,
            call_reader=calls.start if calls else None,
            tool_summaries=calls.schema_summaries if calls else (),
        )
        self._num_confirmed = prompt_length
        self._confirmed_state = start.after(continued_answer)
        self._draft_tokens: Sequence[int] = []  # as last asked for
        self._draft_state = self._confirmed_state

    def state_after(self, draft_tokens: Sequence[int]) -> ReplyState | None:
        """The state after the confirmed tokens and `draft_tokens`. None if the draft breaks a call's format."""
        if len(self._tokens) > self._num_confirmed:
            self._confirmed_state = self._draft_state = self._follow(self._tokens[self._num_confirmed :])
            self._num_confirmed = len(self._tokens)
            self._draft_tokens = []
        if draft_tokens != self._draft_tokens:
            self._draft_state = self._follow(draft_tokens)
            self._draft_tokens = list(draft_tokens)
        return self._draft_state

    def may_force_text(self, draft_tokens: Sequence[int]) -> bool:
        """Whether the grammar may force something here that a forecast would miss.

        That is so in a string with a pattern, and wherever the reply may end.
        """
        state = self.state_after(draft_tokens)
        if state is None or state.is_in_reasoning:
            return False
        json_state = state.open_json
        if json_state is None:
            return state.call_reader is None or not state.call_reader.is_calling or state.call_reader.has_closed_calls
        if json_state.expect is Expect.REST_OF_STRING:
            return json_state.value_schema.has_pattern and not json_state.value_schema.literals
        return not json_state.stack and json_state.expect is not Expect.VALUE

    def _follow(self, tokens: Sequence[int]) -> ReplyState | None:
        """The state when `tokens` follow the confirmed ones. It goes on from the last draft, if they start with it."""
        state = self._confirmed_state
        if tokens[: len(self._draft_tokens)] == self._draft_tokens:
            state = self._draft_state
            tokens = tokens[len(self._draft_tokens) :]
        return state and state.after(b"".join([self._token_bytes[token] for token in tokens]))


def _initial_json_state(schema_summary: SchemaSummary | None, layout: Layout) -> JsonState | None:
    return None if schema_summary is None else JsonState(schema_summary, layout, schema_summary[0])
