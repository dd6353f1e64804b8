"""Splits a reply's text into content and tool calls, as it streams."""

import codecs
from dataclasses import dataclass

from surefoot.structured.tools.reader import CallReader, Segment
from surefoot.structured.tools.syntax import CallSyntax


@dataclass
class CallDelta:
    """New text of one call."""

    index: int  # of the call in the reply
    tool_idx: int | None  # set only on a call's first delta
    arguments: str


class CallParser:
    """The streaming parser for one reply, whose text the grammar has allowed."""

    def __init__(self, syntax: CallSyntax) -> None:
        self.num_calls = 0
        self._reader = CallReader.at_start(syntax)
        self._leading_whitespace: str | None = ""  # None once any content has been returned
        # The reader holds back bytes that may start the trigger, and those may be part of a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def push(self, text: str, is_last: bool) -> tuple[str, list[CallDelta]]:
        """Returns the new content and call deltas. They add up to the same result however the text is split."""
        segments: list[Segment] = []
        self._reader = self._reader.after(text.encode(), segments)
        if is_last and not self._reader.is_calling:
            segments.append(Segment(None, self._reader.held))  # it started no call after all
        content = ""
        deltas: list[CallDelta] = []
        for segment in segments:
            decoded = self._decoder.decode(segment.text)
            if segment.tool_idx is None:
                content += decoded
            elif segment.starts_call:
                deltas.append(CallDelta(self.num_calls, segment.tool_idx, decoded))
                self.num_calls += 1
            elif deltas:
                deltas[-1].arguments += decoded
            elif decoded:
                deltas.append(CallDelta(self.num_calls - 1, None, decoded))
        return self._hold_back_whitespace(content, is_last), deltas

    def _hold_back_whitespace(self, content: str, is_last: bool) -> str:
        """Holds the content back while it is all whitespace, since it is then dropped if a call follows."""
        if self._leading_whitespace is None:
            return content
        content = self._leading_whitespace + content
        if not content.strip() and (self.num_calls or not is_last):
            self._leading_whitespace = content
            return ""
        self._leading_whitespace = None
        return content
