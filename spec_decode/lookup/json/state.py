"""An incremental JSON parser that tracks a reply's place in its schema, and the whitespace that the reply uses."""

import re
from enum import Enum, auto
from typing import NamedTuple

from surefoot.structured.json_schema.summary import KeySummary, NodeSummary, SchemaSummary

_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_COMMA = ord(",")
_OPEN_BRACKET = ord("[")
_WHITESPACE = b" \t\r\n"
_ENDS_UNQUOTED = _WHITESPACE + b",]}"

# Limits on `JsonState.text`. Past its limit, each new byte replaces the last.
_MAX_FREE_TEXT_BYTES = 96  # of a free string, an unquoted value or whitespace
_MAX_LITERAL_BYTES = 4096  # of a key, a quote, or a string that the schema lists

_ANY_VALUE = NodeSummary()

# Text is parsed in pieces: a run of whitespace, a run of bytes that mean nothing to the parser, or one other byte.
_PIECE = re.compile(rb'[ \t\r\n]+|[^ \t\r\n"\\,:[\]{}]+|.', re.DOTALL)


class Expect(Enum):
    """What comes next, whitespace aside."""

    VALUE = auto()
    KEY = auto()
    COLON = auto()
    COMMA = auto()  # or a closing bracket, or at the top level the end
    REST_OF_KEY = auto()
    REST_OF_STRING = auto()
    REST_OF_UNQUOTED = auto()  # a number, true, false or null


class Layout(NamedTuple):
    """The reply's style of whitespace, as last seen."""

    multiline_objects: bool = False  # whether members go on lines of their own
    multiline_arrays: bool = False
    indent: bytes = b"  "  # for one level
    space: bytes = b" "  # after a colon, and after a comma within a line
    multiline_root: bool = True  # whether the outermost container is expected to have them, before anything is seen


class Container(NamedTuple):
    """An open object or array."""

    schema: NodeSummary
    is_array: bool
    keys_left: tuple[KeySummary, ...]  # those listed after the last one written, then required ones that were skipped
    num_members: int = 0  # keys or items begun so far
    is_multiline: bool | None = None  # whether the latest member began a line; None until there is one


class JsonState(NamedTuple):
    """The parser's state after some text. It is immutable, so a rejected draft needs no rollback."""

    schema_summary: SchemaSummary
    layout: Layout
    value_schema: NodeSummary  # of the value that is being written, or that comes next
    stack: tuple[Container, ...] = ()  # the outermost first
    expect: Expect = Expect.VALUE
    text: bytes = b""  # the key, value or whitespace that is being written, with any opening quote
    last_value: bytes = b""  # the latest complete string or unquoted value, without quotes
    is_escaped: bool = False  # whether a backslash escapes the next byte

    def after(self, data: bytes) -> "JsonState":
        """Returns the state after `data`. It checks nothing, so `data` must be text that the grammar allows."""
        # One loop over local variables, because this runs several times for each draft token.
        schema_summary, layout, value_schema, stack, expect, text, last_value, is_escaped = self
        for piece in _PIECE.findall(data):
            byte = piece[0]

            # Inside quotes.
            if expect is Expect.REST_OF_KEY or expect is Expect.REST_OF_STRING:
                is_free = expect is Expect.REST_OF_STRING and not (value_schema.literals or value_schema.is_quote)
                text = _extended(text, piece, _MAX_FREE_TEXT_BYTES if is_free else _MAX_LITERAL_BYTES)
                if byte == _QUOTE and not is_escaped:
                    if expect is Expect.REST_OF_KEY:
                        stack, value_schema = _record_key(schema_summary, stack, text)
                        expect = Expect.COLON
                    else:
                        last_value = text[1:-1]
                        expect = Expect.COMMA
                    text = b""
                is_escaped = byte == _BACKSLASH and not is_escaped
                continue

            # Inside an unquoted value or whitespace.
            if expect is Expect.REST_OF_UNQUOTED and byte in _ENDS_UNQUOTED:
                last_value = text
                text = b""
                expect = Expect.COMMA
            if expect is Expect.REST_OF_UNQUOTED or byte in _WHITESPACE:
                text = _extended(text, piece, _MAX_FREE_TEXT_BYTES)
                continue

            # Punctuation, or the first byte of a key or a value.
            whitespace = text
            text = b""
            if byte in b"]}":
                stack = stack[:-1]
                expect = Expect.COMMA
            elif expect is Expect.COLON:
                expect = Expect.VALUE
            elif byte == _COMMA and stack:
                expect, value_schema = _next_member(schema_summary, stack[-1])
            else:
                if stack and (expect is Expect.KEY or stack[-1].is_array):
                    stack, layout = _begin_member(stack, layout, whitespace)
                elif stack and whitespace != layout.space and b"\n" not in whitespace:  # after a colon
                    layout = layout._replace(space=whitespace)
                if byte in b"[{":
                    stack = (*stack, Container(value_schema, byte == _OPEN_BRACKET, value_schema.keys))
                    expect, value_schema = _next_member(schema_summary, stack[-1])
                else:
                    text = _extended(b"", piece, _MAX_FREE_TEXT_BYTES)
                    if expect is Expect.KEY:
                        expect = Expect.REST_OF_KEY
                    else:
                        expect = Expect.REST_OF_STRING if byte == _QUOTE else Expect.REST_OF_UNQUOTED
        return JsonState(schema_summary, layout, value_schema, stack, expect, text, last_value, is_escaped)


def _extended(text: bytes, piece: bytes, limit: int) -> bytes:
    text += piece
    return text if len(text) <= limit else text[:limit] + text[-1:]


def _next_member(schema_summary: SchemaSummary, container: Container) -> tuple[Expect, NodeSummary]:
    """Returns what starts the container's next member, and its schema. In an object that depends on the key."""
    if not container.is_array:
        return Expect.KEY, _ANY_VALUE
    items = container.schema.items
    if not items:
        return Expect.VALUE, _ANY_VALUE
    return Expect.VALUE, schema_summary[items[min(container.num_members, len(items) - 1)]]


def _record_key(
    schema_summary: SchemaSummary, stack: tuple[Container, ...], quoted_key: bytes
) -> tuple[tuple[Container, ...], NodeSummary]:
    """Notes a complete key in the innermost object. Returns the new stack, and the schema of the key's value."""
    schema, is_array, keys_left, num_members, is_multiline = stack[-1]
    for index, key in enumerate(keys_left):
        if key.text == quoted_key:
            skipped = [other for other in keys_left[:index] if other.required] if index else ()
            container = Container(schema, is_array, (*keys_left[index + 1 :], *skipped), num_members, is_multiline)
            return (*stack[:-1], container), schema_summary[key.node]
    node = next((key.node for key in schema.keys if key.text == quoted_key), schema.additional_node)
    return stack, _ANY_VALUE if node is None else schema_summary[node]


def _begin_member(
    stack: tuple[Container, ...], layout: Layout, whitespace: bytes
) -> tuple[tuple[Container, ...], Layout]:
    """Counts a new key or item, and learns the layout from the whitespace before a container's first."""
    schema, is_array, keys_left, num_members, _ = stack[-1]
    is_multiline = b"\n" in whitespace
    if not num_members:
        if is_array:
            layout = layout._replace(multiline_arrays=is_multiline)
        else:
            layout = layout._replace(multiline_objects=is_multiline)
        if is_multiline:
            indent = whitespace.rpartition(b"\n")[2]
            layout = layout._replace(indent=indent[: len(indent) // len(stack)])
    return (*stack[:-1], Container(schema, is_array, keys_left, num_members + 1, is_multiline)), layout
