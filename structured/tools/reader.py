"""Reads a reply that may call tools. The grammar and the parser both use this, so they cannot disagree."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import islice, takewhile
from typing import NamedTuple

from surefoot.structured.reasoning_end import scan_for
from surefoot.structured.roles import Role, Scanner

_LEADS = ("", " ", "\n", "\n\n")


class CallFormat(NamedTuple):
    """Calls are `opening` NAME `middle` ARGUMENTS, then `joint` NAME `middle` ARGUMENTS for each further one, and
    `closing`."""

    opening: str
    middle: str
    closing: str
    joint: str | None  # None if the model makes one call at a time
    trigger: str | None  # the start of `opening`, if it is a tag that ordinary text would not hold


def starting_with(prefix: bytes, ordered: Sequence[bytes]) -> Iterator[bytes]:
    return takewhile(lambda text: text.startswith(prefix), islice(ordered, bisect_left(ordered, prefix), None))


class Heads:
    """The fixed texts that may come next. Each ends with the opening brace of a tool's arguments, or ends the reply."""

    def __init__(self, tools: Mapping[str, int], ending: str | None = None) -> None:
        self.tools = {text.encode(): tool for text, tool in tools.items()}
        self.ending = None if ending is None else ending.encode()
        self.ordered = sorted([*self.tools, *([] if self.ending is None else [self.ending])])

    def may_start(self, text: bytes) -> bool:
        return next(starting_with(text, self.ordered), None) is not None

    def start_of(self, text: bytes) -> bytes | None:
        """The tool's head that `text` starts with. No head starts with another, so it sorts just before."""
        at = bisect_left(self.ordered, text + b"\xff")
        return head if at and (head := self.ordered[at - 1]) in self.tools and text.startswith(head) else None


class CallPhase(Enum):
    TEXT = auto()  # free text, until the trigger
    UNDECIDED = auto()  # so far it could be a call or an answer
    ANSWER = auto()  # there will be no call
    HEAD = auto()
    ARGUMENTS = auto()


class Syntax:
    """What one request allows."""

    def __init__(
        self, form: CallFormat, names: Sequence[str], is_required: bool, is_parallel: bool, answer: str | None
    ) -> None:
        """`answer` is the kind of constraint on a reply that calls nothing, if it has one."""
        heads = {f"{name}{form.middle}{{": tool for tool, name in enumerate(names)}
        self.names, self.answers_in_json = names, answer == "json"
        self.trigger = (form.trigger or "").encode()
        leads = _LEADS if is_required or answer is None else ("",)  # or a space would rule out the answer
        self.first = Heads({lead + form.opening + head: tool for head, tool in heads.items() for lead in leads})
        further = {form.joint + head: tool for head, tool in heads.items()} if form.joint and is_parallel else {}
        self.further = Heads(further, form.closing)
        phase = (
            CallPhase.HEAD
            if is_required
            else CallPhase.TEXT
            if form.trigger and answer is None
            else CallPhase.UNDECIDED
        )
        self.start = CallReader(self, phase, self.first)


class Part(NamedTuple):
    tool: int | None  # None for content
    text: bytes
    is_new_call: bool = False


class CallReader(NamedTuple):
    syntax: Syntax
    phase: CallPhase
    heads: Heads
    held: bytes = b""  # the start of the trigger or of a head
    tool: int | None = None
    json: Scanner = Scanner()

    @property
    def is_calling(self) -> bool:
        return self.phase in (CallPhase.HEAD, CallPhase.ARGUMENTS)

    @property
    def may_be_calling(self) -> bool:
        return self.is_calling or (self.phase is CallPhase.UNDECIDED and bool(self.held.strip()))

    @property
    def has_closed_its_calls(self) -> bool:
        ending = self.heads.ending
        return self.phase is CallPhase.HEAD and ending is not None and self.held.rstrip() == ending.rstrip()

    @property
    def role(self) -> Role:
        if self.phase is CallPhase.ARGUMENTS or (self.phase is CallPhase.ANSWER and self.syntax.answers_in_json):
            return self.json.role
        return Role.STRUCTURE if self.phase is CallPhase.HEAD or self.syntax.answers_in_json else Role.FREE_TEXT

    def after(self, data: bytes, parts: list[Part] | None = None) -> "CallReader":
        """As `read`, for text that the grammar allows."""
        reader = self.read(data, [] if parts is None else parts)
        assert reader is not None
        return reader

    def read(self, data: bytes, parts: list[Part]) -> "CallReader | None":
        """Adds to `parts` what is now certain. None if no call is written so; the arguments are not checked."""
        reader: CallReader | None = self
        while data and reader is not None:
            if reader.phase is CallPhase.TEXT:
                reader, data = reader._text(data, parts)
            elif reader.phase is CallPhase.ARGUMENTS:
                reader, data = reader._arguments(data, parts)
            elif reader.phase is CallPhase.ANSWER:
                parts.append(Part(None, data))
                return reader._replace(json=reader.json.after(data)) if self.syntax.answers_in_json else reader
            else:
                reader, data = reader._head(data, parts)
        return reader

    def _text(self, data: bytes, parts: list[Part]) -> tuple["CallReader", bytes]:
        trigger, text = self.syntax.trigger, self.held + data
        held, rest = scan_for(trigger, text)
        if content := text[: len(text) - (len(held) if rest is None else len(trigger + rest))]:
            parts.append(Part(None, content))
        if rest is None:
            return self._replace(held=held), b""
        return self._replace(phase=CallPhase.HEAD, held=trigger), rest

    def _head(self, data: bytes, parts: list[Part]) -> tuple["CallReader | None", bytes]:
        text = self.held + data
        if (head := self.heads.start_of(text)) is not None:
            tool = self.heads.tools[head]
            parts.append(Part(tool, b"{", is_new_call=True))
            inside = CallReader(self.syntax, CallPhase.ARGUMENTS, self.syntax.further, b"", tool, Scanner().after(b"{"))
            return inside, text[len(head) :]
        if self.heads.may_start(text):
            return self._replace(held=text), b""
        return self._replace(phase=CallPhase.ANSWER, held=b"") if self.phase is CallPhase.UNDECIDED else None, text

    def _arguments(self, data: bytes, parts: list[Part]) -> tuple["CallReader", bytes]:
        json, end = self.json.until_closed(data)
        parts.append(Part(self.tool, data[:end]))
        return self._replace(json=json) if json.brackets else CallReader(self.syntax, CallPhase.HEAD, self.heads), data[
            end:
        ]
