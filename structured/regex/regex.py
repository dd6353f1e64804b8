"""Regular expressions with intersection and complement, matched by Brzozowski derivatives.

The derivative of a regex by a character is the regex for what may follow that character. So the state of a match is
itself a regex, and the derivatives form a DFA that is built lazily. Equal regexes are interned as one object, so states
compare by identity and each transition is computed once. Automata libraries build every state up front, which is too
slow for a pattern with a length limit in the thousands.
"""

import heapq
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, Literal
from weakref import WeakValueDictionary

from surefoot.structured.regex.cached_property import cached_property
from surefoot.structured.regex.char_ranges import ALPHABET, SURROGATES, Ranges, contains, merge, sample_chars, subtract
from surefoot.structured.work_limit import checkpoint

RegexKind = Literal[
    "char_class", "literal", "concat", "union", "intersection", "complement", "repeat", "rule_ref", "spans"
]

# The search for a shortest match gives up after this many states, plus some for each character that a match must have.
_MAX_SEARCH_STATES = 4000
_SEARCH_STATES_PER_CHAR = 4
# It also gives up once their `transition_cost` is above this for each state that it may visit, as states can be huge.
_SEARCH_COST_PER_STATE = 150


class Regex:
    """A node of a regular expression. Build it with the functions below, which simplify and intern it.

    What `args` holds depends on `kind`:

    - char_class: the ranges of code points.
    - literal: one string.
    - concat, union, intersection: the parts.
    - complement: one part.
    - repeat: one part, the minimum count, and the maximum count (None for no limit).
    - rule_ref: the name of a grammar rule or terminal. A regex that has one is a rule's body, and cannot be matched.
    - spans: nothing. It is a `SpanRegex`, and is never part of another regex.
    """

    def __init__(self, kind: RegexKind, args: tuple[Any, ...]) -> None:
        self.kind = kind
        self.args = args
        self.parts: tuple[Regex, ...] = args
        if kind in ("char_class", "literal", "rule_ref"):
            self.parts = ()
        elif kind == "repeat":
            self.parts = args[:1]

        self.is_classical: bool = kind != "intersection" and kind != "complement"
        """Whether it has no intersection or complement at any depth."""
        self.has_complement: bool = kind == "complement"
        for part in self.parts:
            self.is_classical &= part.is_classical
            self.has_complement |= part.has_complement

        self.min_length = self._compute_min_length()
        """A lower bound on the length of a match. It is 0 exactly if the empty string matches."""
        self._derivatives: dict[str, Regex] = {}
        self._search_was_exhaustive = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.kind, self.args)

    def _compute_min_length(self) -> int:
        lengths = [part.min_length for part in self.parts]
        match self.kind:
            case "literal":
                return len(self.args[0])
            case "concat":
                return sum(lengths)
            case "union":
                return min(lengths, default=1)
            case "intersection":
                return max(lengths)
            case "complement":
                return 1 if lengths[0] == 0 else 0
            case "repeat":
                return int(lengths[0] * self.args[1])
        return 1

    @property
    def is_nullable(self) -> bool:
        """Whether it matches the empty string. As the state of a match: whether the text so far is accepted."""
        return self.min_length == 0

    @property
    def alternatives(self) -> tuple["Regex", ...]:
        """The parts of a union, or else this regex alone."""
        return self.parts if self.kind == "union" else (self,)

    @property
    def is_literal_set(self) -> bool:
        """Whether it is a literal or a union of literals."""
        return all(alternative.kind == "literal" for alternative in self.alternatives)

    def derivative(self, char: str) -> "Regex":
        """The regex for what may follow `char`."""
        if (rest := self._derivatives.get(char)) is None:
            checkpoint()
            rest = self._derivatives[char] = self._compute_derivative(char)
        return rest

    def matches(self, text: str) -> bool:
        state = self
        for char in text:
            state = state.derivative(char)
        return state.is_nullable

    def _leading_parts(self) -> Iterator[tuple[int, "Regex"]]:
        """The parts that can consume the first character, with their indices."""
        for index, part in enumerate(self.parts):
            yield index, part
            if self.kind == "concat" and part.min_length > 0:
                return

    def _compute_derivative(self, char: str) -> "Regex":
        match self.kind:
            case "char_class":
                return EPSILON if contains(self.args, char) else NOTHING
            case "literal":
                return literal(self.args[0][1:]) if self.args[0][:1] == char else NOTHING
            case "concat":
                leading = self._leading_parts()
                return union(*(concat(part.derivative(char), *self.parts[index + 1 :]) for index, part in leading))
            case "union":
                return union(*(part.derivative(char) for part in self.parts))
            case "intersection":
                return intersection(*(part.derivative(char) for part in self.parts))
            case "complement":
                return complement(self.parts[0].derivative(char))
        part, min_count, max_count = self.args
        max_left = None if max_count is None else max_count - 1
        return concat(part.derivative(char), repeat(part, max(0, min_count - 1), max_left))

    @cached_property
    def first_classes(self) -> frozenset["Regex"]:
        """The character classes and one-character literals that the first character is tested against."""
        if self.kind == "char_class":
            return frozenset([self])
        if self.kind == "literal":
            return frozenset(map(literal, self.args[0][:1]))
        return frozenset().union(*(part.first_classes for _, part in self._leading_parts()))

    @cached_property
    def transitions(self) -> dict["Regex", Ranges]:
        """Each derivative other than `NOTHING`, with the characters that lead to it."""
        indices_by_state: dict[Regex, list[int]] = {}
        for index, ranges in enumerate(partition_alphabet(self.first_classes)):
            state = self.derivative(chr(ranges[0][0]))
            if state is not NOTHING:
                indices_by_state.setdefault(state, []).append(index)
        return {state: _joined_sets(self.first_classes, tuple(indices)) for state, indices in indices_by_state.items()}

    @cached_property
    def _num_leading_nodes(self) -> int:
        return 1 + sum(part._num_leading_nodes for _, part in self._leading_parts())

    @property
    def transition_cost(self) -> int:
        """The most derivatives that `transitions` takes. It ignores caches, so a limit on it always ends alike."""
        return self._num_leading_nodes * len(partition_alphabet(self.first_classes))

    @cached_property
    def shortest_match(self) -> str | None:
        """A shortest string that matches. None if there is none, or if a bounded search finds none."""
        if not self.is_classical and self.kind != "union":
            return self._search_shortest_match()
        match self.kind:
            case "char_class":
                return next(sample_chars(self.args))
            case "literal":
                return str(self.args[0])
            case "union":
                texts = [part.shortest_match for part in self.parts if part.shortest_match is not None]
                return min(texts, key=lambda text: (len(text), text), default=None)
            case "repeat":
                return (self.parts[0].shortest_match or "") * int(self.args[1])
        return "".join(part.shortest_match or "" for part in self.parts)

    def _search_shortest_match(self) -> str | None:
        """A* over the derivatives, with `min_length` as the heuristic. Ties go to the longer prefix."""
        if self.kind == "intersection":
            # Usually the shortest match of one part matches the others too, which saves the search.
            candidates = (part.shortest_match for part in self.parts if part.is_classical)
            matching = [text for text in candidates if text is not None and self.matches(text)]
            if matching:
                return min(matching)

        max_states = _MAX_SEARCH_STATES + _SEARCH_STATES_PER_CHAR * self.min_length
        cost_left = max_states * _SEARCH_COST_PER_STATE
        queue = [(self.min_length, 0, "", self)]
        visited: set[Regex] = set()
        while queue and len(visited) < max_states:
            checkpoint()
            _, _, prefix, state = heapq.heappop(queue)
            if state.is_nullable:
                return prefix
            if state not in visited:
                visited.add(state)
                cost_left -= state.transition_cost
                if cost_left < 0:
                    return None
                for next_state, ranges in state.transitions.items():
                    longer = prefix + next(sample_chars(ranges))
                    heapq.heappush(queue, (len(longer) + next_state.min_length, -len(longer), longer, next_state))
        self._search_was_exhaustive = not queue
        return None

    @property
    def is_provably_empty(self) -> bool:
        """Whether it is known to match nothing. False if the search for a match gave up."""
        return self is NOTHING or (self.shortest_match is None and self._search_was_exhaustive)


