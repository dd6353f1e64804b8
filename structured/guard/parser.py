"""An incremental parser of JSON text against a shape graph. Unlike the grammar, it enforces all that the shapes say.

A value may have several possible shapes, but its brackets nest the same way in all of them. So the parser keeps one
stack, with a level for each open bracket, and each level holds a state for every shape that is still possible.
Whitespace is skipped, since the grammar bounds it.
"""

import codecs
import functools
import re
from collections.abc import Sequence
from typing import Any

from surefoot.structured.guard.containers import NO_NODE, ArrayState, ContainerState, ObjectState
from surefoot.structured.guard.keys import KeyTable
from surefoot.structured.guard.matches import without_dead_alternatives
from surefoot.structured.guard.state import ParserPhase, ParserState, StackLevel, Traits
from surefoot.structured.json_schema.shapes import (
    ROOT_NODE,
    ArrayShape,
    ItemOption,
    ObjectShape,
    ScalarShape,
    ShapeGraph,
)
from surefoot.structured.quotes.span_regex import SpanRegex
from surefoot.structured.regex.json_text import WHITESPACE
from surefoot.structured.regex.regex import NOTHING, Regex
from surefoot.structured.work_limit import checkpoint

_ENDS_UNQUOTED = WHITESPACE + ",]}"
_STRING_BODY = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
_CACHED_LEVELS = 1024
_MAX_CACHED_KEYS = 32

_Candidates = tuple[tuple[Any, Regex], ...]


