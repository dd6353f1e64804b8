"""Follows a reply that may call tools. The grammar and the parser both use this reader, so they cannot disagree."""

from enum import Enum, auto
from typing import NamedTuple

from surefoot.structured.matching.roles import JsonScanner, Role
from surefoot.structured.tokens.marker import scan_for
from surefoot.structured.tools.argument_reader import ArgumentReader
from surefoot.structured.tools.argument_syntax import Place
from surefoot.structured.tools.fixed_text import Position
from surefoot.structured.tools.syntax import CallSyntax

_INSIDE_OBJECT = JsonScanner().after(b"{")


class CallPhase(Enum):
    TEXT = auto()  # free text, until the trigger
    TRIGGERED = auto()  # just past the trigger, which may yet turn out to be a mention
    UNDECIDED = auto()  # the text so far could start either a call or an answer
    ANSWER = auto()  # there will be no call
    FIXED_TEXT = auto()  # a call's prefix, or the closing text after the last call
    ARGUMENTS = auto()
    ENDED = auto()  # the model has gone on from its calls to something else, which is dropped


class Segment(NamedTuple):
    """A run of text that is either content, or part of one call's arguments as JSON. Fixed text is in no segment."""

    tool_idx: int | None  # None for content
    text: bytes
    starts_call: bool = False


