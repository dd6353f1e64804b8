"""Parses a Lark grammar into rules and terminals, for `checks`. llguidance has already accepted the text."""

import functools
import json
import re
from dataclasses import dataclass, field
from typing import Any

import lark
from lark import Token

from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import (
    Regex,
    char_class,
    complement,
    concat,
    intersection,
    optional,
    repeat,
    rule_ref,
    union,
)

_SYNTAX = r"""
start: _NL? (_statement _NL?)*
_statement: definition | ignore | import | "%llguidance"
definition: HEAD choice
ignore: "%ignore" choice
import: IMPORT
choice: both (ALIAS? _OR both)* ALIAS?
both: sequence ("&" sequence)*
sequence: item*
item: atom (QUANTIFIER | COUNTS)*
?atom: NAME | STRING | REGEX | RANGE | OPAQUE | "(" choice ")" | maybe | negation | nested
maybe: "[" choice "]"
negation: "~" atom
nested: "%lark" "{" start "}"

HEAD.3: /[!?]{0,2}[\w-]++(?:::_)?[ \t]*+/ ATTRIBUTES? /[ \t]*+:(?!:)/
ATTRIBUTES: /\[(?:[^\]"\/\n]|"(?:[^"\\\n]|\\.)*+"|\/(?:[^\/\\]|\\.)++\/)*+\]/
IMPORT: /%import[^\n#\/]*/
ALIAS.2: /->[ \t]*[\w-]+/
NAME: /[\w-]++(?:::(?:\w+(?:\([^()\n]*\))?))?/
RANGE.2: /"(?:[^"\\\n]|\\.)++"[ \t]*\.\.[ \t]*"(?:[^"\\\n]|\\.)++"/
STRING: /"(?:[^"\\\n]|\\.)*+"i?/
REGEX: /\/(?:[^\/\\]|\\.)++\/[imslux]*/
OPAQUE: /<[^<>\s]+>|@[\w-]+|%json|%regex|%int_ranges/
QUANTIFIER: /[*+?]/
COUNTS.2: /~ *[0-9]{1,10}(?: *\.\. *[0-9]{1,10})?|\{ *(?=[0-9,])[0-9]{0,10} *(?:, *[0-9]{0,10} *)?\}/
_OR.2: /(?:\r?\n\s*+)?\|/
_NL: /\r?\n(?:\s|(?:#|\/\/)[^\n]*+)*+/
%ignore /[ \t\f]+|(?:#|\/\/)[^\n]*|%if[^\n|]*/
"""
_HEAD = re.compile(r"[!?]*([\w-]+)(.*)", re.DOTALL)
_SHORT_QUANTIFIERS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
# With one of these attributes, a rule is one lexeme that ends without waiting for a character that it cannot take.
_ENDS_BY_ITSELF = re.compile(r"\b(lazy|stop|suffix|max_tokens)\b")
_FLOAT = r"[0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_COMMON_TERMINALS = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_FLOAT})",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?([0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
}


class _UnknownTerminalError(Exception):
    """What a terminal matches is known only to llguidance."""


@dataclass
class ParsedLark:
    """The rules refer to a string or a regex as a terminal that is named by its own text."""

    rules: dict[str, Regex] = field(default_factory=dict)
    terminals: dict[str, Regex | None] = field(default_factory=dict)  # None if unknown, or if it ends by itself
    ignored: list[Regex | None] = field(default_factory=list)
    lines: dict[str, int] = field(default_factory=dict)
    with_temperature: list[str] = field(default_factory=list)


def parse_lark(outline: str) -> list[ParsedLark] | None:
    """The grammar and those nested in it, or None if the text has a syntax that is not known here."""
    grammars: list[ParsedLark] = []
    try:
        _Reader(_parser().parse(outline), outline, grammars)
    except (lark.UnexpectedInput, RecursionError):
        return None
    return grammars


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_SYNTAX, parser="lalr", lexer="basic")


