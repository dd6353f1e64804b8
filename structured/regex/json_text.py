r"""Regexes for JSON text: whitespace, and strings with their quotes and escapes.

JSON can encode one string in many ways. The canonical encoding is that of `json.dumps` with `ensure_ascii=False`, and
is always allowed. The only other encoding that may be allowed is a \u escape for a character beyond ASCII.
"""

import functools
import json

from surefoot.structured.regex import patterns
from surefoot.structured.regex.char_ranges import ALPHABET, Ranges, subtract
from surefoot.structured.regex.regex import (
    ANY_CHAR,
    ANY_STRING,
    NOTHING,
    Regex,
    char_class,
    complement,
    concat,
    intersection,
    literal,
    one_of,
    repeat,
    union,
)

WHITESPACE = " \t\r\n"
_ASCII = (0, 0x7F)
_MUST_ESCAPE = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))  # control characters, the quote and the backslash
_MAX_COMPLEMENT_STATES = 400
_QUOTE = literal('"')
_OPERATORS = {"concat": concat, "union": union, "intersection": intersection}
# What follows \u for a character beyond ASCII. # stands for a hexadecimal digit.
_BASIC_PLANE = r"00[89a-fA-F]#|0[1-9a-fA-F]#{2}|[1-9a-cA-CefEF]#{3}|[dD][0-7]#{2}"
_SURROGATE_PAIR = r"[dD][89abAB]#{2}\\u[dD][c-fC-F]#{2}"
_NON_ASCII_ESCAPE = f"u({_BASIC_PLANE}|{_SURROGATE_PAIR})".replace("#", "[0-9a-fA-F]")


@functools.cache
def whitespace(max_length: int) -> Regex:
    """A run of whitespace with at most two line breaks, since blank lines are what a stuck model writes.

    Every prefix of a run matches too. The guard relies on that, as its completions have no whitespace.
    """
    starts = ("", "\n", "\r", "\r\n", " \n", "\n\n")
    return union(*(concat(literal(start), repeat(one_of(" \t"), 0, max_length - len(start))) for start in starts))


def _canonical_text(string: str) -> str:
    return json.dumps(string, ensure_ascii=False)


@functools.lru_cache(4096)
def json_string(contents: Regex, canonical: bool) -> Regex:
    r"""The JSON text, quotes included, of the strings that `contents` matches.

    Unless `canonical`, a class that has every character beyond ASCII also accepts those characters as \u escapes. A
    regex with a complement is always canonical, or an excluded string could get through in another encoding.
    """
    if contents.kind == "literal":
        return literal(_canonical_text(contents.args[0]))
    if contents.kind == "union":
        return union(*(json_string(part, canonical) for part in contents.parts))
    canonical |= contents.has_complement
    if contents.kind in ("complement", "intersection"):
        # These operators stay outside the quotes. llguidance can then see that a string is otherwise unconstrained,
        # and skips its walk over the tokens.
        parts = (contents,) if contents.kind == "complement" else contents.parts
        included = [json_string(part, canonical) for part in parts if part.kind != "complement"]
        excluded = [complement(json_string(part.parts[0], True)) for part in parts if part.kind == "complement"]
        return intersection(*(included or [json_string(ANY_STRING, True)]), *excluded)
    return concat(_QUOTE, _escaped(contents, canonical), _QUOTE)


def without_escapes(contents: Regex, letters: str) -> Regex:
    """The strings of `contents` in whose canonical text no backslash is followed by one of the letters."""
    escaped = (code for low, high in _MUST_ESCAPE for code in range(low, high + 1))
    banned = [(code, code) for code in escaped if _canonical_text(chr(code))[2] in letters]
    any_allowed = repeat(char_class(subtract(ALPHABET, banned)))

    @functools.cache
    def restrict(regex: Regex) -> Regex:
        match regex.kind:
            case "char_class":
                return char_class(subtract(regex.args, banned))
            case "literal":
                return regex if any_allowed.matches(regex.args[0]) else NOTHING
            case "repeat":
                return repeat(restrict(regex.parts[0]), *regex.args[1:])
            case "complement":
                return intersection(any_allowed, regex)
        return _OPERATORS[regex.kind](*map(restrict, regex.parts))

    return restrict(contents)


@functools.lru_cache(1024)
def has_small_complements(contents: Regex) -> bool:
    """Whether every complement in the regex has few enough states for a backend.

    To avoid dead ends, a backend has to search all the states of a complement. Without this check it would discover
    that there are too many only in the middle of a reply.
    """
    if contents.kind != "complement":
        return all(has_small_complements(part) for part in contents.parts if part.has_complement)
    if contents.parts[0].is_literal_set:
        return True
    states = [json_string(contents.parts[0], True)]
    for state in states:  # the list grows during the loop
        states += [next_state for next_state in state.transitions if next_state not in states]
        if len(states) > _MAX_COMPLEMENT_STATES:
            return False
    return True


def without_max_length(rest: Regex, above: int) -> Regex:
    """Drops the length limit from `rest`, a derivative of a `json_string`, if more than `above` characters are left."""
    if rest.kind == "intersection":
        return intersection(*(without_max_length(part, above) for part in rest.parts))
    if rest.kind == "concat" and rest.parts[1:] == (_QUOTE,) and rest.parts[0].kind == "repeat":
        repeated, min_count, max_count = rest.parts[0].args
        if (max_count or 0) > above and repeated in (_escaped(ANY_CHAR, False), _escaped(ANY_CHAR, True)):
            return concat(repeat(repeated, min_count), _QUOTE)
    return rest


@functools.lru_cache(4096)
def _escaped(contents: Regex, canonical: bool) -> Regex:
    """The JSON text between the quotes, for the strings that `contents` matches."""
    parts = [_escaped(part, canonical) for part in contents.parts]
    match contents.kind:
        case "char_class":
            return _escaped_char(contents.args, canonical)
        case "literal":
            return literal(_canonical_text(contents.args[0])[1:-1])
        case "repeat":
            return repeat(parts[0], *contents.args[1:])
        case "complement":
            return intersection(repeat(_escaped_char(ALPHABET, True)), complement(parts[0]))
    return _OPERATORS[contents.kind](*parts)


def _escaped_char(ranges: Ranges, canonical: bool) -> Regex:
    """The JSON text of one character from `ranges`."""
    unescaped = subtract(ranges, _MUST_ESCAPE)
    escaped_chars = [chr(code) for low, high in subtract(ranges, unescaped) for code in range(low, high + 1)]
    escapes = [_canonical_text(char)[2:-1] for char in escaped_chars]  # after the backslash, such as n or u001f
    after_backslash = [
        concat(literal(prefix), one_of("".join(escape[-1] for escape in escapes if escape[:-1] == prefix)))
        for prefix in ("", "u000", "u001")
    ]
    if not canonical and not subtract(ALPHABET, [_ASCII, *ranges]):
        after_backslash.append(patterns.fullmatch_regex(_NON_ASCII_ESCAPE))
    return union(char_class(unescaped), concat(literal("\\"), union(*after_backslash)))
