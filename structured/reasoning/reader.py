"""Takes a reply apart into reasoning and answer. The masks and the reply's text both use this reader."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

LINE_BREAKS = b"\r\n"
_MAX_SKIPPED = 4  # line breaks after the reasoning; bounded, so that a constrained reply has to start
_BEFORE_START = ("", "\n", "\n\n", " ")


class ReasoningFormat(NamedTuple):
    """How a model marks its reasoning."""

    starts: tuple[str, ...]
    end: str
    answer_starts: tuple[str, ...] = ()  # the headers of an answer, in a format with channels


class ReasoningPhase(Enum):
    UNDECIDED = auto()  # the model may start to reason, or answer at once
    OPENED = auto()  # just past the start marker
    REASONING = auto()
    CLOSED = auto()  # past the end marker, and before the answer's first byte
    ANSWER = auto()


class ReasoningSyntax:
    """The markers of one request.

    A call also ends the reasoning, once one of `call_starts` has been written. With `must_call`, no answer may be
    announced. With `is_verbatim`, the reasoning keeps its start marker and its outer line breaks.
    """

    def __init__(
        self, form: ReasoningFormat, call_starts: Sequence[str] = (), must_call: bool = False, is_verbatim: bool = False
    ) -> None:
        self.end = form.end.encode(errors="surrogatepass")
        self.is_verbatim = is_verbatim
        self.has_channels = bool(form.answer_starts)
        self.kept_start = ""
        """The start marker, if the reasoning may begin with it. Where none is known, `<think>` goes with `</think>`."""
        if is_verbatim and not self.has_channels:
            paired = form.end.strip().replace("</", "<", 1) if form.end.startswith("</") else ""
            self.kept_start = form.starts[0] if form.starts else paired
        starts = {(gap + start).encode(): ReasoningPhase.OPENED for start in form.starts for gap in _BEFORE_START}
        answers = {start.encode(): ReasoningPhase.ANSWER for start in form.answer_starts if not must_call}
        ends = dict.fromkeys([self.end] if is_verbatim else [b"\n" + self.end, self.end], ReasoningPhase.CLOSED)
        ends |= {start.encode(): ReasoningPhase.ANSWER for start in call_starts}
        self.markers = {
            ReasoningPhase.UNDECIDED: starts | answers,
            ReasoningPhase.REASONING: ends,
            ReasoningPhase.CLOSED: starts | answers if self.has_channels else {},
        }
        """For each phase, its markers and the phases that they lead to."""
        self.end_pattern = re.compile(b"|".join(map(re.escape, ends)))
        self._partial_ends = {end[:length] for end in ends for length in range(1, len(end))}
        self._longest_end = max(map(len, ends))

    def partial_ends(self, text: bytes) -> Iterator[bytes]:
        """The ends of the text that may yet become a marker which ends the reasoning, the longest first."""
        starts = range(max(0, len(text) - self._longest_end), len(text))
        return (text[start:] for start in starts if text[start:] in self._partial_ends)


class Split(NamedTuple):
    reader: "ReasoningReader"
    reasoning: bytes
    answer: bytes


class ReasoningReader(NamedTuple):
    """An immutable position in a reply that may start with reasoning."""

    syntax: ReasoningSyntax
    phase: ReasoningPhase
    held: bytes = b""  # the start of a marker, which the reply ends with
    num_skipped: int = 0  # line breaks since the end marker

    @property
    def is_reasoning(self) -> bool:
        return self.phase is ReasoningPhase.REASONING or self.phase is ReasoningPhase.OPENED

    @property
    def is_answering(self) -> bool:
        return self.phase is ReasoningPhase.ANSWER

    @property
    def skips_line_break(self) -> bool:
        return self.phase is ReasoningPhase.CLOSED and not self.held and self.num_skipped < _MAX_SKIPPED

    def read(self, data: bytes) -> Split:
        """Returns the reader after `data`, with the text whose part has become certain."""
        reader = self
        reasoning = b""
        while data and not reader.is_answering:
            # Each of these reads to the end of its phase, and returns as the answer the bytes that are left.
            step = reader._read_reasoning(data) if reader.is_reasoning else reader._read_marker(data)
            reader = step.reader
            reasoning += step.reasoning
            data = step.answer
        return Split(reader, reasoning, data)

    def read_prompt(self, data: bytes) -> Split:
        """Reads the start of the reply, which the prompt ends with. Half a marker before the answer is text."""
        split = self.read(data)
        if split.reader.held and not split.reader.is_reasoning:
            return Split(self._at(ReasoningPhase.ANSWER), split.reasoning, split.reader.held)
        return split

    def finish(self) -> Split:
        """Releases what is held, as the reply ends. Half a channel's header is no part of the answer."""
        if self.is_reasoning:
            return Split(self._replace(held=b""), self.held, b"")
        return Split(self._replace(held=b""), b"", b"" if self.syntax.has_channels else self.held)

    def _read_reasoning(self, data: bytes) -> Split:
        syntax = self.syntax
        if self.phase is ReasoningPhase.OPENED:
            return Split(
                self._at(ReasoningPhase.REASONING), b"", data if syntax.is_verbatim else data.removeprefix(b"\n")
            )
        text = self.held + data
        match = syntax.end_pattern.search(text)
        if match is None:
            held = next(syntax.partial_ends(text), b"")
            return Split(self._replace(held=held), text[: len(text) - len(held)], b"")
        phase = syntax.markers[self.phase][match[0]]
        is_call = phase is ReasoningPhase.ANSWER
        return Split(self._at(phase), text[: match.start()], text[match.start() if is_call else match.end() :])

    def _read_marker(self, data: bytes) -> Split:
        if self.skips_line_break and data[0] in LINE_BREAKS:
            return Split(self._replace(num_skipped=self.num_skipped + 1), b"", data[1:])
        text = self.held + data
        markers = self.syntax.markers[self.phase]
        for marker, phase in markers.items():
            if text.startswith(marker):
                is_kept = self.syntax.kept_start and phase is ReasoningPhase.OPENED
                return Split(self._at(phase), marker if is_kept else b"", text[len(marker) :])
        if any(marker.startswith(text) for marker in markers):
            return Split(self._replace(held=text), b"", b"")
        return Split(self._at(ReasoningPhase.ANSWER), b"", text)

    def _at(self, phase: ReasoningPhase) -> "ReasoningReader":
        return ReasoningReader(self.syntax, phase)
