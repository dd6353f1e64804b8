"""Finds a shortest completion: text that takes a parser state to the end of a valid instance.

A token is safe if some completion follows it, and the completion's length is what a token budget must keep in reserve.
"""

import functools
import heapq
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from surefoot.structured.guard import utf8
from surefoot.structured.guard.closing import ContainerCloser
from surefoot.structured.guard.containers import NO_NODE, ArrayState, ObjectState, equality_key
from surefoot.structured.guard.keys import indices
from surefoot.structured.guard.matches import short_matches
from surefoot.structured.guard.parser import ShapeParser
from surefoot.structured.guard.state import ParserPhase, ParserState, StackLevel
from surefoot.structured.json_schema.shapes import ScalarShape, Shape, ShapeGraph
from surefoot.structured.quotes.span_regex import SpanRegex
from surefoot.structured.regex.char_ranges import clip, sample_chars
from surefoot.structured.regex.multiples import Multiples
from surefoot.structured.regex.regex import Regex
from surefoot.structured.work_limit import checkpoint

_MAX_DUPLICATES_TRIED = 1000
_SPELLINGS_PER_ITEM = 4  # a number has several, such as 1, 1.0 and 1e0
_CACHED_NUMBERS = 512
_CHARS_PER_TRANSITION = 64
_CHARS_BETWEEN_LEXEMES = '"0123456789-tfn[]{},:'  # punctuation, and whatever starts a key or a value


class _Completion(NamedTuple):
    """A candidate completion. The fields are in such an order that the better of two compares as the smaller."""

    has_duplicate: bool  # it makes an unfinished item equal to another one in an array of unique items
    length: int
    text: str


_BestByNode = dict[int, _Completion]
"""For each node that an unfinished value may be an instance of, the best completion up to the end of that value."""


