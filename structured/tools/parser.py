"""Splits a reply's text, as it comes, into content and calls."""

import codecs
from dataclasses import dataclass

from surefoot.structured.tools.reader import Part, Syntax


@dataclass
class CallPiece:
    index: int  # of the call in the reply
    tool: int | None  # on a call's first piece
    arguments: str


class CallParser:
    def __init__(self, syntax: Syntax) -> None:
        self.calls = 0
        self._reader = syntax.start
        self._blank: str | None = ""  # the content while it is all whitespace, which is dropped if a call follows
        self._decoder = codecs.getincrementaldecoder("utf-8")()  # a trigger's start may be part of a character

    def push(self, text: str, is_last: bool) -> tuple[str, list[CallPiece]]:
        """What it returns adds up to the same, however the text is cut."""
        parts: list[Part] = []
        self._reader = self._reader.after(text.encode(), parts)
        if is_last and not self._reader.is_calling:
            parts.append(Part(None, self._reader.held))
        content, pieces = "", list[CallPiece]()
        for part in parts:
            decoded = self._decoder.decode(part.text)
            if part.tool is None:
                content += decoded
            elif part.is_new_call or not pieces:
                self.calls += part.is_new_call
                pieces.append(CallPiece(self.calls - 1, part.tool if part.is_new_call else None, decoded))
            else:
                pieces[-1].arguments += decoded
        if self._blank is not None:
            content, self._blank = self._blank + content, None
            if not content.strip() and (self.calls or not is_last):
                content, self._blank = "", content
        return content, pieces