_INTERNED: WeakValueDictionary[tuple[Any, ...], Regex] = WeakValueDictionary()


def _intern(kind: RegexKind, args: tuple[Any, ...]) -> Regex:
    key = kind, frozenset(args) if kind in ("union", "intersection") else args
    if (regex := _INTERNED.get(key)) is None:
        regex = _INTERNED[key] = Regex(kind, args)
    return regex


@lru_cache(1024)
def partition_alphabet(classes: frozenset[Regex]) -> tuple[Ranges, ...]:
    """Splits the alphabet, in order, into sets of characters that none of the one-character regexes tells apart.

    Given a regex's `first_classes`, all characters of one set have the same derivative.
    """
    members = [regex.args if regex.kind == "char_class" else ((ord(regex.args[0]),) * 2,) for regex in classes]
    cuts = {cut for ranges in (*members, ALPHABET) for low, high in ranges for cut in (low, high + 1)}
    by_membership: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for low, stop in pairwise(sorted(cuts)):
        if low != SURROGATES[0]:
            membership = tuple(contains(ranges, chr(low)) for ranges in members)
            by_membership.setdefault(membership, []).append((low, stop - 1))
    return tuple(map(merge, by_membership.values()))


@lru_cache(4096)
def _joined_sets(classes: frozenset[Regex], indices: tuple[int, ...]) -> Ranges:
    """Some sets of `partition_alphabet` as one. Many states share it, and a set may have hundreds of ranges."""
    sets = partition_alphabet(classes)
    return merge(chain(*(sets[index] for index in indices))) if len(indices) > 1 else sets[indices[0]]