class CompletionFinder:
    """Completes the current lexeme by its regex, and everything that has not begun with the graph's `instances`.

    With `item_only`, a completion stops at the end of the outermost unique item. That shows that the item can differ
    from the earlier ones, without writing the rest of the reply.
    """

    def __init__(self, graph: ShapeGraph) -> None:
        self.parser = ShapeParser(graph)
        self.closer = ContainerCloser(graph)
        self._graph = graph
        self._instances = graph.instances
        self._complete_multiple = functools.lru_cache(_CACHED_NUMBERS)(Multiples.shortest_completion)

    def clear_cache(self) -> None:
        """Must be called whenever the graph's `instances` change."""
        self.closer.clear_cache()

    def shortest_instance(self, shape: Shape) -> str | None:
        if isinstance(shape, ScalarShape):
            return self.complete_scalar(shape.multiples, "", shape.regex)
        container = self.parser.open_container(NO_NODE, shape)
        closing = self.closer.closing_text(container)
        if closing is None:
            return None
        return ("[" if isinstance(container, ArrayState) else "{") + closing

    def complete_scalar(self, multiples: Multiples | None, prefix: str, rest: Regex) -> str | None:
        """A shortest text that ends the scalar which starts with `prefix`."""
        return rest.shortest_match if multiples is None else self._complete_multiple(multiples, prefix, rest)

    def shortest_completion(self, state: ParserState) -> bytes | None:
        """A shortest completion in UTF-8, or None if none is found. The state may be in the middle of a character."""
        if not state.partial_char:
            return next((text.encode() for text in self._search(state, item_only=False)), None)
        for rest_of_char, next_state in self.whole_chars(state):
            completion = self.shortest_completion(next_state)
            if completion is not None:
                return rest_of_char + completion
        return None

    def whole_chars(self, state: ParserState) -> Iterator[tuple[bytes, ParserState]]:
        """A sample of the ways to finish the state's `partial_char`, each with the state that results."""
        low, high = utf8.code_point_range(state.partial_char)
        chars = [char for char in _next_chars_of_named_keys(state) if low <= ord(char) <= high]
        samples = [iter(chars)]
        for _, rest in state.candidates:
            if isinstance(rest, SpanRegex):
                samples.append(iter(rest.next_chars(state.partial_char)))
            else:
                samples += (sample_chars(clip(ranges, low, high)) for ranges in rest.transitions.values())
        for sample in samples:
            for char in sample:
                rest_of_char = char.encode()[len(state.partial_char) :]
                next_state = self.parser.consume_bytes(state, rest_of_char)
                if next_state is not None:
                    yield rest_of_char, next_state

    def completions(self, start: ParserState) -> Iterator[str]:
        """Valid completions, shortest first."""
        if start.level.parent is None and start.phase is ParserPhase.BEFORE_VALUE:
            shapes = self._graph.nodes[start.level.containers[0].child_node]
            regexes = [shape.regex for shape in shapes if isinstance(shape, ScalarShape) and not shape.multiples]
            if len(regexes) == len(shapes):
                return iter(heapq.merge(*map(short_matches, regexes), key=len))
        return self._search(start, item_only=False)

    def can_differ(self, state: ParserState, is_quick: bool = False) -> bool:
        """Whether the unfinished unique items can differ from the earlier ones. If `is_quick`, one way is tried."""
        if not is_quick:
            return next(self._search(state, item_only=True), None) is not None
        best = self._best_candidate(state, item_only=True, avoids_duplicates=False)
        return best is not None and not best.has_duplicate

    def _search(self, start: ParserState, item_only: bool) -> Iterator[str]:
        """Valid completions, shortest first.

        After the best candidate come those that deviate from it at one character, then those that deviate from these,
        and so on. That is how the search gets past a candidate that would duplicate an item.
        """
        best = self._best_candidate(start, item_only)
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
                best = self._best_candidate(next_state, item_only)
                if best is None:
                    continue
                longer = prefix + deviation
                if item_only and not best.has_duplicate:  # any will do
                    yield longer + best.text
                heapq.heappush(queue, (len(longer) + best.length, next(tiebreak), longer, next_state, best))

    def _deviations(self, state: ParserState, text: str) -> Iterator[tuple[str, ParserState]]:
        """Each way to follow `text` for a while and then write another character, with the state that results."""
        for index, char in enumerate((*text, "")):
            checkpoint()
            for other in _chars_to_try(state):
                deviated = None if other == char else self.parser.consume_text(state, other)
                if deviated is not None:
                    yield text[:index] + other, deviated
            next_state = self.parser.consume_text(state, char) if char else None
            if next_state is None:
                return  # the text ends here, or a duplicate item does and no later change would help
            state = next_state

    def _best_candidate(
        self, state: ParserState, item_only: bool, avoids_duplicates: bool = True
    ) -> _Completion | None:
        """Completes the innermost unfinished value, and then closes each level of the stack around it."""
        checkpoint()
        phase = state.phase
        top = state.level
        level: StackLevel | None = top  # the one that holds the value which `best` completes
        best: _BestByNode = {}
        if item_only and not top.must_differ and phase is ParserPhase.AFTER_VALUE:
            return _Completion(False, 0, "")

        if phase is ParserPhase.IN_KEY or phase is ParserPhase.BEFORE_KEY:
            best = self._complete_from_key(state)
            level = top.parent
        elif phase is not ParserPhase.AFTER_VALUE and phase is not ParserPhase.AFTER_OPENING_BRACKET:
            best = self._complete_value(state, avoids_duplicates)
        elif top.parent is None or (item_only and not top.parent.must_differ):
            return _Completion(False, 0, "")
        else:
            for container in top.containers:
                _keep_better(best, container.node, self.closer.closing_text(container))
            level = top.parent

        while level is not None and level.parent is not None and (level.must_differ or not item_only):
            best = self._close_level(level, best, state.text, is_last=item_only and not level.parent.must_differ)
            level = level.parent
        return min(best.values(), default=None)

    def _complete_value(self, state: ParserState, avoids_duplicates: bool) -> _BestByNode:
        """Completes the scalar that is being written, or the value that is due."""
        best: _BestByNode = {}
        level = state.level
        # A scalar that is itself a unique item is found by its regex alone, which is far quicker than `_search`.
        is_unique = avoids_duplicates and level.is_array and all(array.seen_items for array in level.arrays)
        candidates = state.candidates
        lexeme = state.lexeme if candidates else ""
        if not candidates:
            colon = ":" if state.phase is ParserPhase.BEFORE_COLON else ""
            for node in {container.child_node: None for container in level.containers}:
                scalars = self.parser.scalars_of(node)
                if is_unique and len(scalars) == len(self._graph.nodes[node]):
                    candidates += scalars
                elif self._instances[node]:
                    _keep_better(best, node, colon + self._instances[node][0])
        for (node, multiples), rest in candidates:
            if is_unique and multiples is None:
                _keep_better(best, node, complete_unseen(level.arrays[0], lexeme, rest))
            else:
                _keep_better(best, node, self.complete_scalar(multiples, lexeme, rest))
        return best

    def _complete_from_key(self, state: ParserState) -> _BestByNode:
        """Completes the object whose key is being written, or is due."""
        num_written = len(state.lexeme) if state.phase is ParserPhase.IN_KEY else 0
        if not num_written:
            state = self.parser.begin_key(state)
        prefix = state.lexeme
        options = [option for owner in state.level.objects for option in self._named_options(owner, prefix)]
        for (owner, keys), rest in state.candidates:
            key = next(keys.unused(prefix, rest, owner.additional_keys), None)
            if key is not None and self._instances[keys.node]:
                options.append((f"{key}:{self._instances[keys.node][0]}", owner.after_additional(key, keys.node)))
        best: _BestByNode = {}
        for member, after_member in options:
            closing = self.closer.closing_text(after_member)
            if closing is not None:
                _keep_better(best, after_member.node, member[num_written:] + closing)
        return best

    def _named_options(self, owner: ObjectState, prefix: str) -> Iterator[tuple[str, ObjectState]]:
        """The named members that start with `prefix` and may be the best to write, each with the state after it."""
        bits = owner.keys.with_prefix(prefix) & owner.next_named
        if not bits:
            return
        members = self.closer.members(owner.keys)
        required = bits & owner.keys.required_bits
        shape = owner.keys.shape
        optional = (index for index in members if (bits ^ required) >> index & 1)
        # One required key is as good as another. The shortest optional one is the best, unless it skips too many.
        do_skips_matter = shape.is_ordered and shape.min_properties > owner.num_started + 1
        for index in (*islice(indices(required), 1), *islice(optional, None if do_skips_matter else 1)):
            if index in members:
                yield members[index], owner.after_named(index)

    def _close_level(self, level: StackLevel, inner: _BestByNode, text_so_far: str, is_last: bool) -> _BestByNode:
        """Extends `inner`, the completions of a level's latest value, to the level's closing bracket.

        If `is_last`, they are only checked for duplicates.
        """
        best: _BestByNode = {}
        for container in level.containers:
            checkpoint()
            completion = inner.get(container.child_node)
            if completion is None:
                continue
            has_duplicate = completion.has_duplicate
            closing = None
            if isinstance(container, ArrayState) and container.shape.unique_items:
                item = text_so_far[level.item_start :] + completion.text
                if equality_key(item) in container.seen_items:
                    has_duplicate = True
                elif not is_last and not container.may_close:
                    closing = self.closer.closing_text(container.after_item(item) or container)
                    has_duplicate |= closing is None  # the item has taken a value that a later one needs
            if closing is None:
                closing = "" if is_last else self.closer.closing_text(container)
            if closing is not None:
                _keep_better(best, container.node, completion.text + closing, has_duplicate)
        return best


