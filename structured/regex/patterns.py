"""Translates a user's pattern into a `Regex`.

The grammar libraries drop or misread parts of some patterns, so no backend ever sees the user's text.
"""

import contextlib
import functools
from collections.abc import Iterable
from itertools import chain, groupby

from surefoot.structured.regex.char_ranges import ALPHABET, Ranges, merge
from surefoot.structured.regex.edges import ending_with, starting_with
from surefoot.structured.regex.elimination import checked, too_complex_error
from surefoot.structured.regex.pattern_loops import Tails, translate_counted, translate_loop
from surefoot.structured.regex.pattern_parser import parse_pattern, python_pattern
from surefoot.structured.regex.pattern_reading import START, Reading, contexts_of
from surefoot.structured.regex.pattern_search import is_found
from surefoot.structured.regex.pattern_tree import (
    Anchor,
    CharSet,
    Choice,
    InvalidPatternError,
    LookAhead,
    Node,
    Repeat,
    Series,
    UnsupportedPatternError,
    anchors_and_look_aheads,
    fixed_width,
)
from surefoot.structured.regex.regex import (
    ANY_CHAR,
    ANY_STRING,
    EPSILON,
    NOTHING,
    Regex,
    char_class,
    complement,
    concat,
    intersection,
    literal,
    repeat,
    union,
)

__all__ = ["InvalidPatternError", "UnsupportedPatternError", "fullmatch_regex", "search_regex", "searches"]

MAX_SHORTEST_MATCH = 1 << 20  # characters; a reply could never hold more
_MAX_UNROLLED_TURNS = 256
_FEW_TURNS = 8


@functools.lru_cache(1024)
def fullmatch_regex(pattern: str) -> Regex:
    r"""The strings that Python matches with the pattern from end to end. Without `(?u)`, \d, \w and \s are ASCII."""
    return _translate(parse_pattern(pattern, is_schema=False), EPSILON, Reading(is_schema=False, is_wide=False))


@functools.lru_cache(1024)
def search_regex(pattern: str, wide: bool = False) -> Regex:
    """The strings in which the pattern matches somewhere, which is what JSON Schema's `pattern` asks for.

    They are those in which both Python and JavaScript find it, or with `wide` those in which either does.
    """
    anywhere = Series((Repeat(CharSet(ALPHABET), 0, None), parse_pattern(pattern)))
    return _translate(anywhere, ANY_STRING, Reading(is_schema=True, is_wide=wide))


def searches(pattern: str, text: str) -> bool:
    """Whether Python finds a schema's pattern in one text. It takes patterns that have no `Regex`, too."""
    try:
        return is_found(parse_pattern(pattern), text)
    except UnsupportedPatternError:
        return python_pattern(pattern).search(text) is not None


def _translate(pattern: Node, tail: Regex, reading: Reading) -> Regex:
    translator = _Translator(reading, contexts_of(pattern))
    regex = translator.translate(pattern, translator.everywhere(tail))[START]
    if _longest_forced_run(regex) > MAX_SHORTEST_MATCH:
        raise UnsupportedPatternError(f"a part that needs over {MAX_SHORTEST_MATCH:,} characters")
    return regex


@functools.lru_cache(4096)
def _longest_forced_run(regex: Regex) -> int:
    """The greatest `min_length` of the regex and its parts at any depth."""
    return max([regex.min_length, *map(_longest_forced_run, regex.parts)])


