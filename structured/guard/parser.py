"""An incremental parser of JSON text against a shape graph. Unlike the grammar, it enforces all that the shapes say.

A value may have several possible shapes, but its brackets nest the same way in all of them. So the parser keeps one
stack, with a level for each open bracket, and each level holds a state for every shape that is still possible.
Whitespace is skipped, since the grammar bounds it.
"""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from surefoot.structured.guard.containers import NO_NODE, ArrayState, ContainerState, ObjectState, open_container
from surefoot.structured.json_schema.shapes import (
    ROOT_NODE,
    ArrayShape,
    ItemOption,
    ObjectShape,
    ScalarShape,
    ShapeGraph,
)
from surefoot.structured.regex.json_text import WHITESPACE
from surefoot.structured.regex.regex import NOTHING, Regex

_ENDS_UNQUOTED = WHITESPACE + ",]}"


class ParserPhase(Enum):
    AFTER_OPENING_BRACKET = auto()
    BEFORE_KEY = auto()
    IN_KEY = auto()
    BEFORE_COLON = auto()
    BEFORE_VALUE = auto()
    IN_STRING = auto()
    IN_UNQUOTED = auto()  # a number, true, false or null
    AFTER_VALUE = auto()


@dataclass(frozen=True, eq=False, slots=True)
class StackLevel:
    """One open bracket, as a link of an immutable stack. The bottom level is an array of one item with no brackets."""

    parent: "StackLevel | None"
    containers: tuple[ContainerState, ...]  # one for each way to read the text so far; all arrays or all objects
    keeps_text: bool  # whether this or an enclosing array has unique items, which must be compared
    is_guarded: bool  # whether this or an enclosing container may be one of the graph's `guarded_nodes`
    item_start: int = 0  # where the latest item starts in `ParserState.text`

    def with_containers(self, containers: Iterable[ContainerState], item_start: int | None = None) -> "StackLevel":
        if item_start is None:
            item_start = self.item_start
        return StackLevel(self.parent, tuple(dict.fromkeys(containers)), self.keeps_text, self.is_guarded, item_start)

    @property
    def is_array(self) -> bool:
        return isinstance(self.containers[0], ArrayState)


class ParserState(NamedTuple):
    """Where the parser stands after some text. A lexeme here is a key or a scalar."""

    level: StackLevel  # the top of the stack
    phase: ParserPhase
    candidates: tuple[tuple[Any, Regex], ...] = ()
    """Inside a lexeme, each thing that it may turn out to be, with the regex for the rest of it. For a key that thing
    is an `ObjectState`, and for a scalar it is (node, shape)."""
    text: str = ""
    """The text that may be needed later, without whitespace: that of the outermost array of unique items, or else of
    the current key or number."""
    lexeme_start: int = 0  # in `text`
    partial_char: bytes = b""  # the UTF-8 of an unfinished character

    @property
    def in_quotes(self) -> bool:
        return self.phase is ParserPhase.IN_KEY or self.phase is ParserPhase.IN_STRING


