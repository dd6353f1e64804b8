"""Follows a JSON reply: where in its schema it is, and how it has been laid out so far."""

from enum import Enum, auto
from typing import NamedTuple

from surefoot.structured.json_schema.outline import Outline, Sketch

_QUOTE, _BACKSLASH, _COMMA, _BRACE = b'"\\,{'
_LONGEST_KEPT = 96  # bytes of a free string
_LONGEST_LITERAL = 4096
_UNKNOWN = Sketch()


class Phase(Enum):
    """What comes next, whitespace aside."""

    VALUE = auto()
    KEY = auto()
    COLON = auto()
    COMMA = auto()  # or the closing bracket, or at the top the end
    REST_OF_KEY = auto()
    REST_OF_STRING = auto()
    REST_OF_BARE = auto()


class Layout(NamedTuple):
    breaks_objects: bool = False  # whether members go on lines of their own
    breaks_arrays: bool = False
    indent: bytes = b"  "
    space: bytes = b" "  # after a colon, and after a comma within a line


class Frame(NamedTuple):
    """An open object or array."""

    sketch: Sketch
    is_array: bool
    members: int = 0  # begun so far
    keys: tuple[bytes, ...] = ()  # the named ones so far
    breaks: bool | None = None  # None until its first member


class Cursor(NamedTuple):
    outline: Outline
    layout: Layout
    value: Sketch  # the one that is being written, or comes next
    frames: tuple[Frame, ...] = ()
    phase: Phase = Phase.VALUE
    text: bytes = b""  # of the key, value or whitespace that is being written
    last_value: bytes = b""
    is_escaped: bool = False

    def after(self, data: bytes) -> "Cursor":
        """`data` must be what the grammar allows."""
        outline, layout, value, frames, phase, text, last_value, is_escaped = self
        for byte in data:
            if phase is Phase.REST_OF_KEY or phase is Phase.REST_OF_STRING:
                is_free = phase is Phase.REST_OF_STRING and not value.literals
                text = text[: _LONGEST_KEPT if is_free else _LONGEST_LITERAL] + bytes([byte])
                if byte == _QUOTE and not is_escaped:
                    if phase is Phase.REST_OF_KEY:
                        frames, value = _keyed(outline, frames, text)
                        phase, text = Phase.COLON, b""
                    else:
                        phase, text, last_value = Phase.COMMA, b"", text[1:-1]
                is_escaped = byte == _BACKSLASH and not is_escaped
                continue
            if phase is Phase.REST_OF_BARE and byte in b" \t\r\n,]}":
                phase, text, last_value = Phase.COMMA, b"", text
            if phase is Phase.REST_OF_BARE or byte in b" \t\r\n":
                text = text[:_LONGEST_KEPT] + bytes([byte])
                continue
            gap, text = text, b""
            if byte in b"]}":
                frames, phase = frames[:-1], Phase.COMMA
            elif phase is Phase.COLON:
                phase = Phase.VALUE
            elif byte == _COMMA and frames:
                phase = Phase.VALUE if frames[-1].is_array else Phase.KEY
                value = _item(outline, frames[-1])
            else:
                if frames:
                    frames, layout = _begun(frames, layout, gap, is_member=phase is Phase.KEY or frames[-1].is_array)
                if byte in b"[{":
                    frames = (*frames, Frame(value, byte != _BRACE))
                    phase, value = Phase.KEY if byte == _BRACE else Phase.VALUE, _item(outline, frames[-1])
                else:
                    inside = Phase.REST_OF_STRING if byte == _QUOTE else Phase.REST_OF_BARE
                    phase, text = Phase.REST_OF_KEY if phase is Phase.KEY else inside, bytes([byte])
        return Cursor(outline, layout, value, frames, phase, text, last_value, is_escaped)


def _item(outline: Outline, frame: Frame) -> Sketch:
    items = frame.sketch.items
    return outline[items[min(frame.members, len(items) - 1)]] if items and frame.is_array else _UNKNOWN


def _keyed(outline: Outline, frames: tuple[Frame, ...], spelling: bytes) -> tuple[tuple[Frame, ...], Sketch]:
    frame = frames[-1]
    for key in frame.sketch.keys:
        if key.spelling == spelling:
            return (*frames[:-1], frame._replace(keys=(*frame.keys, spelling))), outline[key.value]
    return frames, _UNKNOWN if frame.sketch.other_value is None else outline[frame.sketch.other_value]


def _begun(frames: tuple[Frame, ...], layout: Layout, gap: bytes, is_member: bool) -> tuple[tuple[Frame, ...], Layout]:
    """Learns from the whitespace before a key, an item or a key's value."""
    frame, breaks = frames[-1], b"\n" in gap
    if not is_member:
        return frames, layout if breaks or gap == layout.space else layout._replace(space=gap)
    if not frame.members:
        layout = layout._replace(breaks_arrays=breaks) if frame.is_array else layout._replace(breaks_objects=breaks)
        if breaks:
            indent = gap.rpartition(b"\n")[2]
            layout = layout._replace(indent=indent[: len(indent) // len(frames)])
    return (*frames[:-1], Frame(frame.sketch, frame.is_array, frame.members + 1, frame.keys, breaks)), layout