class ShapeParser:
    """The transitions between parser states. A transition returns None if the text cannot continue that way."""

    def __init__(self, graph: ShapeGraph) -> None:
        self._graph = graph
        # Equal levels are one object, so a state that recurs, in this reply or another, is found in the caches.
        self._shared_level = functools.lru_cache(_CACHED_LEVELS)(StackLevel)
        # These have at most one entry for each shape or node of the graph.
        self.key_table = functools.cache(KeyTable)
        self.scalars_of = functools.cache(self._compute_scalars)
        self._traits_of = functools.cache(self._compute_traits)
        self._opened = functools.lru_cache(_CACHED_LEVELS)(self._compute_opened)

    def start(self, node: int = ROOT_NODE) -> ParserState:
        """The state before an instance of the node."""
        positions = ((ItemOption(node, ()),),)
        one_item = ArrayShape(positions, min_items=1, max_items=1, contains_bounds=(), unique_items=False)
        bottom = ArrayState(NO_NODE, one_item, contains_counts=(), num_started=1, child_node=node)
        has_multiples = self._has_multiples(node)
        has_quotes = node in self._graph.quote_nodes
        traits = Traits(
            is_guarded=has_multiples or has_quotes or self._graph.lacks_structure,
            is_ambiguous=self._graph.lacks_structure,
            has_multiples=has_multiples,
            has_quotes=has_quotes,
        )
        return ParserState(StackLevel(None, (bottom,), traits), ParserPhase.BEFORE_VALUE)

    def expects_quote(self, level: StackLevel) -> bool:
        """Whether the level's latest value may be a quote, where the grammar admits strings that the shapes do not."""
        quote_nodes = self._graph.quote_nodes
        return level.traits.has_quotes and any(container.child_node in quote_nodes for container in level.containers)

    def open_container(self, node: int, shape: ArrayShape | ObjectShape) -> ContainerState:
        """The container's state just after its opening bracket."""
        if isinstance(shape, ArrayShape):
            return ArrayState(node, shape, contains_counts=(0,) * len(shape.contains_bounds))
        return ObjectState(node, self.key_table(shape))

    def consume_bytes(self, state: ParserState, data: bytes) -> ParserState | None:
        """Consumes UTF-8, which may start and end in the middle of a character."""
        if state.partial_char:
            data = state.partial_char + data
            state = state._replace(partial_char=b"")
        try:
            text, num_decoded = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return None
        next_state = self.consume_text(state, text)
        if next_state is None or num_decoded == len(data):
            return next_state
        return next_state._replace(partial_char=data[num_decoded:]) if next_state.in_quotes else None

    def consume_text(self, start: ParserState, text: str) -> ParserState | None:
        state: ParserState | None = start
        position = 0
        while state is not None and position < len(text):
            if not state.in_quotes:
                state = self._consume_outside_quotes(state, text[position])
                position += 1
                continue
            body = _STRING_BODY.match(text, position + state.after_backslash)
            end = body.end() if body else position
            if end == len(text) or text[end] != '"':
                return self._continue_lexeme(state, text[position:], after_backslash=end < len(text))
            state = self._end_quoted(state, text[position : end + 1])
            position = end + 1
        return state

    def begin_key(self, state: ParserState) -> ParserState:
        """The state after the next key's opening quote."""
        candidates = tuple(
            [((owner, keys), keys.rest) for owner in state.level.objects for keys in owner.next_additional]
        )
        return ParserState(state.level, ParserPhase.IN_KEY, candidates, state.text + '"', len(state.text))

    def _consume_outside_quotes(self, state: ParserState, char: str) -> ParserState | None:
        level = state.level
        phase = state.phase
        if phase is ParserPhase.IN_UNQUOTED:
            if char not in _ENDS_UNQUOTED:
                return self._continue_lexeme(state, char)
            ended = self._end_scalar(state, state.candidates, state.text)
            return ended and self._consume_outside_quotes(ended, char)
        if char in WHITESPACE:
            return state

        text = state.text + char if level.traits.keeps_text else ""
        if char in "]}" and (phase is ParserPhase.AFTER_VALUE or phase is ParserPhase.AFTER_OPENING_BRACKET):
            if level.parent is None or level.is_array != (char == "]"):
                return None
            nodes = [container.node for container in level.containers if container.may_close]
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
        return self.begin_key(state) if char == '"' else None

    def _with_containers(self, level: StackLevel, containers: Sequence[ContainerState], item_start: int) -> StackLevel:
        distinct = tuple(containers if len(containers) == 1 else dict.fromkeys(containers))
        first = distinct[0]
        if level.may_recur and (isinstance(first, ArrayState) or len(first.additional_keys) <= _MAX_CACHED_KEYS):
            return self._shared_level(level.parent, distinct, level.traits)
        must_differ = level.must_differ or any(isinstance(each, ArrayState) and each.seen_items for each in distinct)
        return StackLevel(level.parent, distinct, level.traits, False, must_differ, item_start)

    def _begin_item(self, level: StackLevel, text: str) -> ParserState | None:
        arrays = [new for old in level.arrays for new in old.next_items()]
        if not arrays:
            return None
        return ParserState(self._with_containers(level, arrays, len(text)), ParserPhase.BEFORE_VALUE, (), text)

    def _begin_value(self, state: ParserState, char: str) -> ParserState | None:
        """Consumes the first character of a value."""
        level = state.level
        nodes = tuple({container.child_node: None for container in level.containers})
        if char not in "[{":
            candidates = tuple([candidate for node in nodes for candidate in self.scalars_of(node)])
            phase = ParserPhase.IN_STRING if char == '"' else ParserPhase.IN_UNQUOTED
            return self._continue_lexeme(ParserState(level, phase, candidates, state.text, len(state.text)), char)

        containers, traits = self._opened(nodes, char, level.traits)
        if not containers:
            return None
        if level.may_recur and not traits.keeps_text:
            return ParserState(self._shared_level(level, containers, traits), ParserPhase.AFTER_OPENING_BRACKET)
        inner = StackLevel(level, containers, traits, may_recur=False, must_differ=level.must_differ)
        return ParserState(inner, ParserPhase.AFTER_OPENING_BRACKET, (), state.text + char if traits.keeps_text else "")

    def _continue_lexeme(self, state: ParserState, chars: str, after_backslash: bool = False) -> ParserState | None:
        """Consumes characters of a key or a scalar that do not end it."""
        level = state.level
        phase = state.phase
        candidates = _derivatives(state.candidates, chars)
        text = state.text + chars if level.traits.keeps_text or phase is not ParserPhase.IN_STRING else ""
        if not candidates and not (phase is ParserPhase.IN_KEY and starts_named_key(level, text[state.lexeme_start :])):
            return None
        return ParserState(level, phase, candidates, text, state.lexeme_start, after_backslash)

    def _end_quoted(self, state: ParserState, chars: str) -> ParserState | None:
        """Consumes the last characters of a key or a string, with its closing quote."""
        level = state.level
        candidates = _derivatives(state.candidates, chars)
        text = state.text + chars
        if state.phase is ParserPhase.IN_STRING:
            return self._end_scalar(state, candidates, text)

        key = text[state.lexeme_start :]
        objects = []
        for owner in level.objects:
            index = owner.keys.index_of.get(key)
            if index is not None and owner.next_named >> index & 1:
                objects.append(owner.after_named(index))
        for (owner, keys), rest in candidates:
            if rest.is_nullable and key not in keys.excluded and key not in owner.additional_keys:
                objects.append(owner.after_additional(key, keys.node))
        if not objects:
            return None
        kept_text = text if level.traits.keeps_text else ""
        return ParserState(self._with_containers(level, objects, 0), ParserPhase.BEFORE_COLON, (), kept_text)

    def _end_scalar(self, state: ParserState, candidates: _Candidates, text: str) -> ParserState | None:
        nodes = [
            node
            for (node, multiples), rest in candidates
            if rest.is_nullable and (multiples is None or multiples.accepts(text[state.lexeme_start :]))
        ]
        return self._end_value(state.level, nodes, text)

    def _end_value(self, level: StackLevel, nodes: list[int], text: str) -> ParserState | None:
        """Ends a value that is an instance of `nodes`, and keeps the containers at `level` that were expecting one."""
        checkpoint()
        containers = [container for container in level.containers if container.child_node in nodes]
        if not level.traits.keeps_text:
            text = ""
        elif level.is_array:
            item = text[level.item_start :]
            ended = (array.after_item(item) for array in level.arrays if array.child_node in nodes)
            containers = [array for array in ended if array is not None]
        if not containers:
            return None
        if text or len(containers) < len(level.containers):
            level = self._with_containers(level, containers, level.item_start)
        return ParserState(level, ParserPhase.AFTER_VALUE, (), text)

    def _compute_scalars(self, node: int) -> _Candidates:
        """The candidates at the start of a scalar that is an instance of the node."""
        shapes = self._graph.nodes[node]
        return tuple(((node, shape.multiples), shape.regex) for shape in shapes if isinstance(shape, ScalarShape))

    def _has_multiples(self, node: int) -> bool:
        return any(multiples is not None for (_, multiples), _ in self.scalars_of(node))

    def _compute_opened(
        self, nodes: tuple[int, ...], bracket: str, outer: Traits
    ) -> tuple[tuple[ContainerState, ...], Traits]:
        """The containers that a bracket opens where an instance of one of `nodes` is due, and their level's traits."""
        shape_class: type[ArrayShape | ObjectShape] = ArrayShape if bracket == "[" else ObjectShape
        shapes = [(node, each) for node in nodes for each in self._graph.nodes[node] if isinstance(each, shape_class)]
        inherited = outer._replace(
            is_guarded=outer.is_guarded or not self._graph.guarded_nodes.isdisjoint(nodes),
            is_ambiguous=outer.is_ambiguous or len(shapes) > 1,
            has_multiples=False,
            has_quotes=False,
        )
        traits = Traits(*map(any, zip(inherited, *(self._traits_of(shape) for _, shape in shapes), strict=True)))
        return tuple(self.open_container(node, shape) for node, shape in shapes), traits

    def _compute_traits(self, shape: ArrayShape | ObjectShape) -> Traits:
        has_multiples = any(map(self._has_multiples, shape.child_nodes))
        has_quotes = not self._graph.quote_nodes.isdisjoint(shape.child_nodes)
        if isinstance(shape, ObjectShape):
            # Skipping named keys may leave too few, and how many additional ones can make up for them is not known.
            may_run_short = shape.is_ordered and shape.guarded_keyword == "minProperties" and bool(shape.additional)
            needs_search = may_run_short and not self.key_table(shape).has_free_keys
            return Traits(needs_search=needs_search, has_multiples=has_multiples, has_quotes=has_quotes)
        # Where unique items are of several kinds, one may take the only value that a later one could have.
        may_run_short = shape.unique_items and shape.min_items > 1 and len(set(shape.child_nodes)) > 1
        return Traits(
            is_ambiguous=any(len(options) > 1 for options in shape.positions),
            needs_search=may_run_short or bool(shape.contains_bounds),
            keeps_text=shape.unique_items,
            has_multiples=has_multiples,
            has_quotes=has_quotes,
        )


def starts_named_key(level: StackLevel, prefix: str) -> bool:
    """Whether a named key that may come next starts with `prefix`."""
    return any(owner.keys.with_prefix(prefix) & owner.next_named for owner in level.objects)


def _derivatives(candidates: _Candidates, chars: str) -> _Candidates:
    """The candidates that are left after these characters."""
    left = []
    for owner, rest in candidates:
        if isinstance(rest, SpanRegex):
            rest = rest.after(chars)
        else:
            for char in chars:
                rest = rest.derivative(char)
                if rest.has_complement:
                    rest = without_dead_alternatives(rest)
        if rest is not NOTHING:
            left.append((owner, rest))
    return tuple(left)