class ShapeParser:
    """The transitions between parser states. A transition returns None if the text cannot continue that way."""

    def __init__(self, graph: ShapeGraph) -> None:
        self._graph = graph

    def start(self, node: int = ROOT_NODE) -> ParserState:
        """The state before an instance of the node."""
        positions = ((ItemOption(node, ()),),)
        one_item = ArrayShape(positions, min_items=1, max_items=1, contains_bounds=(), unique_items=False)
        bottom = ArrayState(NO_NODE, one_item, contains_counts=(), num_started=1, child_node=node)
        level = StackLevel(None, (bottom,), keeps_text=False, is_guarded=node in self._graph.guarded_nodes)
        return ParserState(level, ParserPhase.BEFORE_VALUE)

    def consume_bytes(self, state: ParserState, data: bytes) -> ParserState | None:
        """Consumes UTF-8, which may start and end in the middle of a character."""
        if state.partial_char:
            data = state.partial_char + data
            state = state._replace(partial_char=b"")
        try:
            chars, num_decoded = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return None
        for char in chars:
            next_state = self.consume_char(state, char)
            if next_state is None:
                return None
            state = next_state
        return state._replace(partial_char=data[num_decoded:]) if num_decoded < len(data) else state

    def consume_char(self, state: ParserState, char: str) -> ParserState | None:
        level = state.level
        phase = state.phase
        if phase is ParserPhase.IN_UNQUOTED and char in _ENDS_UNQUOTED:
            ended = self._end_scalar(state)
            return ended and self.consume_char(ended, char)
        if state.candidates:
            return self._continue_lexeme(state, char)
        if char in WHITESPACE:
            return state

        text = state.text + char if level.keeps_text else ""
        if char in "]}" and (phase is ParserPhase.AFTER_OPENING_BRACKET or phase is ParserPhase.AFTER_VALUE):
            if level.parent is None or level.is_array != (char == "]"):
                return None
            nodes = {container.node for container in level.containers if container.may_close}
            return self._end_value(level.parent, nodes, text)
        if phase is ParserPhase.AFTER_VALUE:
            if char != "," or level.parent is None:
                return None
            if level.is_array:
                return self._begin_item(level, text)
            return ParserState(level, ParserPhase.BEFORE_KEY, (), text)
        if phase is ParserPhase.BEFORE_COLON:
            return ParserState(level, ParserPhase.BEFORE_VALUE, (), text) if char == ":" else None
        if phase is ParserPhase.BEFORE_VALUE:
            return self._begin_value(state, char)
        if level.is_array:  # its first item
            before_item = self._begin_item(level, state.text)
            return before_item and self._begin_value(before_item, char)
        return self._continue_lexeme(self.begin_key(state), char)

    def begin_key(self, state: ParserState) -> ParserState:
        """The state in the next key, before its opening quote."""
        candidates = tuple(
            candidate
            for container in state.level.containers
            if isinstance(container, ObjectState)
            for candidate in container.next_keys()
        )
        return ParserState(state.level, ParserPhase.IN_KEY, candidates, state.text, len(state.text))

    def _begin_item(self, level: StackLevel, text: str) -> ParserState | None:
        arrays = [new for old in level.containers if isinstance(old, ArrayState) for new in old.next_items()]
        if not arrays:
            return None
        return ParserState(level.with_containers(arrays, item_start=len(text)), ParserPhase.BEFORE_VALUE, (), text)

    def _begin_value(self, state: ParserState, char: str) -> ParserState | None:
        """Consumes the first character of a value."""
        level = state.level
        nodes = dict.fromkeys(container.child_node for container in level.containers)
        shapes = [(node, shape) for node in nodes for shape in self._graph.nodes[node]]
        if char not in "[{":
            candidates = tuple(((node, shape), shape.regex) for node, shape in shapes if isinstance(shape, ScalarShape))
            phase = ParserPhase.IN_STRING if char == '"' else ParserPhase.IN_UNQUOTED
            return self._continue_lexeme(ParserState(level, phase, candidates, state.text, len(state.text)), char)

        shape_class: type[ArrayShape | ObjectShape] = ArrayShape if char == "[" else ObjectShape
        containers = tuple(open_container(node, shape) for node, shape in shapes if isinstance(shape, shape_class))
        if not containers:
            return None
        keeps_text = level.keeps_text or any(
            isinstance(container, ArrayState) and container.shape.unique_items for container in containers
        )
        is_guarded = level.is_guarded or any(container.node in self._graph.guarded_nodes for container in containers)
        inner = StackLevel(level, containers, keeps_text, is_guarded)
        return ParserState(inner, ParserPhase.AFTER_OPENING_BRACKET, (), state.text + char if keeps_text else "")

    def _continue_lexeme(self, state: ParserState, char: str) -> ParserState | None:
        """Consumes a character of a key or a scalar. A closing quote also ends the lexeme."""
        level = state.level
        phase = state.phase
        candidates = tuple(
            [(owner, rest) for owner, regex in state.candidates if (rest := regex.derivative(char)) is not NOTHING]
        )
        if not candidates:
            return None
        text = state.text + char if level.keeps_text or phase is not ParserPhase.IN_STRING else ""
        state = ParserState(level, phase, candidates, text, state.lexeme_start)
        if char != '"' or not any(rest.is_nullable for _, rest in candidates):
            return state
        if phase is ParserPhase.IN_STRING:
            return self._end_scalar(state)
        key_text = text[state.lexeme_start :]
        objects = [container.after_key(key_text) for container, rest in candidates if rest.is_nullable]
        kept_text = text if level.keeps_text else ""
        return ParserState(level.with_containers(objects), ParserPhase.BEFORE_COLON, (), kept_text)

    def _end_scalar(self, state: ParserState) -> ParserState | None:
        lexeme = state.text[state.lexeme_start :]
        nodes = {
            node
            for (node, shape), rest in state.candidates
            if rest.is_nullable and (shape.multiples is None or shape.multiples.accepts(lexeme))
        }
        return self._end_value(state.level, nodes, state.text)

    def _end_value(self, level: StackLevel, nodes: set[int], text: str) -> ParserState | None:
        """Ends a value that is an instance of `nodes`, and keeps the containers at `level` that were expecting one."""
        ended = [
            container.after_item(text[level.item_start :]) if isinstance(container, ArrayState) else container
            for container in level.containers
            if container.child_node in nodes
        ]
        containers = [container for container in ended if container is not None]
        if not containers:
            return None
        kept_text = text if level.keeps_text else ""
        return ParserState(level.with_containers(containers), ParserPhase.AFTER_VALUE, (), kept_text)
