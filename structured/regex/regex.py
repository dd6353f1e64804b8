"""Regular expressions with intersection and complement, matched by Brzozowski's derivatives.

The state of a match is itself an expression: what may still follow. Equal expressions are one object, so states
compare by identity and each step is worked out once. Automata libraries build every state up front, which a length
limit of thousands beside a pattern does not allow.
"""

import bisect
import heapq
import string
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from typing import Any, Literal
from weakref import WeakValueDictionary

Op = Literal["chars", "text", "seq", "either", "both", "not", "repeat", "name"]
Ranges = tuple[tuple[int, int], ...]  # of code points, sorted, both ends included
ALPHABET: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))

_PLAINEST = string.ascii_lowercase + string.digits + string.ascii_uppercase + "_-. "
_SEARCH_STATES = 4000


class Regex:
    """Made by the functions below, which simplify. `args` is, for each `op`:

    chars: the ranges. text: a string. seq, either, both: the parts. not: one part. repeat: a part, the least and the
    most times (None for no limit). name: a grammar rule's name, which makes this a rule's body and not matchable.
    """

    def __init__(self, op: Op, args: tuple[Any, ...]) -> None:
        self.op, self.args = op, args
        self.parts: tuple[Regex, ...] = () if op in ("chars", "text", "name") else args[:1] if op == "repeat" else args
        self.is_plain: bool = op != "both" and op != "not"
        self.negates: bool = op == "not"
        for part in self.parts:
            self.is_plain &= part.is_plain
            self.negates |= part.negates
        self.least = self._least()
        """No match is shorter, and it is 0 exactly if the empty text matches."""
        self._after: dict[str, Regex] = {}
        self._searched_out = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.op, self.args)

    def _least(self) -> int:
        lengths = [part.least for part in self.parts]
        match self.op:
            case "text":
                return len(self.args[0])
            case "seq":
                return sum(lengths)
            case "either":
                return min(lengths, default=1)
            case "both":
                return max(lengths)
            case "not":
                return int(lengths[0] == 0)
            case "repeat":
                return int(lengths[0] * self.args[1])
        return 1

    @property
    def is_complete(self) -> bool:
        return self.least == 0

    @property
    def is_literals(self) -> bool:
        return all(one.op == "text" for one in (self.parts if self.op == "either" else (self,)))

    def after(self, char: str) -> "Regex":
        """What may follow `char`."""
        if (rest := self._after.get(char)) is None:
            rest = self._after[char] = self._derive(char)
        return rest

    def after_all(self, characters: str) -> "Regex":
        state = self
        for char in characters:
            state = state.after(char)
        return state

    def matches(self, characters: str) -> bool:
        return self.after_all(characters).is_complete

    def _leading(self) -> Iterator[tuple[int, "Regex"]]:
        """The parts that can take the first character."""
        for at, part in enumerate(self.parts):
            yield at, part
            if self.op == "seq" and part.least:
                return

    def _derive(self, char: str) -> "Regex":
        match self.op:
            case "chars":
                return EMPTY if _has(self.args, char) else NOTHING
            case "text":
                return text(self.args[0][1:]) if self.args[0][:1] == char else NOTHING
            case "seq":
                return either(*(seq(part.after(char), *self.parts[at + 1 :]) for at, part in self._leading()))
            case "either":
                return either(*(part.after(char) for part in self.parts))
            case "both":
                return both(*(part.after(char) for part in self.parts))
            case "not":
                return negation(self.parts[0].after(char))
        part, least, most = self.args
        return seq(part.after(char), repeat(part, max(0, least - 1), most and most - 1))

    @cached_property
    def first_sets(self) -> frozenset["Regex"]:
        """The character sets that a first character is tested against."""
        if self.op == "chars":
            return frozenset([self])
        if self.op == "text":
            return frozenset(map(text, self.args[0][:1]))
        return frozenset().union(*(part.first_sets for _, part in self._leading()))

    @cached_property
    def edges(self) -> dict["Regex", Ranges]:
        """Each next state, with the characters that lead to it."""
        leading: dict[Regex, list[Ranges]] = {}
        for ranges in partition(self.first_sets):
            if (rest := self.after(chr(ranges[0][0]))) is not NOTHING:
                leading.setdefault(rest, []).append(ranges)
        return {rest: united(chain(*sets)) if sets[1:] else sets[0] for rest, sets in leading.items()}

    @cached_property
    def shortest(self) -> str | None:
        """A shortest match, or None if there is none or a bounded search finds none."""
        if not self.is_plain and self.op != "either":
            return self._search()
        match self.op:
            case "chars":
                return next(plainest(self.args))
            case "text":
                return str(self.args[0])
            case "either":
                found = (part.shortest for part in self.parts)
                return min((one for one in found if one is not None), key=lambda one: (len(one), one), default=None)
            case "repeat":
                return (self.parts[0].shortest or "") * int(self.args[1])
        return "".join(part.shortest or "" for part in self.parts)

    def _search(self) -> str | None:
        """A*, going deepest first among equals. Mostly a part's own shortest match will do, and saves the search."""
        guesses = (part.shortest for part in self.parts if part.is_plain and self.op == "both")
        if matching := [guess for guess in guesses if guess is not None and self.matches(guess)]:
            return min(matching)
        queue, seen = [(self.least, 0, "", self)], set[Regex]()
        while queue and len(seen) < _SEARCH_STATES + 4 * self.least:
            _, _, path, state = heapq.heappop(queue)
            if state.is_complete:
                return path
            if state not in seen:
                seen.add(state)
                for rest, ranges in state.edges.items():
                    longer = path + next(plainest(ranges))
                    heapq.heappush(queue, (len(longer) + rest.least, -len(longer), longer, rest))
        self._searched_out = not queue
        return None

    @property
    def surely_matches_nothing(self) -> bool:
        return self is NOTHING or (self.shortest is None and self._searched_out)


