"""Follows a reply that may call tools. The grammar and the parser both use this reader, so they cannot disagree."""

from enum import Enum, auto
from typing import NamedTuple

from surefoot.structured.matching.roles import JsonScanner, Role
from surefoot.structured.tokens.marker import scan_for
from surefoot.structured.tools.syntax import CallSyntax, FixedTexts

_INSIDE_OBJECT = JsonScanner().after(b"{")


class CallPhase(Enum):
    TEXT = auto()  # free text, until the trigger
    UNDECIDED = auto()  # the text so far could start either a call or an answer
    ANSWER = auto()  # there will be no call
    FIXED_TEXT = auto()  # a call's prefix, or the closing text after the last call
    ARGUMENTS = auto()


class Segment(NamedTuple):
    """A run of text that is either content or part of one call's arguments. Fixed text is in no segment."""

    tool_idx: int | None  # None for content
    text: bytes
    starts_call: bool = False


class CallReader(NamedTuple):
    """An immutable position in a reply that may call tools."""

    syntax: CallSyntax
    phase: CallPhase
    expected: FixedTexts  # the next fixed text is one of these
    partial: bytes = b""  # the start of the trigger or of a fixed text, which the reply ends with
    tool_idx: int | None = None  # of the call whose arguments are being read
    json: JsonScanner = JsonScanner()  # the position in the arguments, or in a JSON answer

    @classmethod
    def at_start(cls, syntax: CallSyntax) -> "CallReader":
        if syntax.is_required:
            phase = CallPhase.FIXED_TEXT
        elif syntax.trigger and syntax.answer_kind is None:
            phase = CallPhase.TEXT
        else:
            phase = CallPhase.UNDECIDED
        return cls(syntax, phase, syntax.before_first_call)

    @property
    def is_calling(self) -> bool:
        return self.phase in (CallPhase.FIXED_TEXT, CallPhase.ARGUMENTS)

    @property
    def may_be_calling(self) -> bool:
        """Whether the reply is in a call, or ends with text that may turn out to start one."""
        return self.is_calling or (self.phase is CallPhase.UNDECIDED and bool(self.partial.strip()))

    @property
    def has_closed_calls(self) -> bool:
        """Whether the closing text has been written, trailing whitespace aside."""
        closing = self.expected.closing
        return self.phase is CallPhase.FIXED_TEXT and closing is not None and self.partial.rstrip() == closing.rstrip()

    @property
    def role(self) -> Role:
        if self.phase is CallPhase.ARGUMENTS or (self.phase is CallPhase.ANSWER and self.syntax.answers_in_json):
            return self.json.role
        if self.phase is CallPhase.FIXED_TEXT or self.syntax.answers_in_json:
            return Role.STRUCTURE
        return Role.FREE_TEXT

    def after(self, data: bytes, segments: list[Segment] | None = None) -> "CallReader":
        """Like `read`, for text that the grammar is known to allow."""
        reader = self.read(data, [] if segments is None else segments)
        assert reader is not None
        return reader

    def read(self, data: bytes, segments: list[Segment]) -> "CallReader | None":
        """Returns the reader after `data`, and appends to `segments` the text whose meaning has become certain.

        Returns None if `data` breaks a call's fixed text. The arguments are not checked.
        """
        reader: CallReader | None = self
        while data and reader is not None:
            # Each of these reads to the end of its phase, and returns the bytes that are left.
            if reader.phase is CallPhase.TEXT:
                reader, data = reader._read_text(data, segments)
            elif reader.phase is CallPhase.ARGUMENTS:
                reader, data = reader._read_arguments(data, segments)
            elif reader.phase is CallPhase.ANSWER:
                reader, data = reader._read_answer(data, segments)
            else:
                reader, data = reader._read_fixed_text(data, segments)
        return reader

    def _read_text(self, data: bytes, segments: list[Segment]) -> tuple["CallReader", bytes]:
        trigger = self.syntax.trigger
        text = self.partial + data
        partial, rest = scan_for(trigger, text)
        content = text.removesuffix(partial if rest is None else trigger + rest)
        if content:
            segments.append(Segment(None, content))
        if rest is None:
            return self._replace(partial=partial), b""
        return self._replace(phase=CallPhase.FIXED_TEXT, partial=trigger), rest

    def _read_fixed_text(self, data: bytes, segments: list[Segment]) -> tuple["CallReader | None", bytes]:
        text = self.partial + data
        prefix = self.expected.prefix_of(text)
        if prefix is not None:
            tool_idx = self.expected.tool_of_prefix[prefix]
            segments.append(Segment(tool_idx, b"{", starts_call=True))
            reader = CallReader(self.syntax, CallPhase.ARGUMENTS, self.syntax.after_call, b"", tool_idx, _INSIDE_OBJECT)
            return reader, text[len(prefix) :]
        if self.expected.any_starts_with(text):
            return self._replace(partial=text), b""
        if self.phase is CallPhase.UNDECIDED:
            return self._replace(phase=CallPhase.ANSWER, partial=b""), text
        return None, text

    def _read_arguments(self, data: bytes, segments: list[Segment]) -> tuple["CallReader", bytes]:
        json, num_read = self.json.until_closed(data)
        segments.append(Segment(self.tool_idx, data[:num_read]))
        if json.brackets:
            return self._replace(json=json), b""
        return CallReader(self.syntax, CallPhase.FIXED_TEXT, self.expected), data[num_read:]

    def _read_answer(self, data: bytes, segments: list[Segment]) -> tuple["CallReader", bytes]:
        segments.append(Segment(None, data))
        if self.syntax.answers_in_json:
            return self._replace(json=self.json.after(data)), b""
        return self, b""
