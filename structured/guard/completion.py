"""Finds a shortest completion: text that takes a parser state to the end of a valid instance.

A token is safe if some completion follows it, and the completion's length is what a token budget must keep in reserve.
"""

import functools
import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from surefoot.structured.guard import utf8
from surefoot.structured.guard.containers import NO_NODE, ArrayState, ContainerState, ObjectState, open_container
from surefoot.structured.guard.parser import ParserPhase, ParserState, ShapeParser, StackLevel
from surefoot.structured.json_schema.shapes import ScalarShape, Shape, ShapeGraph
from surefoot.structured.regex.char_ranges import clip, sample_chars
from surefoot.structured.regex.regex import NOTHING, Regex, complement, intersection, literal, union

_MAX_DUPLICATES_TRIED = 1000
_CHARS_PER_TRANSITION = 64
_CHARS_BETWEEN_LEXEMES = '"0123456789-tfn[]{},:'  # punctuation, and whatever starts a key or a value


class _Completion(NamedTuple):
    """A candidate completion. The fields are in such an order that the better of two compares as the smaller."""

    has_duplicate: bool  # it makes an unfinished item equal to an earlier one in an array of unique items
    length: int
    text: str


_BestByNode = dict[int, _Completion]
"""For each node that an unfinished value may be an instance of, the best completion up to the end of that value."""


class CompletionFinder:
    """Completes the current lexeme by its regex, and everything that has not begun with the graph's `instances`."""

    def __init__(self, graph: ShapeGraph) -> None:
        self.parser = ShapeParser(graph)
        self._instances = graph.instances
        self._closing_text = functools.lru_cache(1024)(self._compute_closing_text)

    def clear_cache(self) -> None:
        """Must be called whenever the graph's `instances` change."""
        self._closing_text.cache_clear()

    def shortest_instance(self, shape: Shape) -> str | None:
        if isinstance(shape, ScalarShape):
            return _complete_scalar(shape, "", shape.regex)
        container = open_container(NO_NODE, shape)
        closing = self._closing_text(container)
        if closing is None:
            return None
        return ("[" if isinstance(container, ArrayState) else "{") + closing

    def shortest_completion(self, state: ParserState) -> bytes | None:
        """A shortest completion in UTF-8, or None if none is found. The state may be in the middle of a character."""
        if not state.partial_char:
            return next((text.encode() for text in self.completions(state)), None)
        if not state.in_quotes:
            return None
        for char in _chars_with_partial_prefix(state):
            rest_of_char = char.encode()[len(state.partial_char) :]
            next_state = self.parser.consume_bytes(state, rest_of_char)
            completion = None if next_state is None else self.shortest_completion(next_state)
            if completion is not None:
                return rest_of_char + completion
        return None

    def completions(self, start: ParserState) -> Iterator[str]:
        """Valid completions, shortest first.

        After the best candidate come those that deviate from it at one character, then those that deviate from these,
        and so on. That is how the search gets past a candidate that would duplicate an item.
        """
        best = self._best_candidate(start)
        if best is None:
            return
        tiebreak = count()
        queue = [(best.length, next(tiebreak), "", start, best)]
        num_duplicates = 0
        while queue and num_duplicates < _MAX_DUPLICATES_TRIED:
            _, _, prefix, state, candidate = heapq.heappop(queue)
            if candidate.has_duplicate:
                num_duplicates += 1
            else:
                yield prefix + candidate.text
            for deviation, next_state in self._deviations(state, candidate.text):
                best = self._best_candidate(next_state)
                if best is not None:
                    longer = prefix + deviation
                    heapq.heappush(queue, (len(longer) + best.length, next(tiebreak), longer, next_state, best))

    def _deviations(self, state: ParserState, text: str) -> Iterator[tuple[str, ParserState]]:
        """Each way to follow `text` for a while and then write another character, with the state that results."""
        for index, char in enumerate((*text, "")):
            for other in _chars_to_try(state):
                deviated = None if other == char else self.parser.consume_char(state, other)
                if deviated is not None:
                    yield text[:index] + other, deviated
            next_state = self.parser.consume_char(state, char) if char else None
            if next_state is None:
                return  # the text ends here, or a duplicate item does and no later change would help
            state = next_state

    def _best_candidate(self, state: ParserState) -> _Completion | None:
        """Completes the innermost unfinished value, and then closes each level of the stack around it."""
        if state.phase is ParserPhase.BEFORE_KEY:
            state = self.parser.begin_key(state)
        phase = state.phase
        top = state.level
        level: StackLevel | None  # the one that holds the value which `best` completes
        best: _BestByNode = {}

        if phase is ParserPhase.IN_KEY:
            best = self._complete_from_key(state)
            level = top.parent
        elif state.candidates:
            lexeme = state.text[state.lexeme_start :]
            for (node, shape), rest in state.candidates:
                _keep_better(best, node, _complete_scalar(shape, lexeme, rest))
            level = top
        elif phase is ParserPhase.BEFORE_VALUE or phase is ParserPhase.BEFORE_COLON:
            colon = ":" if phase is ParserPhase.BEFORE_COLON else ""
            for container in top.containers:
                if instances := self._instances[container.child_node]:
                    _keep_better(best, container.child_node, colon + instances[0])
            level = top
        elif top.parent is None:  # the reply is complete
            return _Completion(False, 0, "")
        else:
            for container in top.containers:
                _keep_better(best, container.node, self._closing_text(container))
            level = top.parent

        while level is not None and level.parent is not None:
            best = self._close_level(level, best, state.text)
            level = level.parent
        return min(best.values(), default=None)

    def _complete_from_key(self, state: ParserState) -> _BestByNode:
        """Completes the object whose key is being written."""
        best: _BestByNode = {}
        key_so_far = state.text[state.lexeme_start :]
        for container, rest in state.candidates:
            rest_of_key = rest.shortest_match
            instances = self._instances[container.child_node]
            if rest_of_key is not None and instances:
                closing = self._closing_text(container.after_key(key_so_far + rest_of_key))
                if closing is not None:
                    _keep_better(best, container.node, f"{rest_of_key}:{instances[0]}{closing}")
        return best

    def _close_level(self, level: StackLevel, inner: _BestByNode, text_so_far: str) -> _BestByNode:
        """Extends `inner`, the completions of a level's latest value, to the level's closing bracket."""
        best: _BestByNode = {}
        for container in level.containers:
            completion = inner.get(container.child_node)
            if completion is None:
                continue
            has_duplicate = completion.has_duplicate
            if isinstance(container, ArrayState) and container.shape.unique_items:
                after_item = container.after_item((text_so_far + completion.text)[level.item_start :])
                if after_item is None:
                    has_duplicate = True
                else:
                    container = after_item
            closing = self._closing_text(container)
            if closing is not None:
                _keep_better(best, container.node, completion.text + closing, has_duplicate)
        return best

    def _compute_closing_text(self, container: ContainerState) -> str | None:
        """A shortest text from the end of a container's latest value up to and including its closing bracket."""
        if isinstance(container, ArrayState):
            parts = self._remaining_items(container)
            bracket = "]"
        else:
            parts = self._remaining_members(container)
            bracket = "}"
        if parts is None:
            return None
        comma = "," if parts and container.num_started else ""
        return comma + ",".join(parts) + bracket

    def _remaining_items(self, start: ArrayState) -> list[str] | None:
        """The shortest items after which the array may close, by Dijkstra's search over its counts."""
        tiebreak = count()
        visited = set()
        queue: list[tuple[int, int, ArrayState, list[str]]] = [(0, next(tiebreak), start, [])]
        while queue:
            length, _, array, items = heapq.heappop(queue)
            if array.may_close:
                return items
            counts = array.num_started, array.contains_counts
            if counts in visited:
                continue
            visited.add(counts)
            for in_item in array.next_items():
                for item in self._instances[in_item.child_node]:
                    after_item = in_item.after_item(item)
                    if after_item is not None:  # the first instance that is not a duplicate
                        heapq.heappush(queue, (length + len(item) + 1, next(tiebreak), after_item, [*items, item]))
                        break
        return None

    def _remaining_members(self, state: ObjectState) -> list[str] | None:
        """The required members that are missing, and then the shortest others until there are `min_properties`."""
        shape = state.shape
        members: dict[int, str] = {}  # by their place in the order; additional ones come after all named ones
        for index in state.missing_required:
            member = self._shortest_member(shape.named[index].key, shape.named[index].node)
            if member is None:
                return None
            members[index] = member

        used_keys = state.additional_keys
        while state.num_started + len(members) < shape.min_properties:
            options = [(index, shape.named[index]) for index in state.unused_named if index not in members]
            for prop in shape.additional:
                options.append((len(shape.named) + len(members), prop._replace(key=_unused_key(prop.key, used_keys))))
            choices = []
            for index, prop in options:
                member = self._shortest_member(prop.key, prop.node)
                if member is not None:
                    choices.append((len(member), index, member, prop.key.shortest_match or ""))
            if not choices:
                return None
            _, index, member, key_text = min(choices)
            members[index] = member
            used_keys |= {key_text}

        if shape.max_properties is not None and state.num_started + len(members) > shape.max_properties:
            return None
        return [members[index] for index in sorted(members)]

    def _shortest_member(self, key: Regex, node: int) -> str | None:
        """A shortest `"key":value`."""
        if key.shortest_match and self._instances[node]:
            return f"{key.shortest_match}:{self._instances[node][0]}"
        return None


