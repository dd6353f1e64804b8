"""The fixed text around a call's arguments, as a trie in which the whitespace may differ from the template's."""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.structured.tools.formats import CALL_ID, NAME

ID_BYTES = (string.ascii_letters + string.digits + "_-").encode()
MAX_ID_BYTES = 32
_WHITESPACE = b" \t\n"
# Bounded, so that a model that is stuck on whitespace still has to go on.
_GAP = re.compile(rb" |\n{1,2}[ \t]{0,8}")
# Whitespace may come between two of these: a tag, a quoted text, a punctuation mark or a word.
_PIECE = re.compile(r'<[^<>]*>|\[[A-Z_]+\]|"[^"]*"|[{}\[\],:]|[^\s{}\[\],:<"]+|.', re.DOTALL)
_NAME_MARK = "\x01"
_ID_MARK = "\x02"


@dataclass(eq=False, slots=True)
class Node:
    """The place after some fixed text, whitespace and ids aside."""

    ahead: bytes = b""  # what the template would write from here, for the first text that passes through
    children: dict[int, "Node"] = field(default_factory=dict)
    tools: list[int] = field(default_factory=list)  # those whose prefixes pass through here
    has_gap: bool = False  # whether whitespace may come here
    has_id: bool = False
    is_sure: bool = False  # the text so far can only be a call's
    ends_prefix: bool = False  # the arguments of the one tool in `tools` start here
    may_stop: bool = False  # the calls have been closed
    is_optional: bool = False  # the calls have been closed, and the text since does not yet amount to another


class Position(NamedTuple):
    """An immutable position in fixed text."""

    node: Node
    gap: bytes = b""  # the whitespace written at the node
    id_length: int = 0

    def after(self, byte: int) -> "Position | None":
        node = self.node
        child = node.children.get(byte)
        if child is not None:
            return Position(child)
        if node.has_gap and byte in _WHITESPACE:
            gap = self.gap + bytes([byte])
            return Position(node, gap, self.id_length) if _GAP.fullmatch(gap) else None
        if node.has_id and byte in ID_BYTES and self.id_length < MAX_ID_BYTES:
            return Position(node, self.gap, self.id_length + 1)
        return None

    def steps(self) -> Iterator[tuple[int, "Position"]]:
        """Each byte that may come next, but for those of an id, with the position after it."""
        for byte in (*self.node.children, *(_WHITESPACE if self.node.has_gap else b"")):
            position = self.after(byte)
            if position is not None:
                yield byte, position


class FixedTexts:
    """The fixed texts that may come next: each tool's call prefix, and after a call, the closing text."""

    def __init__(self) -> None:
        self.start = Position(Node())

    def add_prefix(self, text: str, name: str, tool_idx: int, has_leading_gap: bool = True) -> None:
        """Adds a tool's call prefix. `text` may hold the placeholders for the name and an id."""
        path = self._add(text, name, has_leading_gap)
        for node in path:
            if tool_idx not in node.tools[-1:]:
                node.tools.append(tool_idx)
        path[-1].ends_prefix = True

    def add_closing(self, closing: str, end_of_turn: str) -> None:
        """Adds the text that closes the calls. Add it before the prefixes, as it is the likelier."""
        self._add(closing)[-1].may_stop = True
        self._add(closing + end_of_turn)[-1].may_stop = True

    def mark_sure(self, opening: str, has_leading_gap: bool) -> None:
        """Marks the places from the end of an opening on. Call it once the prefixes have been added."""
        nodes = [self._add(opening, has_leading_gap=has_leading_gap)[-1]]
        for node in nodes:  # the list grows during the loop
            if not node.is_sure:
                node.is_sure = True
                nodes += node.children.values()

    def mark_optional(self, trigger: bytes) -> None:
        """Marks the places past a closing text, up to where `trigger` has announced another call."""

        def visit(node: Node, since_closing: bytes | None) -> None:
            if since_closing is None and node.may_stop:
                since_closing = b""
            if since_closing is not None:
                if node.ends_prefix or (trigger and since_closing.endswith(trigger)):
                    return
                node.is_optional = True
            for byte, child in node.children.items():
                visit(child, None if since_closing is None else since_closing + bytes([byte]))

        visit(self.start.node, None)

    def _add(self, text: str, name: str = "", has_leading_gap: bool = True) -> list[Node]:
        """Adds the text's nodes, and returns them, starting with the root."""
        marked = text.replace(NAME, _NAME_MARK).replace(CALL_ID, _ID_MARK)
        pieces = [piece.replace(_NAME_MARK, name).encode() for piece in _PIECE.findall(marked)]
        ahead = b"".join(pieces)
        node = self.start.node
        node.ahead = node.ahead or _before_id(ahead)
        path = [node]
        for index, piece in enumerate(pieces):
            node.has_gap |= index > 0 or has_leading_gap
            for byte in piece:
                ahead = ahead[1:]
                if byte in _WHITESPACE:
                    node.has_gap = True
                elif byte == ord(_ID_MARK):
                    node.has_id = True
                else:
                    if byte not in node.children:
                        node.children[byte] = Node(_before_id(ahead))
                    node = node.children[byte]
                    path.append(node)
        return path


def _before_id(text: bytes) -> bytes:
    return text.partition(_ID_MARK.encode())[0]
