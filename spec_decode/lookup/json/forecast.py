"""Predicts the next text of a JSON reply from its schema, its layout so far and its prompt.

Each rule gives a `Fragment` with a label as its evidence, so that the engine learns how often that rule is right.
"""

from collections.abc import Hashable

from surefoot.spec_decode.lookup.json.fragment import Fragment
from surefoot.spec_decode.lookup.json.prompt_values import PromptValues
from surefoot.spec_decode.lookup.json.state import Container, Expect, JsonState

_KEYWORDS = (b"true", b"false", b"null")
# Larger counts share one kind of evidence.
_MAX_LITERALS_COUNTED = 3
_MAX_ITEMS_COUNTED = 4


def forecast(state: JsonState, values: PromptValues) -> list[Fragment]:
    """Returns the ways to go on, the likeliest first. There are none at the start of a free value, or at the end."""
    match state.expect:
        case Expect.COLON:
            return [Fragment(b":")]
        case Expect.KEY:
            return _before_key(state)
        case Expect.REST_OF_KEY:
            return _rest_of_key(state)
        case Expect.VALUE:
            return _before_value(state, values)
        case Expect.COMMA:
            return _after_value(state)
    return _rest_of_value(state, values)


def _missing_whitespace(state: JsonState, expected: bytes) -> bytes:
    """The part of `expected` that is not written yet. It is empty if the reply has written other whitespace."""
    return expected[len(state.text) :] if expected.startswith(state.text) else b""


def _whitespace(state: JsonState, expected: bytes, evidence: str, prior: float) -> list[Fragment]:
    missing = _missing_whitespace(state, expected)
    return [Fragment(missing, evidence, prior)] if missing else []


def _whitespace_before_member(state: JsonState) -> list[Fragment]:
    """A member is laid out like the one before it, and a first member like the first of the last such container."""
    container = state.stack[-1]
    layout = state.layout
    new_line = b"\n" + layout.indent * len(state.stack)
    if container.is_multiline is not None:
        return _whitespace(state, new_line if container.is_multiline else layout.space, "the same gap", prior=0.98)
    is_scalar_array = container.is_array and state.value_schema.openers[:1] not in (b"{", b"[")
    if state.text:
        is_multiline = True
    elif len(state.stack) == 1:  # in an answer, a token that is only the bracket mostly ends its line
        is_multiline = layout.multiline_root
    else:
        is_multiline = layout.multiline_arrays if is_scalar_array else layout.multiline_objects
    evidence = "first gap in an array" if is_scalar_array else "first gap"
    return _whitespace(state, new_line if is_multiline else b"", evidence, prior=0.8)


def _before_key(state: JsonState) -> list[Fragment]:
    container = state.stack[-1]
    schema = container.schema
    # A schema with no openers is unknown, and may allow any key.
    allows_no_keys = bool(schema.openers) and not schema.keys and schema.additional_node is None
    if allows_no_keys and not container.num_members:
        return [Fragment(b"}")]
    return _whitespace_before_member(state) or [Fragment(b'"')]


def _rest_of_key(state: JsonState) -> list[Fragment]:
    is_begun = len(state.text) > 1  # past the opening quote
    matching = [key for key in state.stack[-1].keys_left if key.text.startswith(state.text)]
    if not matching:
        return [Fragment(b'"', "end of an unknown key", prior=0.4)] if is_begun else []
    rest = matching[0].text[len(state.text) :]
    if matching[0].required:
        return [Fragment(rest, "required key", prior=0.98)]
    is_sure = len(matching) == 1 or is_begun
    return [Fragment(rest, ("optional key", is_sure), prior=0.96 if is_sure else 0.8)]


def _before_value(state: JsonState, values: PromptValues) -> list[Fragment]:
    if state.stack:
        if state.stack[-1].is_array:
            whitespace = _whitespace_before_member(state)
        else:
            whitespace = _whitespace(state, state.layout.space, "gap after a colon", prior=0.98)
        if whitespace:
            return whitespace
    schema = state.value_schema
    opener = schema.openers[:1]
    is_only_type = len(schema.openers) == 1 and not schema.literals
    if opener == b"0":  # stands for any number
        number = values.rest_of_number(b"", state.last_value)
        return [] if number is None else [number]
    if opener == b"[":  # never certain, since its token may run into the first item
        return [Fragment(b"[", ("array", is_only_type), prior=0.8 if is_only_type else 0.5)]
    if opener:
        return [Fragment(opener) if is_only_type else Fragment(opener, "one of several types", prior=0.6)]
    if schema.literals and all(literal.startswith(b'"') for literal in schema.literals):
        return [Fragment(b'"')]
    return _rest_of_literal(b"", schema.literals, values)


