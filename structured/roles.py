"""Tells a JSON reply's values from its keys and punctuation, which penalties leave alone."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from surefoot.structured.tokens.bitmask import Mask, packed

_QUOTE, _BACKSLASH = b'"\\'


class Role(IntEnum):
    """Which tokens at a position are penalised and counted: those that lie wholly within a value."""

    FREE_TEXT = 0
    STRUCTURE = 1
    STRING = 2
    ESCAPE = 3  # in a string, just past a backslash
    BARE = 4  # where a number, true, false or null may start or go on


_IN_VALUE = {
    Role.FREE_TEXT: rb".*",
    Role.STRUCTURE: rb"(?!)",
    Role.STRING: rb'(?=.)([^"\\]|\\.)*\\?',
    Role.ESCAPE: rb'.([^"\\]|\\.)*\\?',
    Role.BARE: rb"\s*[-+.0-9a-zE]+",
}


def role_masks(spellings: Sequence[bytes]) -> Mask:
    """[roles, words]"""
    tests = (re.compile(_IN_VALUE[role], re.DOTALL).fullmatch for role in Role)
    return np.stack([packed(np.array([test(spelling) is not None for spelling in spellings])) for test in tests])


class Scanner(NamedTuple):
    """Follows text that is known to be the start of valid JSON."""

    inner: Role = Role.BARE
    in_key: bool = False
    brackets: bytes = b""

    @property
    def role(self) -> Role:
        return Role.STRUCTURE if self.in_key else self.inner

    def after(self, data: bytes) -> "Scanner":
        role, in_key, brackets = self
        for byte in data:
            if role is Role.ESCAPE:
                role = Role.STRING
            elif role is Role.STRING:
                role = Role.STRUCTURE if byte == _QUOTE else Role.ESCAPE if byte == _BACKSLASH else role
                in_key &= byte != _QUOTE
            elif byte == _QUOTE:
                role, in_key = Role.STRING, role is Role.STRUCTURE
            elif byte in b"[]{},:":
                brackets = brackets + bytes([byte]) if byte in b"[{" else brackets[:-1] if byte in b"]}" else brackets
                value_follows = byte == ord(":") or (byte in b"[," and brackets.endswith(b"["))
                role = Role.BARE if value_follows else Role.STRUCTURE
        return Scanner(role, in_key, brackets)

    def until_closed(self, data: bytes) -> tuple["Scanner", int]:
        """Reads until the outermost object has closed, and says how many bytes that took."""
        scanner, end = self, 0
        while scanner.brackets and end < len(data):
            start, end = end, data.find(b"}", end) + 1 or len(data)
            scanner = scanner.after(data[start:end])
        return scanner, end
