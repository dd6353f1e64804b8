"""Bounds the shortest ending of a key or a scalar, over all the places where its text may have got to."""

import functools
import math
from itertools import filterfalse

from surefoot.structured.guard.matches import ANY_STRING_CHARS, excludes_every_ending
from surefoot.structured.quotes.span_regex import SpanRegex
from surefoot.structured.regex.regex import Regex, intersection

MAX_CHAR_BYTES = 4
COMMON_BYTES = bytes([*range(0x20, 0xC0), *range(0xC2, 0xF1)])
"""The bytes of JSON text that has no whitespace, and no character from `_FIRST_RARE_CHAR` on."""

_FIRST_RARE_CHAR = "\U00040000"  # no such character is in use, so some vocabularies lack their first bytes
_MAX_ESCAPE_CHARS = len(r"\u001f")
_MAX_STATES = 400


def num_bytes(text: str) -> float:
    """The length in UTF-8, or infinity if that has more than `COMMON_BYTES`."""
    if text.isascii():
        return len(text)
    return len(text.encode()) if max(text) < _FIRST_RARE_CHAR else math.inf


def longest_ending(regex: Regex) -> float:
    """A bound on the bytes of `shortest_match`, for the regex and all its derivatives."""
    if isinstance(regex, SpanRegex):
        return regex.longest_ending
    # A search minimizes characters, whatever their bytes.
    return _bound(regex) if regex.is_classical else MAX_CHAR_BYTES * _bound(regex)


@functools.lru_cache(4096)
def _bound(regex: Regex) -> float:
    """In bytes for a classical regex, and otherwise in characters."""
    match regex.kind:
        case "literal" | "char_class":
            return _shortest(regex)
        case "union":
            return max(map(_bound, regex.parts), default=0)
        case "concat":
            bound = after = 0.0
            for part in reversed(regex.parts):
                bound = max(bound, _bound(part) + after)
                after += _shortest(part)
            return bound
        case "repeat":
            part, min_count, _ = regex.args
            return _bound(part) + ((min_count - 1) * _shortest(part) if min_count > 1 else 0)
        case "intersection":
            return _intersection_bound(regex)
    return _explored_bound(regex)


def _shortest(regex: Regex) -> float:
    return math.inf if regex.shortest_match is None else num_bytes(regex.shortest_match)


def _intersection_bound(regex: Regex) -> float:
    """Takes off the parts that only exclude some texts or limit the length, which would multiply the states.

    Any ending can be followed until it is past the excluded texts and the minimum length. From there the other parts
    decide alone, but that a maximum length may force fewer characters with longer escapes.
    """
    others = []
    detour = 0
    stretch = 1
    for part in regex.parts:
        if part.kind == "complement" and part.parts[0].is_literal_set:
            detour += 1 + max(len(literal.args[0]) for literal in part.parts[0].alternatives)
        elif (limits := _length_limits(part)) is not None:
            detour += _MAX_ESCAPE_CHARS * (limits[0] + 2)
            stretch = stretch if limits[1] is None else _MAX_ESCAPE_CHARS
        else:
            others.append(part)
    rest = _bound(others[0]) if len(others) == 1 else _explored_bound(intersection(*others))
    return detour + stretch * (1 + rest)


def _length_limits(regex: Regex) -> tuple[int, int | None] | None:
    """The minimum and maximum length, if the regex is for a string or the rest of one, and limits nothing else."""
    if regex.kind != "concat":
        return None
    body = [part for part in regex.parts if part.args != ('"',)]
    if len(body) == 1 and body[0].kind == "repeat" and body[0].args[0] in ANY_STRING_CHARS:
        return body[0].args[1], body[0].args[2]
    return None


def _explored_bound(regex: Regex) -> float:
    """The longest distance from a state of the regex's DFA to a match, or infinity if it has too many states."""
    sources: dict[Regex, list[Regex]] = {regex: []}
    states = [regex]
    for state in states:  # the list grows during the loop
        for next_state in filterfalse(excludes_every_ending, state.transitions):
            if next_state not in sources:
                states.append(next_state)
            sources.setdefault(next_state, []).append(state)
        if len(states) > _MAX_STATES:
            return math.inf
    distances = {state: 0 for state in states if state.is_nullable}
    queue = list(distances)
    for state in queue:  # the list grows during the loop
        for source in sources[state]:
            if source not in distances:
                distances[source] = distances[state] + 1
                queue.append(source)
    return max(distances.values(), default=0)
