"""Reads JSON text against shapes, a character at a time. Unlike the grammar, it enforces all that they say.

Brackets nest the same way whichever shape a value turns out to have. So there is one level for each open bracket, and
a level holds a frame for each shape that is still possible. Whitespace is skipped; the grammar bounds it.
"""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from surefoot.structured.guard.containers import Frame, InArray, InObject, opened
from surefoot.structured.json_schema.shapes import ArrayShape, Item, ObjectShape, Scalar, Shapes
from surefoot.structured.regex.json_text import WHITESPACE
from surefoot.structured.regex.regex import NOTHING, Regex

_ENDS_BARE = WHITESPACE + ",]}"


class Phase(Enum):
    OPENED = auto()  # just past a bracket
    BEFORE_KEY = auto()
    KEY = auto()
    BEFORE_COLON = auto()
    BEFORE_VALUE = auto()
    STRING = auto()
    BARE = auto()  # in a number, true, false or null
    AFTER_VALUE = auto()


@dataclass(frozen=True, eq=False, slots=True)
class Level:
    """The outermost is an array of one item that has no brackets."""

    outer: "Level | None"
    frames: tuple[Frame, ...]
    keeps_text: bool  # whether this or an outer array has unique items
    is_watched: bool
    item_start: int = 0  # in the cursor's text

    def holding(self, frames: Iterable[Frame], item_start: int | None = None) -> "Level":
        start = self.item_start if item_start is None else item_start
        return Level(self.outer, tuple(dict.fromkeys(frames)), self.keeps_text, self.is_watched, start)

    @property
    def is_array(self) -> bool:
        return isinstance(self.frames[0], InArray)


class Cursor(NamedTuple):
    level: Level
    phase: Phase
    reading: tuple[tuple[Any, Regex], ...] = ()
    """What may follow in a key or a scalar: in a key for each frame, and in a scalar for each (value, shape)."""
    text: str = ""  # without whitespace: of the outermost array of unique items, or else of this key or number
    mark: int = 0  # where this key or scalar starts in it
    pending: bytes = b""  # an unfinished character

    @property
    def in_quotes(self) -> bool:
        return self.phase is Phase.KEY or self.phase is Phase.STRING


class Reader:
    """Each method gives the next cursor, or None if the text cannot go on that way."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes

    def start(self, value: int = 0) -> Cursor:
        whole = InArray(-1, ArrayShape(((Item(value, ()),),), 1, 1, (), False), (), begun=1, awaits=value)
        return Cursor(Level(None, (whole,), False, value in self._shapes.watched), Phase.BEFORE_VALUE)

    def feed(self, cursor: Cursor, data: bytes) -> Cursor | None:
        data = cursor.pending + data
        try:
            characters, used = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return None
        moved: Cursor | None = cursor._replace(pending=b"") if cursor.pending else cursor
        for char in characters:
            if moved is None:
                break
            moved = self.step(moved, char)
        return moved._replace(pending=data[used:]) if moved and used < len(data) else moved

    def step(self, cursor: Cursor, char: str) -> Cursor | None:
        level, phase = cursor.level, cursor.phase
        if phase is Phase.BARE and char in _ENDS_BARE:
            ended = self._end_scalar(cursor)
            return ended and self.step(ended, char)
        if cursor.reading:
            return self._read(cursor, char)
        if char in WHITESPACE:
            return cursor
        text = cursor.text + char if level.keeps_text else ""
        if char in "]}" and (phase is Phase.OPENED or phase is Phase.AFTER_VALUE):
            if level.outer is None or level.is_array != (char == "]"):
                return None
            return self._end_value(level.outer, {frame.owner for frame in level.frames if frame.may_close}, text)
        if phase is Phase.AFTER_VALUE:
            if char != "," or level.outer is None:
                return None
            return self._next_item(level, text) if level.is_array else Cursor(level, Phase.BEFORE_KEY, (), text)
        if phase is Phase.BEFORE_COLON:
            return Cursor(level, Phase.BEFORE_VALUE, (), text) if char == ":" else None
        if phase is Phase.BEFORE_VALUE:
            return self._begin_value(cursor, char)
        if level.is_array:
            first = self._next_item(level, cursor.text)
            return first and self._begin_value(first, char)
        return self._read(self.at_key(cursor), char)

    def at_key(self, cursor: Cursor) -> Cursor:
        """Before the opening quote of the next key."""
        frames = cursor.level.frames
        keys = tuple(key for frame in frames if isinstance(frame, InObject) for key in frame.next_keys())
        return Cursor(cursor.level, Phase.KEY, keys, cursor.text, len(cursor.text))

    def _next_item(self, level: Level, text: str) -> Cursor | None:
        frames = [item for frame in level.frames if isinstance(frame, InArray) for item in frame.next_items()]
        return Cursor(level.holding(frames, len(text)), Phase.BEFORE_VALUE, (), text) if frames else None

    def _begin_value(self, cursor: Cursor, char: str) -> Cursor | None:
        level, values = cursor.level, dict.fromkeys(frame.awaits for frame in cursor.level.frames)
        shapes = [(value, shape) for value in values for shape in self._shapes.of_value[value]]
        if char not in "[{":
            scalars = tuple(((value, shape), shape.spelling) for value, shape in shapes if isinstance(shape, Scalar))
            phase = Phase.STRING if char == '"' else Phase.BARE
            return self._read(Cursor(level, phase, scalars, cursor.text, len(cursor.text)), char)
        kind = ArrayShape if char == "[" else ObjectShape
        frames = tuple(opened(v, shape) for v, shape in shapes if not isinstance(shape, Scalar) and type(shape) is kind)
        keeps_text = level.keeps_text or any(isinstance(frame, InArray) and frame.shape.unique for frame in frames)
        is_watched = level.is_watched or any(frame.owner in self._shapes.watched for frame in frames)
        inner = Level(level, frames, keeps_text, is_watched)
        return Cursor(inner, Phase.OPENED, (), cursor.text + char if keeps_text else "") if frames else None

    def _read(self, cursor: Cursor, char: str) -> Cursor | None:
        level, phase = cursor.level, cursor.phase
        reading = tuple([(tag, rest) for tag, regex in cursor.reading if (rest := regex.after(char)) is not NOTHING])
        if not reading:
            return None
        text = cursor.text + char if level.keeps_text or phase is not Phase.STRING else ""
        cursor = Cursor(level, phase, reading, text, cursor.mark)
        if char != '"' or not any(regex.is_complete for _, regex in reading):
            return cursor
        if phase is Phase.STRING:
            return self._end_scalar(cursor)
        frames = [frame.with_key(text[cursor.mark :]) for frame, regex in reading if regex.is_complete]
        return Cursor(level.holding(frames), Phase.BEFORE_COLON, (), text if level.keeps_text else "")

    def _end_scalar(self, cursor: Cursor) -> Cursor | None:
        fitting = {
            value
            for (value, shape), regex in cursor.reading
            if regex.is_complete and (shape.multiples is None or shape.multiples.holds(cursor.text[cursor.mark :]))
        }
        return self._end_value(cursor.level, fitting, cursor.text)

    def _end_value(self, level: Level, values: set[int], text: str) -> Cursor | None:
        """`values` are those that the text just read is an instance of."""
        frames = [
            frame.with_item(text[level.item_start :]) if isinstance(frame, InArray) else frame
            for frame in level.frames
            if frame.awaits in values
        ]
        if not any(frames):
            return None
        return Cursor(level.holding(filter(None, frames)), Phase.AFTER_VALUE, (), text if level.keeps_text else "")
