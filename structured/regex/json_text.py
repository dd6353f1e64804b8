"""How strings and whitespace are spelt in JSON."""

import functools
import json

from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import (
    ALPHABET,
    ANY_CHARACTER,
    Ranges,
    Regex,
    both,
    chars,
    either,
    negation,
    one_of,
    repeat,
    seq,
    text,
    without,
)

WHITESPACE = " \t\r\n"
_MUST_ESCAPE = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_MOST_NEGATED_STATES = 400
_QUOTE = text('"')
_BASIC_PLANE = r"00[89a-fA-F]#|0[1-9a-fA-F]#{2}|[1-9a-cA-CefEF]#{3}|[dD][0-7]#{2}"
_SURROGATE_PAIR = r"[dD][89abAB]#{2}\\u[dD][c-fC-F]#{2}"


@functools.cache
def whitespace(most: int) -> Regex:
    """Up to `most` characters, of which two may be line breaks: blank lines are what a stuck model writes."""
    starts = ("", "\n", "\r", "\r\n", " \n", "\n\n")  # a run may end anywhere, which the guard relies on
    return either(*(seq(text(start), repeat(one_of(" \t"), 0, most - len(start))) for start in starts))


def spelt(string: str) -> str:
    """The one spelling that is always allowed, quotes included."""
    return json.dumps(string, ensure_ascii=False)


@functools.lru_cache(4096)
def quoted(strings: Regex, one_spelling: bool) -> Regex:
    """The JSON strings whose contents match. Unless `one_spelling`, a set that has every character beyond ASCII also
    takes them as \\u escapes. A complement is exact only if each string has one spelling, so there it does not."""
    if strings.op == "text":
        return text(spelt(strings.args[0]))
    if strings.op == "either":
        return either(*(quoted(part, one_spelling) for part in strings.parts))
    one_spelling |= strings.negates
    if strings.op == "not" or strings.op == "both":
        # With the operators outermost, llguidance sees that a free string is free, and skips its walk of the tokens.
        parts = (strings,) if strings.op == "not" else strings.parts
        wanted = [quoted(part, one_spelling) for part in parts if part.op != "not"]
        unwanted = [negation(quoted(part.parts[0], True)) for part in parts if part.op == "not"]
        return both(*(wanted or [quoted(repeat(ANY_CHARACTER), True)]), *unwanted)
    return seq(_QUOTE, _contents(strings, one_spelling), _QUOTE)


@functools.lru_cache(1024)
def is_tractable(strings: Regex) -> bool:
    """Whether what it negates is simple enough. To keep clear of dead ends, a back end has to search every state of a
    complement, and it would find that out only in mid-reply."""
    if strings.op != "not":
        return all(is_tractable(part) for part in strings.parts if part.negates)
    if strings.parts[0].is_literals:
        return True
    states = [quoted(strings.parts[0], True)]
    for state in states:  # grows as it goes
        states += [rest for rest in state.edges if rest not in states]
        if len(states) > _MOST_NEGATED_STATES:
            return False
    return True


def without_max_length(rest: Regex, above: int) -> Regex:
    """For the rest of a quoted string: the same, less a limit on its length if more than `above` are left."""
    if rest.op == "both":
        return both(*(without_max_length(part, above) for part in rest.parts))
    if rest.op == "seq" and rest.parts[1:] == (_QUOTE,) and rest.parts[0].op == "repeat":
        character, least, most = rest.parts[0].args
        if (most or 0) > above and character in (_contents(ANY_CHARACTER, False), _contents(ANY_CHARACTER, True)):
            return seq(repeat(character, least), _QUOTE)
    return rest


@functools.lru_cache(4096)
def _contents(strings: Regex, one_spelling: bool) -> Regex:
    parts = [_contents(part, one_spelling) for part in strings.parts]
    match strings.op:
        case "chars":
            return _character(strings.args, one_spelling)
        case "text":
            return text(spelt(strings.args[0])[1:-1])
        case "repeat":
            return repeat(parts[0], *strings.args[1:])
        case "not":
            return both(repeat(_character(ALPHABET, True)), negation(parts[0]))
    return {"seq": seq, "either": either, "both": both}[strings.op](*parts)


def _character(ranges: Ranges, one_spelling: bool) -> Regex:
    plain = without(ranges, _MUST_ESCAPE)
    escapes = [spelt(chr(code))[2:-1] for low, high in without(ranges, plain) for code in range(low, high + 1)]
    tails = [
        seq(text(start), one_of("".join(escape[-1] for escape in escapes if escape[:-1] == start)))
        for start in ("", "u000", "u001")
    ]
    if not one_spelling and not without(ALPHABET, [(0, 0x7F), *ranges]):
        tails.append(patterns.whole(f"u({_BASIC_PLANE}|{_SURROGATE_PAIR})".replace("#", "[0-9a-fA-F]")))
    return either(chars(plain), seq(text("\\"), either(*tails)))
