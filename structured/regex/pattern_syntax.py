r"""Rewrites the syntax of other dialects (JavaScript, PCRE, Go, Java) into Python's, so that its parser can read it."""

import re
import sys
from collections.abc import Callable

from surefoot.structured.regex.char_ranges import ALPHABET, SURROGATES, Ranges, subtract
from surefoot.structured.regex.pattern_tree import InvalidPatternError, UnsupportedPatternError

SpellProperty = Callable[[str], str]
r"""Gives the members of a class in Python's syntax for a Unicode property such as \p{Lu}."""

_POSIX_CLASSES = {  # the ends of each range, in pairs
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf"""\\(?:
        (?P<property> [pP] (?: \{{\^?[\w=:&. -]{{1,80}}\}} | [A-Za-z] ) )
      | u(?P<high> [dD][89abAB]{_HEX}{{2}} ) \\u(?P<low> [dD][c-fC-F]{_HEX}{{2}} )
      | (?P<code> [ux]\{{{_HEX}{{1,8}}\}} | u{_HEX}{{4}} | U{_HEX}{{8}} )
      | c(?P<control> [A-Za-z] )
      | Q(?P<quoted> .*? ) (?: \\E | \Z )
      | N\{{[\w -]{{1,100}}\}}
      | .?
    )""",
    re.VERBOSE | re.DOTALL,
)
_POSIX_CLASS = re.compile(r"\[:(\^?)([A-Za-z]{1,20}):\]")
_COLLATION = re.compile(r"\[([.=])\w{1,20}\1\]")
_SET_OPERATION = re.compile(r"&&\[|--?\[\^?[\w-]{1,80}\]\]")
_CLASS_START = re.compile(r"\[\^?")
_REST_OF_CLASS = re.compile(r"((?:\\.|[^\]\\\[])*+)([\[\]]?)", re.DOTALL)
_COMMENT = re.compile(r"\(\?#[^)]*\)?")
_VERBOSE_COMMENT = re.compile(r"#[^\n]*")
_NAMED_GROUP = re.compile(r"\(\?<[\w$]+>")
_LEADING_FLAGS = re.compile(r"(\^?)((?:\(\?[a-zA-Z]+\))*)")


def leading_flags(pattern: str) -> str:
    """The groups such as `(?i)` that set flags for the whole pattern. Other dialects allow them after a first `^`."""
    match = _LEADING_FLAGS.match(pattern)
    return match[2] if match else ""


def to_python_syntax(pattern: str, spell_property: SpellProperty, is_schema: bool) -> str:
    """The pattern in Python's syntax. Where that and JavaScript's clash, `is_schema` favours JavaScript's."""
    flags = leading_flags(pattern)
    return flags + _Rewriter(pattern.replace(flags, "", 1), spell_property, is_schema, "x" in flags).rewrite()


def spell_ranges(ranges: Ranges) -> str:
    """The ranges as the members of a class."""
    return "".join(f"{_spell_char(low)}-{_spell_char(high)}" for low, high in ranges)


def _spell_char(code: int) -> str:
    if code > sys.maxunicode:
        raise InvalidPatternError(f"U+{code:X} is beyond Unicode")
    # No text has a lone surrogate, so one can stand for them all. That leaves the others free for `spell_property`.
    return rf"\U{SURROGATES[0] if SURROGATES[0] <= code <= SURROGATES[1] else code:08x}"