class _Translator:
    """Translates a tree from right to left, so that each node knows `tails`, the regexes for all the text after it.

    An end anchor or a look-ahead is then an intersection with the tail. A start anchor or a word boundary also depends
    on what came before, which is why there is one tail for each context.
    """

    def __init__(self, reading: Reading, contexts: tuple[Ranges, ...]) -> None:
        self._reading = reading
        self._contexts = contexts
        self._plain: dict[Node, Regex | None] = {}
        self._conditions: dict[Node, Tails] = {}

    def everywhere(self, tail: Regex) -> Tails:
        return dict.fromkeys(self._contexts, tail)

    def plain(self, node: Node) -> Regex | None:
        """The node's own regex, or None if it has an anchor or a look-ahead."""
        if node not in self._plain:
            self._plain[node] = self._compute_plain(node)
        return self._plain[node]

    def _compute_plain(self, node: Node) -> Regex | None:
        match node:
            case CharSet():
                return char_class(self._reading.ranges(node))
            case Repeat(body, min_count, max_count):
                regex = self.plain(body)
                return None if regex is None else repeat(regex, min_count, max_count)
            case Series(parts) | Choice(parts):
                regexes = [regex for part in parts if (regex := self.plain(part)) is not None]
                if len(regexes) == len(parts):
                    return concat(*regexes) if isinstance(node, Series) else union(*regexes)
        return None

    def condition(self, node: Anchor | LookAhead) -> Tails:
        """What the rest of the text must match for the node to hold."""
        if node not in self._conditions:
            anything = self.everywhere(ANY_STRING)
            if isinstance(node, Anchor):
                self._conditions[node] = self._anchor(node, anything)
            elif node.is_negated:
                found = _Translator(self._reading.opposite(), self._contexts).translate(node.body, anything)
                self._conditions[node] = {context: complement(regex) for context, regex in found.items()}
            else:
                self._conditions[node] = self.translate(node.body, anything)
        return self._conditions[node]

    def translate(self, node: Node, tails: Tails) -> Tails:
        """The regexes for `node` followed by `tails`."""
        plain = self.plain(node)
        if plain is not None:
            return self._prepend(plain, tails)
        match node:
            case Series(parts):
                return self._series(parts, tails)
            case Choice(parts):
                plain_branches = union(*(regex for part in parts if (regex := self.plain(part)) is not None))
                others = [self.translate(part, tails) for part in parts if self.plain(part) is None]
                return self._union([self._prepend(plain_branches, tails), *others])
            case Repeat():
                return self._repeat(node, tails)
            case Anchor():
                return self._anchor(node, tails)
        assert isinstance(node, LookAhead)
        condition = self.condition(node)
        return {context: checked(intersection(tail, condition[context])) for context, tail in tails.items()}

    def _union(self, alternatives: list[Tails]) -> Tails:
        return {context: checked(union(*(tails[context] for tails in alternatives))) for context in self._contexts}

    def _series(self, parts: Iterable[Node], tails: Tails) -> Tails:
        runs = [(is_plain, list(run)) for is_plain, run in groupby(parts, lambda part: self.plain(part) is not None)]
        for is_plain, run in reversed(runs):
            for part in [Series(tuple(run))] if is_plain else reversed(run):
                tails = self.translate(part, tails)
        return tails

    def _prepend(self, regex: Regex, tails: Tails) -> Tails:
        """The regexes for a plain one followed by `tails`. Its last character decides which tail comes next."""
        if len(set(tails.values())) == 1:
            return self.everywhere(concat(regex, tails[START]))
        contexts_by_tail: dict[Regex, list[Ranges]] = {}
        for context, tail in tails.items():
            if context != START and tail is not NOTHING:
                contexts_by_tail.setdefault(tail, []).append(context)
        non_empty = union(
            *(concat(ending_with(regex, merge(chain(*contexts))), tail) for tail, contexts in contexts_by_tail.items())
        )
        return self._union([tails, self.everywhere(non_empty)] if regex.is_nullable else [self.everywhere(non_empty)])

    def _anchor(self, anchor: Anchor, tails: Tails) -> Tails:
        if anchor.kind == "start":
            return {**self.everywhere(NOTHING), START: tails[START]}
        if anchor.kind in ("end", "dollar"):
            endings = ["", "\n"] if self._reading.allows_final_newline(anchor) else [""]
            return {
                context: union(*(literal(ending) for ending in endings if tail.matches(ending)))
                for context, tail in tails.items()
            }
        return {context: checked(self._boundary(anchor, context, tail)) for context, tail in tails.items()}

    def _boundary(self, anchor: Anchor, before: Ranges, tail: Regex) -> Regex:
        allowed = [after for after in self._contexts if self._reading.boundary_holds(anchor, before, after)]
        may_end = tail.is_nullable and START in allowed
        return union(starting_with(tail, merge(chain(*allowed))), EPSILON if may_end else NOTHING)

    def _repeat(self, node: Repeat, tails: Tails) -> Tails:
        body, min_count, max_count = node.body, node.min_count, node.max_count
        width = fixed_width(body)
        if width == 0:  # a second turn tests the same place again
            return self.translate(body, tails) if min_count else tails
        length = ANY_STRING
        has_many_turns = (max_count or min_count) > _FEW_TURNS
        if has_many_turns and width is not None:
            length = repeat(ANY_CHAR, min_count * width, None if max_count is None else max_count * width)
            node = Repeat(body, 0, None)
        if node.max_count is None and all(tail is EPSILON for tail in tails.values()):
            avoiding = self._avoiding(node)
            if avoiding is not None:
                return self.everywhere(intersection(avoiding, length))
        if has_many_turns:
            with contextlib.suppress(UnsupportedPatternError):  # writing the turns out may still be small enough
                if width is not None:
                    return translate_loop(node, tails, self, length)
                if (counted := translate_counted(node, tails, self)) is not None:
                    return counted
        return self._unroll(body, min_count, max_count, tails)

    def _unroll(self, body: Node, min_count: int, max_count: int | None, tails: Tails) -> Tails:
        """Translates a repeat by writing its turns out, but for those that have no upper limit."""
        if (max_count or min_count) > _MAX_UNROLLED_TURNS:
            raise too_complex_error()
        if max_count is None:
            result = translate_loop(Repeat(body, min(min_count, 1), None), tails, self)
            min_count -= 1
        else:
            result = tails
            for _ in range(max_count - min_count):
                result = self._union([self.translate(body, result), tails])
        for _ in range(min_count):
            result = self.translate(body, result)
        return result

    def _avoiding(self, node: Repeat) -> Regex | None:
        """The regex for `((?!words).)*` at the end of the text, or None if the repeat has another form.

        It says that the words are found nowhere, and so stays small where the repeat's automaton would not.
        """
        match node.body:
            case Series((LookAhead(words, is_negated=True) as look_ahead, CharSet() as chars)):
                allowed = self.condition(look_ahead)[START]
                if not anchors_and_look_aheads(words) and allowed.is_nullable:
                    text = repeat(char_class(self._reading.ranges(chars)), node.min_count)
                    return intersection(text, complement(concat(ANY_STRING, complement(allowed))))
        return None
