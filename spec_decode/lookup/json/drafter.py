"""Follows a reply into its JSON, and turns the forecast text into tokens."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from surefoot.spec_decode.lookup.base import LookupToken
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.json.forecast import forecast
from surefoot.spec_decode.lookup.json.fragment import Fragment
from surefoot.spec_decode.lookup.json.prompt_values import PromptValues
from surefoot.spec_decode.lookup.json.state import Expect, JsonState, Layout
from surefoot.structured.json_schema.summary import SchemaSummary
from surefoot.structured.matcher import Matcher, TokenMask
from surefoot.structured.tools.reader import CallPhase, CallReader, Segment

# Where a token ends depends on the text after it, as far as a longer token might have reached.
_LOOKAHEAD_BYTES = 5
_MERGING_BYTES = b'" '  # tokenizers often join these with what follows
_CERTAIN_TEXT_PRIOR = 0.99  # the model may still tokenize it otherwise
_MAX_EVIDENCE_FRAGMENTS = 3  # keeps the kinds of evidence bounded


class _ReplyState(NamedTuple):
    """Where a reply stands: in its reasoning, in or between tool calls, and in its JSON."""

    json_state: JsonState | None  # None where there is no schema to follow
    partial_marker: bytes | None  # the start of the reasoning marker that the text ends with; None after reasoning
    call_reader: CallReader | None  # None unless the reply may call tools


class JsonDrafter:
    """Proposes the likely next token of a reply under a JSON Schema, or of a tool call's arguments."""

    def __init__(
        self, tokens: Sequence[int], prompt_length: int, matcher: Matcher, tokenizer: CanonicalTokenizer
    ) -> None:
        self._tokens = tokens
        self._tokenizer = tokenizer
        self._token_bytes = matcher.vocabulary.token_bytes
        self._reasoning_end = matcher.options.reasoning_end
        self._calls = matcher.hints.calls

        # A special token has no text here. It becomes a line break, so that no value is copied across it.
        token_texts = matcher.vocabulary.grammar_bytes
        self._prompt_values = PromptValues(b"".join(token_texts[token] or b"\n" for token in tokens[:prompt_length]))

        start = _ReplyState(
            json_state=_initial_json_state(matcher.hints.schema_summary),
            partial_marker=b"" if self._reasoning_end else None,
            call_reader=self._calls.start if self._calls else None,
        )
        self._num_read_tokens = prompt_length  # of the confirmed tokens
        self._draft_tokens: list[int] = []
        # The state after the confirmed tokens, then after each of the draft tokens.
        self._states = [self._after(start, matcher.hints.continued_text)]

    def lookup(self, draft_tokens: Sequence[int], mask: TokenMask | None) -> Iterator[LookupToken]:
        if not draft_tokens:
            self._read_confirmed_tokens()
        for token in draft_tokens[len(self._draft_tokens) :]:
            self._states.append(self._after(self._states[-1], self._token_bytes[token]))
            self._draft_tokens.append(token)

        state = self._states[-1]
        json_state = _open_json(state)
        if json_state is None:
            return
        after_json = (state.call_reader and state.call_reader.expected.closing) or b""  # what closes a tool call
        for fragment in forecast(json_state, self._prompt_values):
            candidate = self._first_token(json_state, fragment, after_json)
            if candidate is not None:
                yield candidate

    def misses_forced_text(self) -> bool:
        """Whether, at the latest lookup, the grammar may force text that this drafter does not know of.

        That is so between tool calls, and in a free string, which may have a pattern or a format.
        """
        state = self._states[-1]
        json_state = _open_json(state)
        if json_state is None:
            return state.partial_marker is None
        return json_state.expect is Expect.REST_OF_STRING and not json_state.value_schema.literals

    def _read_confirmed_tokens(self) -> None:
        """Starts a step: moves past the newly confirmed tokens, reusing the states of accepted draft tokens."""
        state = self._states[0]
        new_tokens = self._tokens[self._num_read_tokens :]
        for count, token in enumerate(new_tokens, 1):
            was_drafted = self._draft_tokens[:count] == new_tokens[:count]
            state = self._states[count] if was_drafted else self._after(state, self._token_bytes[token])
        self._states = [state]
        self._draft_tokens = []
        self._num_read_tokens = len(self._tokens)

    def _after(self, state: _ReplyState, data: bytes) -> _ReplyState:
        """Returns the state after `data`. Only the part of it that is JSON goes to the JSON parser."""
        json_state, partial_marker, call_reader = state
        if partial_marker is not None and self._reasoning_end is not None:
            partial_marker, answer = self._reasoning_end.scan(partial_marker, data)
            if answer is None:
                return state._replace(partial_marker=partial_marker)
            data = answer
        if call_reader is None or self._calls is None:
            return _ReplyState(json_state and json_state.after(data), None, None)
        segments: list[Segment] = []
        call_reader = call_reader.after(data, segments)
        for tool, text, is_new_call in segments:
            if is_new_call and tool is not None:
                json_state = _initial_json_state(self._calls.schema_summaries[tool])
            json_state = json_state and json_state.after(text)
        return _ReplyState(json_state, None, call_reader)

    def _first_token(self, json_state: JsonState, first: Fragment, after_json: bytes) -> LookupToken | None:
        """Returns the first token of the text that starts with `first`, or None if it would run past what is known."""
        fragments, text, placeholder = self._look_ahead(json_state, first, after_json)
        token = self._tokenizer.first_token(text + placeholder)
        if token is None or len(self._token_bytes[token]) > len(text):
            return None
        evidence, prior = _rate_token(fragments, text, len(self._token_bytes[token]))
        return LookupToken(token, first.source, evidence, prior)

    def _look_ahead(
        self, json_state: JsonState, first: Fragment, after_json: bytes
    ) -> tuple[list[Fragment], bytes, bytes]:
        """Follows `first` with the likeliest fragments, until there is enough text to tell where its first token ends.

        Returns the fragments, their text, and a placeholder for any unknown text that comes next.
        """
        fragments = [first]
        text = first.text
        while len(text) < _LOOKAHEAD_BYTES or fragments[-1].text[-1:] in _MERGING_BYTES:
            json_state = json_state.after(fragments[-1].text)
            following = forecast(json_state, self._prompt_values)
            if not following or not following[0].text:
                if json_state.expect is Expect.VALUE:
                    return fragments, text, b"0"
                if json_state.stack or json_state.text:
                    return fragments, text, b"x"
                return fragments, text + after_json, b""  # the JSON is complete
            fragments.append(following[0])
            text += following[0].text
            if len(text) - len(first.text) >= _LOOKAHEAD_BYTES:
                break
        return fragments, text, b""