def _rest_of_literal(text: bytes, literals: tuple[bytes, ...], values: PromptValues) -> list[Fragment]:
    """Completes `text` to one of `literals`, preferring the one that the prompt mentions last."""
    matching = [literal for literal in literals if literal.startswith(text) and literal != text]
    if len(matching) <= 1:
        return [Fragment(literal[len(text) :], "the only literal", prior=0.97) for literal in matching]
    if b"true" in matching:  # the prompt is no guide: one that has these words is quoting a schema
        return [Fragment(b"true", "a boolean", prior=0.6)]
    literal, is_mentioned = values.last_mentioned(matching)
    evidence = ("literal", is_mentioned, min(len(matching), _MAX_LITERALS_COUNTED))
    return [Fragment(literal[len(text) :], evidence, prior=0.6 if is_mentioned else 0.45)]


def _rest_of_value(state: JsonState, values: PromptValues) -> list[Fragment]:
    text = state.text
    literals = state.value_schema.literals
    completions = _rest_of_literal(text, literals or _KEYWORDS, values)
    if completions:
        return completions
    if state.expect is Expect.REST_OF_STRING:
        contents = text[1:]
        in_array = bool(state.stack) and state.stack[-1].is_array
        if not contents:
            return []
        quoted = values.rest_of_quote(contents, in_array) if state.value_schema.is_quote else []
        return quoted or values.rest_of_string(contents, in_array)

    # An unquoted value has no closing quote. It ends with whatever follows a value.
    endings = _after_value(state._replace(text=b""))
    if text in literals or text[:1].isalpha():
        return endings
    number = values.rest_of_number(text, state.last_value) or Fragment(b"", "end of a number of its own", prior=0.4)
    if number.text:
        return [number]
    return [Fragment(end.text, (number.evidence, end.evidence), prior=number.prior * end.prior) for end in endings]


def _after_value(state: JsonState) -> list[Fragment]:
    """Chooses between a comma and the closing bracket."""
    if not state.stack:
        return []
    container = state.stack[-1]
    new_line = b"\n" + state.layout.indent * (len(state.stack) - 1) if container.is_multiline else b""
    closing = _missing_whitespace(state, new_line) + (b"]" if container.is_array else b"}")
    if state.text:  # whitespace seldom comes before a comma
        return [Fragment(closing, "bracket after a gap", prior=0.97)]
    return _after_item(container, closing) if container.is_array else _after_property(container, closing)


def _after_item(array: Container, closing: bytes) -> list[Fragment]:
    if array.num_members < array.schema.min_items:
        return [Fragment(b",")]
    if array.num_members == array.schema.max_items:
        return [Fragment(closing, "full array", prior=0.97)]
    evidence = ("items", min(array.num_members, _MAX_ITEMS_COUNTED))
    return _comma_or_closing(closing, evidence, comma_prior=0.75 if array.num_members == 1 else 0.55)


def _after_property(container: Container, closing: bytes) -> list[Fragment]:
    keys_left = container.keys_left
    if any(key.required for key in keys_left):
        return [Fragment(b",")]
    if keys_left:
        return _comma_or_closing(closing, "optional keys left", comma_prior=0.8)
    has_named_keys = bool(container.schema.keys)
    if has_named_keys and container.schema.additional_node is None:
        return [Fragment(closing, "full object", prior=0.97)]
    return _comma_or_closing(closing, ("other keys", has_named_keys), comma_prior=0.1 if has_named_keys else 0.65)


def _comma_or_closing(closing: bytes, evidence: Hashable, comma_prior: float) -> list[Fragment]:
    more = Fragment(b",", ("more", evidence), comma_prior)
    no_more = Fragment(closing, ("no more", evidence), 1 - comma_prior)
    return [more, no_more] if comma_prior > 0.5 else [no_more, more]