class _Rewriter:
    def __init__(self, pattern: str, spell_property: SpellProperty, is_schema: bool, is_verbose: bool) -> None:
        self._pattern = re.sub("[\ud800-\udfff]", chr(SURROGATES[0]), pattern)
        self._spell_property = spell_property
        self._is_schema = is_schema
        self._is_verbose = is_verbose
        self._position = 0

    def rewrite(self) -> str:
        pieces = []
        while self._position < len(self._pattern):
            pieces.append(self._next_piece())
        return "".join(pieces)

    def _take(self, lexeme: re.Pattern[str]) -> re.Match[str] | None:
        match = lexeme.match(self._pattern, self._position)
        if match:
            self._position = match.end()
        return match

    def _take_char(self) -> str:
        self._position += 1
        return self._pattern[self._position - 1]

    def _is_next(self, text: str) -> bool:
        return self._pattern.startswith(text, self._position)

    def _next_piece(self) -> str:
        if escape := self._take(_ESCAPE):
            if escape[0] == r"\k":
                raise UnsupportedPatternError("a back-reference")
            text = r"\Z" if escape[0] == r"\z" else self._escape(escape)
            return f"[{text}]" if escape["property"] else text
        if start := self._take(_CLASS_START):
            return self._char_class(start[0])
        if comment := self._take(_COMMENT) or (self._is_verbose and self._take(_VERBOSE_COMMENT)):
            return comment[0]
        if self._take(_NAMED_GROUP):
            return "("
        return self._take_char()

    def _escape(self, escape: re.Match[str]) -> str:
        if name := escape["property"]:
            return self._spell_property(rf"\{name[0]}{{{name[1:].strip('{}')}}}")
        if escape["high"]:
            pair = chr(int(escape["high"], 16)) + chr(int(escape["low"], 16))
            return _spell_char(ord(pair.encode("utf-16", "surrogatepass").decode("utf-16")))
        if escape["code"]:
            return _spell_char(int(escape["code"][1:].strip("{}"), 16))
        if escape["control"]:
            return _spell_char(ord(escape["control"]) % 32)
        if escape["quoted"] is not None:
            return re.escape(escape["quoted"])
        return escape[0]

    def _char_class(self, start: str) -> str:
        """Rewrites a class, whose `[` or `[^` has been taken."""
        if self._is_next("]") and self._closes_empty_class():
            self._take_char()
            return r"[^\s\S]" if start == "[" else r"[\s\S]"
        members: list[str] = []
        follows_set = False
        while self._position < len(self._pattern):
            if members and self._is_next("]"):
                return start + "".join(members) + self._take_char()
            member, is_set = self._class_member()
            # A hyphen beside a set, as in [\w-.], is itself.
            if member == "-" and follows_set:
                member = r"\-"
            if is_set and members and members[-1] == "-":
                members[-1] = r"\-"
            members.append(member)
            follows_set = is_set
        raise InvalidPatternError("unterminated character set")

    def _closes_empty_class(self) -> bool:
        """Whether the next `]` ends JavaScript's `[]` or `[^]`. To Python it is a first member, as in `[^]a]`.

        Python's reading is taken if the class then ends before another starts.
        """
        rest = _REST_OF_CLASS.match(self._pattern, self._position + 1)
        assert rest is not None
        between, bracket = rest.groups()
        if bracket == "[":  # it may be a member too, as in [^][] and [^]\s[]
            return not self._pattern.startswith("]", rest.end()) and (self._is_schema or bool(between))
        return not bracket

    def _class_member(self) -> tuple[str, bool]:
        """The next member of a class, and whether it is a set of characters."""
        if escape := self._take(_ESCAPE):
            return self._escape(escape), bool(escape["property"]) or escape[0][1:] in tuple("dDwWsS")
        if posix := self._take(_POSIX_CLASS):
            return spell_ranges(_posix_ranges(posix[2], is_negated=bool(posix[1]))), True
        # Python would read these as plain characters, and end the class at their first bracket.
        if self._take(_COLLATION):
            raise UnsupportedPatternError("a POSIX collating element")
        if self._take(_SET_OPERATION):
            raise UnsupportedPatternError("an operation on character classes")
        return self._take_char(), False


def _posix_ranges(name: str, is_negated: bool) -> Ranges:
    if name not in _POSIX_CLASSES:
        raise InvalidPatternError(f"[:{name}:] is not a POSIX class")
    ends = list(map(ord, _POSIX_CLASSES[name]))
    ranges = tuple(zip(ends[::2], ends[1::2], strict=True))
    return subtract(ALPHABET, ranges) if is_negated else ranges