class _Reader:
    """Turns a parse tree into a `ParsedLark`, which it appends to `grammars`."""

    def __init__(self, tree: Any, outline: str, grammars: list[ParsedLark]) -> None:
        self._grammar = ParsedLark()
        self._outline = outline
        self._grammars = grammars
        self._terminal_bodies: dict[str, Any] = {}
        self._rule_bodies: dict[str, Any] = {}
        self._terminal = functools.cache(self._read_terminal)
        self._has_long_directives = "\f" in outline
        grammars.append(self._grammar)
        for statement in tree.children:
            if statement.data == "definition":
                self._define(*statement.children)
            elif statement.data == "import":
                self._import(statement.children[0])
        for name, body in self._rule_bodies.items():
            self._grammar.rules[name] = self._expression(body, is_terminal=False)
        ignores = [statement for statement in tree.children if statement.data == "ignore"]
        self._grammar.ignored = [self._regex_or_none(ignore.children[0]) for ignore in ignores]

    def _define(self, head: Token, body: Any) -> None:
        match = _HEAD.match(head)
        assert match is not None
        name, attributes = match.groups()
        self._grammar.lines[name] = self._line(head)
        if "temperature" in attributes:
            self._grammar.with_temperature.append(name)
        if _ENDS_BY_ITSELF.search(attributes):
            self._grammar.terminals[name] = None
        elif name.isupper():
            self._terminal_bodies[name] = body
        else:
            self._rule_bodies[name] = body

    def _import(self, statement: Token) -> None:
        for name, alias in re.findall(r"\b([A-Z_]+)\b(?:\s*->\s*([\w-]+))?", statement):
            if name in _COMMON_TERMINALS:
                self._terminal_bodies[alias or name] = Token("REGEX", f"/{_COMMON_TERMINALS[name]}/")

    def _line(self, token: Token) -> int:
        return (token.line or 0) + (self._outline.count("\f", 0, token.start_pos) if self._has_long_directives else 0)

    def _regex_or_none(self, node: Any) -> Regex | None:
        try:
            return self._expression(node, is_terminal=True)
        except (_UnknownTerminalError, RecursionError):
            return None

    def _expression(self, node: Any, is_terminal: bool) -> Regex:
        """The regex for a terminal's body, or the body of a rule."""
        if isinstance(node, Token):
            return self._terminal(node.type, str(node)) if is_terminal else self._reference(node)
        if node.data == "nested":
            _Reader(node.children[0], self._outline, self._grammars)
            return self._expression(Token("OPAQUE", "%lark"), is_terminal)
        if node.data == "item":
            regex = self._expression(node.children[0], is_terminal)
            for quantifier in node.children[1:]:
                regex = repeat(regex, *_counts(quantifier))
            return regex
        children = [child for child in node.children if getattr(child, "type", None) != "ALIAS"]
        parts = [self._expression(child, is_terminal) for child in children]
        match node.data:
            case "choice":
                return union(*parts)
            case "maybe":
                return optional(parts[0])
            case "both" if is_terminal:
                return intersection(*parts)
            case "negation" if is_terminal:
                return complement(parts[0])
        return concat(*parts)

    def _reference(self, token: Token) -> Regex:
        name = token.partition("::")[0] if token.type == "NAME" else str(token)
        if name not in self._rule_bodies and name not in self._grammar.terminals:
            self._grammar.terminals[name] = self._regex_or_none(token)
            self._grammar.lines.setdefault(name, self._line(token))
        return rule_ref(name)

    def _read_terminal(self, kind: str, source: str) -> Regex:
        if kind == "NAME" and source in self._terminal_bodies:
            return self._expression(self._terminal_bodies[source], is_terminal=True)
        try:
            if kind == "RANGE":
                low, high = map(json.loads, re.findall(r'"(?:[^"\\]|\\.)+"', source))
                return char_class([(ord(low), ord(high))] if low <= high else [])
            if kind == "STRING":
                flags = "(?i)" if source.endswith("i") else ""
                return patterns.fullmatch_regex(flags + re.escape(json.loads(source.removesuffix("i"))))
            if kind == "REGEX":
                pattern, _, flags = source[1:].rpartition("/")
                return patterns.fullmatch_regex(f"(?{flags}){pattern}" if flags else pattern)
        except (ValueError, TypeError):
            pass  # Rust's syntax for regexes has more than Python's
        raise _UnknownTerminalError


def _counts(quantifier: str) -> tuple[int, int | None]:
    if quantifier in _SHORT_QUANTIFIERS:
        return _SHORT_QUANTIFIERS[quantifier]
    counts = re.split(r",|\.\.", quantifier.strip("~{}").replace(" ", ""))
    return int(counts[0] or 0), int(counts[-1]) if counts[-1] else None
