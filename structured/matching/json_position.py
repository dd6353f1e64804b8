"""Follows the start of a JSON text, to tell which values are open at its end."""

import json
from typing import NamedTuple

from surefoot.structured.json_schema.pointers import json_pointer


class OpenValue(NamedTuple):
    """A string, array or object that has begun and not ended."""

    opener: bytes  # ", [ or {
    start: int  # the offset of the opener
    num_before: int = 0  # the items or properties before the one that is being written
    key: bytes = b""  # that property's key as JSON text, as far as it has been written
    is_past_key: bool = False


class JsonPosition(NamedTuple):
    """An immutable position in text that is known to be the start of valid JSON. It checks nothing."""

    offset: int = 0
    open_values: tuple[OpenValue, ...] = ()  # outermost first; a key counts as a string
    is_escaped: bool = False

    def after(self, data: bytes) -> "JsonPosition":
        stack = list(self.open_values)
        is_escaped = self.is_escaped
        for index in range(len(data)):
            byte = data[index : index + 1]
            if stack and stack[-1].opener == b'"':
                _add_to_key(stack, byte)
                if byte == b'"' and not is_escaped:
                    stack.pop()
                is_escaped = byte == b"\\" and not is_escaped
            elif byte in b'"[{':
                stack.append(OpenValue(byte, self.offset + index))
                if byte == b'"':
                    _add_to_key(stack, byte)
            elif byte in b"]}":
                stack.pop()
            elif byte == b",":
                stack[-1] = stack[-1]._replace(num_before=stack[-1].num_before + 1, key=b"", is_past_key=False)
            elif byte == b":":
                stack[-1] = stack[-1]._replace(is_past_key=True)
        return JsonPosition(self.offset + len(data), tuple(stack), is_escaped)

    def pointer(self, depth: int | None = None) -> str:
        """The JSON pointer, after a #, of the open value at `depth`, or else of the value that is being written."""
        steps: list[str | int] = []
        for value in self.open_values[:depth]:
            if value.opener == b"[":
                steps.append(value.num_before)
            elif value.is_past_key:
                steps.append(json.loads(value.key))
        return json_pointer("#", *steps)

    @property
    def expects_key(self) -> bool:
        """Whether the position is in an object, before the colon of a property."""
        containers = [value for value in self.open_values if value.opener != b'"']
        return bool(containers) and containers[-1].opener == b"{" and not containers[-1].is_past_key


def _add_to_key(stack: list[OpenValue], byte: bytes) -> None:
    """Adds a byte of the innermost string to its object's key, if the string is a key."""
    if len(stack) > 1 and stack[-2].opener == b"{" and not stack[-2].is_past_key:
        stack[-2] = stack[-2]._replace(key=stack[-2].key + byte)