class CallReader(NamedTuple):
    """An immutable position in a reply that may call tools."""

    syntax: CallSyntax
    phase: CallPhase
    fixed: Position  # in the fixed text that is being read, or that comes next
    held: bytes = b""  # the end of the reply, which is content unless it turns out to start a call
    tool_idx: int | None = None  # of the call whose arguments are being read
    json: JsonScanner = JsonScanner()  # the position in JSON arguments, or in a JSON answer
    arguments: ArgumentReader | None = None  # the position in arguments that are not JSON

    @classmethod
    def at_start(cls, syntax: CallSyntax) -> "CallReader":
        if syntax.is_required:
            phase = CallPhase.FIXED_TEXT
        elif syntax.trigger and syntax.answer_kind is None:
            phase = CallPhase.TEXT
        else:
            phase = CallPhase.UNDECIDED
        return cls(syntax, phase, syntax.before_first_call.start)

    @property
    def is_calling(self) -> bool:
        return self.phase not in (CallPhase.TEXT, CallPhase.UNDECIDED, CallPhase.ANSWER)

    @property
    def may_be_calling(self) -> bool:
        """Whether the reply is in a call, or ends with text that may turn out to start one."""
        return self.is_calling or (self.phase is CallPhase.UNDECIDED and bool(self.held.strip()))

    @property
    def may_leave_calls(self) -> bool:
        """Whether any token may come next: one that does not lead to another call ends the reply."""
        return self.phase is CallPhase.FIXED_TEXT and self.fixed.node.is_optional

    @property
    def has_closed_calls(self) -> bool:
        """Whether the reply has made its calls, and may end here."""
        is_at_closing = self.phase is CallPhase.FIXED_TEXT and self.fixed.node.may_stop
        return is_at_closing or self.may_leave_calls or self.phase is CallPhase.ENDED

    @property
    def role(self) -> Role:
        if self.arguments is not None:
            return self.arguments.role
        if self.phase is CallPhase.ARGUMENTS or (self.phase is CallPhase.ANSWER and self.syntax.answers_in_json):
            return self.json.role
        return Role.STRUCTURE if self.is_calling or self.syntax.answers_in_json else Role.FREE_TEXT

    def after(self, data: bytes, segments: list[Segment] | None = None) -> "CallReader":
        """Like `read`, for text that the grammar is known to allow."""
        reader = self.read(data, [] if segments is None else segments)
        assert reader is not None
        return reader

    def read(self, data: bytes, segments: list[Segment]) -> "CallReader | None":
        """Returns the reader after `data`, and appends to `segments` the text whose meaning has become certain.

        Returns None if `data` breaks the format of a call. The arguments are not checked against their schema.
        """
        reader: CallReader | None = self
        while data and reader is not None and reader.phase is not CallPhase.ENDED:
            # Each of these reads to the end of its phase, and returns the bytes that are left.
            if reader.phase is CallPhase.TEXT:
                reader, data = reader._read_text(data, segments)
            elif reader.phase is CallPhase.TRIGGERED:
                reader, data = reader._read_past_trigger(data, segments)
            elif reader.phase is CallPhase.ARGUMENTS:
                reader, data = reader._read_arguments(data, segments)
            elif reader.phase is CallPhase.ANSWER:
                reader, data = reader._read_answer(data, segments)
            else:
                reader, data = reader._read_fixed_text(data, segments)
        return reader

    def _read_text(self, data: bytes, segments: list[Segment]) -> tuple["CallReader | None", bytes]:
        trigger = self.syntax.trigger
        text = self.held + data
        partial, rest = scan_for(trigger, text)
        content = text.removesuffix(partial if rest is None else trigger + rest)
        if content:
            segments.append(Segment(None, content))
        if rest is None:
            return self._replace(held=partial), b""
        phase = CallPhase.TRIGGERED if self.syntax.allows_mentions else CallPhase.FIXED_TEXT
        triggered, _ = self._replace(phase=phase, held=b"")._read_fixed_text(trigger, segments)
        return triggered, rest

    def _read_past_trigger(self, data: bytes, segments: list[Segment]) -> tuple["CallReader | None", bytes]:
        text = self.fixed.gap + data
        if self.syntax.mention.match(text):
            segments.append(Segment(None, self.syntax.trigger))
            return CallReader.at_start(self.syntax), text
        reader = self if text == b" " else self._replace(phase=CallPhase.FIXED_TEXT, held=b"")
        return reader._read_fixed_text(data, segments)

    def _read_fixed_text(self, data: bytes, segments: list[Segment]) -> tuple["CallReader | None", bytes]:
        position = self.fixed
        for index, byte in enumerate(data):
            following = position.after(byte)
            if following is None:
                if self.phase is CallPhase.UNDECIDED and not position.node.is_sure:
                    return self._replace(phase=CallPhase.ANSWER, held=b""), self.held + data
                return (self._replace(phase=CallPhase.ENDED) if position.node.is_optional else None), b""
            position = following
            if position.node.ends_prefix:
                return self._start_call(position.node.tools[0], segments), data[index + 1 :]
        if self.phase is CallPhase.FIXED_TEXT or (self.phase is CallPhase.UNDECIDED and position.node.is_sure):
            return self._replace(phase=CallPhase.FIXED_TEXT, fixed=position, held=b""), b""
        return self._replace(fixed=position, held=self.held + data), b""

    def _start_call(self, tool_idx: int, segments: list[Segment]) -> "CallReader":
        syntax = self.syntax
        segments.append(Segment(tool_idx, b"{", starts_call=True))
        arguments = syntax.argument_starts[tool_idx]
        return CallReader(
            syntax, CallPhase.ARGUMENTS, syntax.after_call.start, b"", tool_idx, _INSIDE_OBJECT, arguments
        )

    def _read_arguments(self, data: bytes, segments: list[Segment]) -> tuple["CallReader | None", bytes]:
        if self.arguments is None:
            json, num_read = self.json.until_closed(data)
            segments.append(Segment(self.tool_idx, data[:num_read]))
            if json.brackets:
                return self._replace(json=json), b""
            return CallReader(self.syntax, CallPhase.FIXED_TEXT, self.fixed), data[num_read:]
        translation = self.arguments.read(data)
        if translation is None:
            return None, b""
        segments.append(Segment(self.tool_idx, translation.json))
        if translation.reader.place is not Place.END:
            return self._replace(arguments=translation.reader), b""
        return CallReader(self.syntax, CallPhase.FIXED_TEXT, self.fixed), translation.rest

    def _read_answer(self, data: bytes, segments: list[Segment]) -> tuple["CallReader", bytes]:
        segments.append(Segment(None, data))
        if self.syntax.answers_in_json:
            return self._replace(json=self.json.after(data)), b""
        return self, b""