_EXPRESSIONS: WeakValueDictionary[tuple[Any, ...], Regex] = WeakValueDictionary()


def _interned(op: Op, args: tuple[Any, ...]) -> Regex:
    key = op, frozenset(args) if op in ("either", "both") else args
    if (regex := _EXPRESSIONS.get(key)) is None:
        regex = _EXPRESSIONS[key] = Regex(op, args)
    return regex


def _has(ranges: Ranges, char: str) -> bool:
    at = bisect.bisect_right(ranges, (ord(char), sys.maxunicode))
    return at > 0 and ord(char) <= ranges[at - 1][1]


@lru_cache(1024)
def partition(sets: frozenset[Regex]) -> tuple[Ranges, ...]:
    """The alphabet in order, split into classes that none of the one-character expressions tells apart."""
    members = [one.args if one.op == "chars" else ((ord(one.args[0]),) * 2,) for one in sets]
    cuts = {cut for ranges in (*members, ALPHABET) for low, high in ranges for cut in (low, high + 1)}
    classes: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for low, end in pairwise(sorted(cuts)):
        if low != 0xD800:
            classes.setdefault(tuple(_has(ranges, chr(low)) for ranges in members), []).append((low, end - 1))
    return tuple(map(united, classes.values()))


def plainest(ranges: Ranges, count: int = 128) -> Iterator[str]:
    """Some characters of a set, those that look best as filler first."""
    preferred = (char for char in _PLAINEST if _has(ranges, char))
    others = (chr(code) for low, high in ranges for code in range(low, high + 1) if chr(code) not in _PLAINEST)
    return islice(chain(preferred, others), count)


def united(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def within(ranges: Ranges, low: int, high: int) -> Ranges:
    near = ranges[
        max(0, bisect.bisect_left(ranges, (low, 0)) - 1) : bisect.bisect_right(ranges, (high, sys.maxunicode))
    ]
    return tuple((max(start, low), min(end, high)) for start, end in near if end >= low)


def without(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    kept, gaps = [], united(removed)
    for start, end in ranges:
        for low, high in islice(gaps, max(0, bisect.bisect_right(gaps, (start, sys.maxunicode)) - 1), None):
            if low > end:
                break
            if start < low:
                kept.append((start, low - 1))
            start = max(start, high + 1)
        if start <= end:
            kept.append((start, end))
    return tuple(kept)


def chars(ranges: Iterable[tuple[int, int]]) -> Regex:
    """One character. Surrogates are left out, as UTF-8 has none."""
    kept = without(united(ranges), [(0xD800, 0xDFFF)])
    if len(kept) == 1 and kept[0][0] == kept[0][1]:
        return text(chr(kept[0][0]))
    return _interned("chars", kept) if kept else NOTHING


def one_of(characters: str) -> Regex:
    return chars((ord(char), ord(char)) for char in characters)


def text(exactly: str) -> Regex:
    if not exactly.isascii() and any("\ud800" <= char <= "\udfff" for char in exactly):
        return NOTHING
    return _interned("text", (exactly,))


def name(rule: str) -> Regex:
    return _interned("name", (rule,))


def _flattened(op: Op, parts: Iterable[Regex], neutral: Regex) -> list[Regex]:
    flat: list[Regex] = []
    for part in parts:
        if part.op == op:
            flat += part.parts
        elif part is not neutral:
            flat.append(part)
    return flat


def seq(*parts: Regex) -> Regex:
    if NOTHING in parts:
        return NOTHING
    kept = _flattened("seq", parts, EMPTY)
    return _interned("seq", tuple(kept)) if len(kept) > 1 else kept[0] if kept else EMPTY


def either(*parts: Regex) -> Regex:
    kept = tuple(dict.fromkeys(_flattened("either", parts, NOTHING)))
    if not kept:
        return NOTHING
    return ANYTHING if ANYTHING in kept else kept[0] if len(kept) == 1 else _interned("either", kept)


def both(*parts: Regex) -> Regex:
    kept = tuple(dict.fromkeys(_flattened("both", parts, ANYTHING)))
    if NOTHING in kept or any(part.op == "not" and part.parts[0] in kept for part in kept):
        return NOTHING
    if EMPTY in kept:
        return EMPTY if all(part.is_complete for part in kept) else NOTHING
    return _interned("both", kept) if len(kept) > 1 else kept[0] if kept else ANYTHING


def negation(part: Regex) -> Regex:
    if part is NOTHING or part is ANYTHING:
        return ANYTHING if part is NOTHING else NOTHING
    return part.parts[0] if part.op == "not" else _interned("not", (part,))


def repeat(part: Regex, least: int = 0, most: int | None = None) -> Regex:
    if most is not None and most < least:
        return NOTHING
    if most == 0 or part is EMPTY or part is NOTHING:
        return NOTHING if part is NOTHING and least else EMPTY
    return part if least == most == 1 else _interned("repeat", (part, 0 if part.is_complete else least, most))


def optional(part: Regex) -> Regex:
    return repeat(part, 0, 1)


NOTHING = _interned("either", ())
EMPTY = text("")
ANY_CHARACTER = chars(ALPHABET)
ANYTHING = repeat(ANY_CHARACTER)
