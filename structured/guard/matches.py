"""Lists the texts that a regex matches, to find a key or an item that has not been used yet."""

import functools
import math
from collections.abc import Iterator
from itertools import filterfalse, islice

from surefoot.structured.quotes.span_regex import SpanRegex
from surefoot.structured.regex.char_ranges import sample_chars
from surefoot.structured.regex.json_text import json_string
from surefoot.structured.regex.regex import ANY_STRING, Regex, union
from surefoot.structured.work_limit import checkpoint

_PLAIN_CHARS = 64  # the letters, the digits and two more, which `sample_chars` gives first
_ALL_CHARS = 0x110000
_LONG_MATCH_CHARS = 8

ANY_STRING_REST = json_string(ANY_STRING, False).derivative('"')
"""What follows the opening quote of any string."""
ANY_STRING_CHARS = {json_string(ANY_STRING, canonical).parts[1].parts[0] for canonical in (False, True)}
"""One character of a string, in each of the two encodings."""


def free_chars(rest: Regex) -> float:
    """If `rest`, the regex for the rest of a string, limits nothing but the length, the most characters. Else 0."""
    if rest.kind != "concat" or len(rest.parts) != 2:
        return 0
    body = rest.parts[0]
    if body.kind != "repeat" or body.args[0] not in ANY_STRING_CHARS:
        return 0
    return math.inf if body.args[2] is None else int(body.args[2])


def is_free_text(rest: Regex) -> bool:
    """Whether the rest of a string takes any characters, and has no maximum length."""
    return free_chars(rest) == math.inf


def excludes_every_ending(rest: Regex) -> bool:
    """Whether a negated pattern has already matched. Such dead states would far outnumber the live ones."""
    negated = (part.parts[0] for part in rest.parts if rest.kind == "intersection" and part.kind == "complement")
    return any(is_free_text(other) and other.min_length == 1 for each in negated for other in each.alternatives)


@functools.lru_cache(4096)
def without_dead_alternatives(rest: Regex) -> Regex:
    """Drops the alternatives that exclude every ending, which a search would have to find out state by state."""
    return union(*filterfalse(excludes_every_ending, rest.alternatives))


def short_matches(regex: Regex) -> Iterator[str]:
    """All the matches, shortest first, except that those with rare characters come after all the plain ones."""
    if regex.shortest_match is None:
        return
    if isinstance(regex, SpanRegex):
        yield from regex.short_matches()
        return
    if regex.is_literal_set:
        yield from _sorted_literals(regex)
        return
    yield regex.shortest_match
    num_yielded = 1
    while True:
        count = 4 * num_yielded
        matches = _first_matches(regex, count)
        yield from matches[num_yielded:]
        if len(matches) < count:
            return
        num_yielded = count


@functools.lru_cache(256)
def _sorted_literals(regex: Regex) -> list[str]:
    return sorted(sorted(literal.args[0] for literal in regex.alternatives), key=len)


@functools.lru_cache(256)
def _first_matches(regex: Regex, count: int) -> tuple[str, ...]:
    found = dict.fromkeys([regex.shortest_match or ""])
    for chars_per_transition in (_PLAIN_CHARS, _ALL_CHARS):
        for match in _by_length(regex, chars_per_transition):
            found[match] = None
            if len(found) == count:
                return tuple(found)
    return tuple(found)


def _by_length(regex: Regex, chars_per_transition: int) -> Iterator[str]:
    """The matches in order of length, by iterative deepening. No branch is entered that has no match short enough."""
    length: int | None = len(regex.shortest_match or "")
    while length is not None:
        longer = []
        stack = [iter([("", regex)])]
        while stack:
            checkpoint()
            prefix, rest = next(stack[-1], ("", None))
            if rest is None:
                stack.pop()
                continue
            if len(prefix) == length:
                yield prefix
            within = []
            for next_rest in rest.transitions:
                if next_rest.shortest_match is not None:
                    shortest = len(prefix) + 1 + len(next_rest.shortest_match)
                    if shortest <= length:
                        within.append(next_rest)
                    else:
                        longer.append(shortest)
            stack.append(_branches(prefix, rest, within, chars_per_transition))
        length = min(longer, default=None)


def _branches(prefix: str, rest: Regex, next_rests: list[Regex], num_chars: int) -> Iterator[tuple[str, Regex]]:
    for next_rest in next_rests:
        for char in sample_chars(rest.transitions[next_rest], num_chars):
            yield prefix + char, next_rest


@functools.lru_cache(1024)
def long_match(regex: Regex) -> str | None:
    """A match that is unlikely to have been used, as it takes the widest choice of characters for a while."""
    text = ""
    for step in range(_LONG_MATCH_CHARS):
        widths = {rest: sum(high - low + 1 for low, high in ranges) for rest, ranges in regex.transitions.items()}
        widest = max(widths, key=widths.__getitem__, default=None)
        if widest is None or widest.shortest_match is None:
            break
        *_, char = islice(sample_chars(regex.transitions[widest]), 2 + step * 5 % 8)
        text += char
        regex = widest
    return None if regex.shortest_match is None else text + regex.shortest_match