def char_class(ranges: Iterable[tuple[int, int]]) -> Regex:
    """One character from the ranges. Surrogates are left out, as UTF-8 has none."""
    kept = subtract(merge(ranges), [SURROGATES])
    if len(kept) == 1 and kept[0][0] == kept[0][1]:
        return literal(chr(kept[0][0]))
    return _intern("char_class", kept) if kept else NOTHING


def one_of(chars: str) -> Regex:
    return char_class((ord(char), ord(char)) for char in chars)


def literal(text: str) -> Regex:
    """Exactly this text. With a lone surrogate in it, which UTF-8 cannot encode, nothing matches."""
    if not text.isascii() and any("\ud800" <= char <= "\udfff" for char in text):
        return NOTHING
    return _intern("literal", (text,))


def rule_ref(name: str) -> Regex:
    """A reference to a grammar rule or terminal, for use in a rule's body."""
    return _intern("rule_ref", (name,))


def _flatten(kind: RegexKind, parts: Iterable[Regex], identity: Regex) -> list[Regex]:
    """The operands of an associative operator, with nested uses of it spliced in and its identity element dropped."""
    flat: list[Regex] = []
    for part in parts:
        if part.kind == kind:
            flat += part.parts
        elif part is not identity:
            flat.append(part)
    return flat


def concat(*parts: Regex) -> Regex:
    if NOTHING in parts:
        return NOTHING
    kept = _flatten("concat", parts, EPSILON)
    if not kept:
        return EPSILON
    return kept[0] if len(kept) == 1 else _intern("concat", tuple(kept))


def union(*parts: Regex) -> Regex:
    kept = tuple(dict.fromkeys(_flatten("union", parts, NOTHING)))
    if not kept:
        return NOTHING
    if ANY_STRING in kept:
        return ANY_STRING
    return kept[0] if len(kept) == 1 else _intern("union", kept)


def intersection(*parts: Regex) -> Regex:
    kept = tuple(dict.fromkeys(_flatten("intersection", parts, ANY_STRING)))
    if not kept:
        return ANY_STRING
    if NOTHING in kept or any(part.kind == "complement" and part.parts[0] in kept for part in kept):
        return NOTHING
    if EPSILON in kept:
        return EPSILON if all(part.is_nullable for part in kept) else NOTHING
    return kept[0] if len(kept) == 1 else _intern("intersection", kept)


def complement(part: Regex) -> Regex:
    if part is NOTHING:
        return ANY_STRING
    if part is ANY_STRING:
        return NOTHING
    return part.parts[0] if part.kind == "complement" else _intern("complement", (part,))


def repeat(part: Regex, min_count: int = 0, max_count: int | None = None) -> Regex:
    if max_count is not None and max_count < min_count:
        return NOTHING
    if part is NOTHING:
        return NOTHING if min_count else EPSILON
    if part is EPSILON or max_count == 0:
        return EPSILON
    if min_count == max_count == 1:
        return part
    return _intern("repeat", (part, 0 if part.is_nullable else min_count, max_count))


def optional(part: Regex) -> Regex:
    return repeat(part, 0, 1)


NOTHING = _intern("union", ())
"""Matches no string at all."""
EPSILON = literal("")
"""Matches only the empty string."""
ANY_CHAR = char_class(ALPHABET)
ANY_STRING = repeat(ANY_CHAR)
