"""Tells a JSON reply's values from its keys and punctuation, so that penalties apply only to the values."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from surefoot.structured.tokens.bitmask import Mask, packed

_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_COLON = ord(":")


class Role(IntEnum):
    """What kind of text comes next. It decides which tokens are penalized and counted: those wholly within a value."""

    FREE_TEXT = 0  # not JSON: every token
    STRUCTURE = 1  # a key or punctuation: no token
    STRING = 2  # in a string value
    ESCAPE = 3  # in a string value, just past a backslash
    BARE = 4  # where a number, true, false or null may start or go on


_PENALIZED_TOKENS = {
    Role.FREE_TEXT: rb".*",
    Role.STRUCTURE: rb"(?!)",
    Role.STRING: rb'(?=.)([^"\\]|\\.)*\\?',
    Role.ESCAPE: rb'.([^"\\]|\\.)*\\?',
    Role.BARE: rb"\s*[-+.0-9a-zE]+",
}


def role_masks(token_bytes: Sequence[bytes]) -> Mask:
    """[roles, words]: for each role, the tokens that penalties apply to."""
    masks = []
    for role in Role:
        pattern = re.compile(_PENALIZED_TOKENS[role], re.DOTALL)
        masks.append(packed(np.array([pattern.fullmatch(raw) is not None for raw in token_bytes])))
    return np.stack(masks)


class JsonScanner(NamedTuple):
    """An immutable position in text that is known to be the start of valid JSON. It checks nothing."""

    state: Role = Role.BARE  # the role, except that a key counts as a string
    in_key: bool = False
    brackets: bytes = b""  # those that are open, outermost first

    @property
    def role(self) -> Role:
        return Role.STRUCTURE if self.in_key else self.state

    def after(self, data: bytes) -> "JsonScanner":
        state, in_key, brackets = self
        for byte in data:
            if state is Role.ESCAPE:
                state = Role.STRING
            elif state is Role.STRING:
                if byte == _QUOTE:
                    state = Role.STRUCTURE
                    in_key = False
                elif byte == _BACKSLASH:
                    state = Role.ESCAPE
            elif byte == _QUOTE:
                in_key = state is Role.STRUCTURE
                state = Role.STRING
            elif byte in b"[]{},:":
                if byte in b"[{":
                    brackets += bytes([byte])
                elif byte in b"]}":
                    brackets = brackets[:-1]
                value_follows = byte == _COLON or (byte in b"[," and brackets.endswith(b"["))
                state = Role.BARE if value_follows else Role.STRUCTURE
        return JsonScanner(state, in_key, brackets)

    def until_closed(self, data: bytes) -> tuple["JsonScanner", int]:
        """Reads until the outermost object closes or `data` ends. Returns the scanner there, and the bytes read."""
        scanner = self
        num_read = 0
        while scanner.brackets and num_read < len(data):
            brace = data.find(b"}", num_read)
            end = len(data) if brace < 0 else brace + 1
            scanner = scanner.after(data[num_read:end])
            num_read = end
        return scanner, num_read