def _keep_better(best: _BestByNode, node: int, text: str | None, has_duplicate: bool = False) -> None:
    if text is not None and (node not in best or (has_duplicate, len(text), text) < best[node]):
        best[node] = _Completion(has_duplicate, len(text), text)


def _unused_key(keys: Regex, used: frozenset[str]) -> Regex:
    """A literal for a short key that `keys` matches and that is not in `used`, or `NOTHING`.

    Every reply goes down the same list of short keys, so that the searches for them are cached.
    """
    skipped: tuple[Regex, ...] = ()
    key = _shortest_key_except(keys, skipped)
    while key.shortest_match in used:
        skipped += (key,)
        key = _shortest_key_except(keys, skipped)
    return key


@functools.lru_cache(4096)
def _shortest_key_except(keys: Regex, skipped: tuple[Regex, ...]) -> Regex:
    key = intersection(keys, complement(union(*skipped))).shortest_match
    return NOTHING if key is None else literal(key)


def _complete_scalar(shape: ScalarShape, prefix: str, rest: Regex) -> str | None:
    return rest.shortest_match if shape.multiples is None else shape.multiples.shortest_completion(prefix, rest)


def _chars_to_try(state: ParserState) -> list[str]:
    """A sample of the characters that might come next."""
    if not state.candidates:
        return list(_CHARS_BETWEEN_LEXEMES)
    chars = [
        char
        for _, rest in state.candidates
        for ranges in rest.transitions.values()
        for char in sample_chars(ranges, _CHARS_PER_TRANSITION)
    ]
    if not state.in_quotes:
        chars += "]},"
    return list(dict.fromkeys(chars))


def _chars_with_partial_prefix(state: ParserState) -> Iterator[str]:
    """A sample of the characters that may come next and whose UTF-8 starts with the state's `partial_char`."""
    low, high = utf8.code_point_range(state.partial_char)
    for _, rest in state.candidates:
        for ranges in rest.transitions.values():
            yield from sample_chars(clip(ranges, low, high))
