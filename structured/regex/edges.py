"""Restricts the first or the last character of a regex's matches.

An intersection would do that too. Rewriting the regex keeps it classical, which every backend takes and runs faster.
"""

import functools

from surefoot.structured.regex.char_ranges import Ranges, contains, intersect
from surefoot.structured.regex.regex import ANY_STRING, NOTHING, Regex, char_class, concat, intersection, repeat, union


def starting_with(regex: Regex, chars: Ranges) -> Regex:
    """The matches whose first character is one of `chars`. The empty string is not among them."""
    return _restrict(regex, chars, is_last=False)


def ending_with(regex: Regex, chars: Ranges) -> Regex:
    """The matches whose last character is one of `chars`. The empty string is not among them."""
    return _restrict(regex, chars, is_last=True)


@functools.lru_cache(4096)
def _restrict(regex: Regex, chars: Ranges, is_last: bool) -> Regex:
    def from_edge(*parts: Regex) -> Regex:
        return concat(*(reversed(parts) if is_last else parts))

    match regex.kind:
        case "char_class":
            return char_class(intersect(regex.args, chars))
        case "literal":
            text = regex.args[0]
            return regex if text and contains(chars, text[-1 if is_last else 0]) else NOTHING
        case "union":
            return union(*(_restrict(part, chars, is_last) for part in regex.parts))
        case "concat":
            parts = regex.parts[::-1] if is_last else regex.parts
            alternatives = []
            for index, part in enumerate(parts):
                alternatives.append(from_edge(_restrict(part, chars, is_last), *parts[index + 1 :]))
                if not part.is_nullable:
                    break
            return union(*alternatives)
        case "repeat":
            part, min_count, max_count = regex.args
            edge = _restrict(part, chars, is_last)
            if edge is part:
                return repeat(part, max(1, min_count), max_count)
            return from_edge(edge, repeat(part, max(0, min_count - 1), None if max_count is None else max_count - 1))
    return intersection(regex, from_edge(char_class(chars), ANY_STRING))