def _initial_json_state(schema_summary: SchemaSummary | None) -> JsonState | None:
    return None if schema_summary is None else JsonState(schema_summary, Layout(), schema_summary[0])


def _open_json(state: _ReplyState) -> JsonState | None:
    """The state of the JSON that the next token is part of. None during reasoning, and outside a call's arguments."""
    is_in_json = state.call_reader is None or state.call_reader.phase in (CallPhase.ARGUMENTS, CallPhase.ANSWER)
    return state.json_state if is_in_json and state.partial_marker is None else None


def _rate_token(fragments: list[Fragment], text: bytes, token_length: int) -> tuple[Hashable, float]:
    """Returns the evidence and the prior of the token that is the first `token_length` bytes of `text`.

    A token is as doubtful as all the fragments that it overlaps. If it ends with a byte that often merges, then the
    next fragment counts too, unless that is copied from the prompt.
    """
    evidence = []
    prior = _CERTAIN_TEXT_PRIOR
    bytes_left = token_length
    for fragment in fragments:
        if bytes_left < 0 or (bytes_left == 0 and text[token_length - 1] not in _MERGING_BYTES):
            break
        if fragment.evidence is not None and (bytes_left or fragment.source == "grammar"):
            evidence.append(fragment.evidence)
            prior *= fragment.prior
        bytes_left -= len(fragment.text)
    return tuple(evidence[:_MAX_EVIDENCE_FRAGMENTS]), prior