def complete_unseen(array: ArrayState, prefix: str, rest: Regex) -> str | None:
    """A shortest text that ends the scalar which starts with `prefix`, and makes it a new item of the array."""
    seen = array.seen_items
    endings = islice(short_matches(rest), _MAX_DUPLICATES_TRIED + _SPELLINGS_PER_ITEM * len(seen))
    return next((ending for ending in endings if equality_key(prefix + ending) not in seen), None)


def _keep_better(best: _BestByNode, node: int, text: str | None, has_duplicate: bool = False) -> None:
    if text is not None and (node not in best or (has_duplicate, len(text), text) < best[node]):
        best[node] = _Completion(has_duplicate, len(text), text)


def _chars_to_try(state: ParserState) -> list[str]:
    """A sample of the characters that might come next."""
    if not state.candidates and not state.in_quotes:
        return list(_CHARS_BETWEEN_LEXEMES)
    chars = _next_chars_of_named_keys(state)
    for _, rest in state.candidates:
        for ranges in rest.transitions.values():
            chars += sample_chars(ranges, _CHARS_PER_TRANSITION)
    if not state.in_quotes:
        chars += "]},"
    return list(dict.fromkeys(chars))


def _next_chars_of_named_keys(state: ParserState) -> list[str]:
    if state.phase is not ParserPhase.IN_KEY:
        return []
    prefix = state.lexeme
    return [
        owner.keys.texts[index][len(prefix)]
        for owner in state.level.objects
        for index in indices(owner.keys.with_prefix(prefix) & owner.next_named)
    ]
