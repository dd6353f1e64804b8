"""Parses GBNF into rules.

It accepts what llama.cpp does, and also what xgrammar adds: `_` and `.` in names, a rule that goes on over several
lines, macros, rule attributes and look-ahead hints.
"""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import lark
from lark import Token

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import Macro, TokenChoice
from surefoot.structured.gbnf.escapes import read_class, read_string
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex.regex import ANY_CHAR, Regex, concat, literal, repeat, rule_ref, union

MAX_COUNT = 1 << 30
MAX_NESTING = 256
_MAX_DIGITS = 20
_SHORT_QUANTIFIERS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_TOKEN_MACROS = ("Token", "ExcludeToken")
_MACROS = (*_TOKEN_MACROS, "Regex", "Substring", "TagDispatch", "TokenTagDispatch")

# A rule ends where the next one's HEAD starts, so line breaks mean nothing.
_SYNTAX = r"""
start: rule*
rule: HEAD choice [lookahead]
lookahead: "(=" choice ")"
choice: sequence ("|" sequence)*
sequence: item*
item: atom (QUANTIFIER | counts)*
counts: "{" NAME [COMMA [NAME]] "}"
?atom: STRING | CLASS | TOKEN | NAME | DOT | "(" choice ")" | macro
macro: MACRO arguments
arguments: "(" (argument (COMMA argument)* COMMA?)? ")"
argument: (NAME EQUALS)? (STRING | NAME | arguments)

HEAD.2: /[\w.-]++/ ATTRIBUTES? /(?:\s|#[^\r\n]*+)*+::=/
ATTRIBUTES: /\[(?:[\w .,=]|"[^"\\\n]*+")*+\]/
NAME: /[\w.-]+/
STRING: /"(?:[^"\\]++|\\.)*+"/s
CLASS: /\[(?:[^\]\\]++|\\.)*+\]/s
TOKEN: /!?<[^>]*+>/
QUANTIFIER: /[*+?]/
COMMA: ","
EQUALS: "="
%declare DOT MACRO
%ignore /[ \t\r\n]+|#[^\r\n]*/
"""
_HEAD = re.compile(r'([\w.-]+)(\[(?:[^"\]]|"[^"]*")*\])?')
# Finds tokens without parsing. The other branches skip what may hold a `<`, and never fail, which keeps it linear.
_TOKEN_SCAN = re.compile(
    r'"(?:[^"\\]++|\\.)*+"?|\[(?:[^\]\\]++|\\.)*+\]?|#[^\r\n]*|(<[^>]*+>?)|Token\(([\d,\s]*+)', re.DOTALL
)


@dataclass
class ParsedGbnf:
    """A grammar as it was written. A token or a macro is a reference to an entry of `leaves`."""

    rules: dict[str, Regex] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)  # where each rule starts
    leaves: dict[str, TokenChoice | Macro] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    notes: list[SchemaNote] = field(default_factory=list)


def parse_gbnf(text: str) -> ParsedGbnf:
    """Raises `GrammarError`, with the line and column, if the text is not GBNF."""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise GrammarError(rf"the grammar has a raw NUL character on line {line}; write it as \x00")
    try:
        tree = _parser().parse(text)
    except lark.UnexpectedCharacters as error:
        problem = f"{error.char!r} is never closed" if error.char in '"[<' else f"unexpected {error.char!r}"
        raise _syntax_error(error, problem) from None
    except lark.UnexpectedToken as error:
        found = "end" if error.token.type == "$END" else repr(error.token[:40])
        raise _syntax_error(error, f"unexpected {found}") from None
    return _RuleReader(tree).grammar


def named_tokens(text: str) -> set[int | str]:
    """The tokens that a grammar names, by id or by text. It is quick, and takes any text."""
    named: set[int | str] = set()
    if "<" in text or "Token(" in text:
        for match in _TOKEN_SCAN.finditer(text):
            if match[1]:
                named.add(_token_name(match[1]))
            elif match[2]:
                named.update(map(int, re.findall(r"[0-9]{1,10}", match[2])))
    return named


def _token_name(source: str) -> int | str:
    by_id = re.fullmatch(r"<\[([0-9]{1,10})\]>", source)
    return int(by_id[1]) if by_id else source


def _syntax_error(place: Any, problem: object) -> GrammarError:
    return GrammarError(
        f"the grammar cannot be read at line {place.line}, column {place.column} ({problem}); correct it"
    )


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_SYNTAX, parser="lalr", lexer="basic", postlex=_NameResolver())


def _split_head(head: Token) -> tuple[str, str | None]:
    """A rule's name and attributes."""
    match = _HEAD.match(head)
    assert match is not None
    return match[1], match[2]


class _NameResolver(lark.lark.PostLex):
    """Decides what a name that no rule has stands for: a macro, or names around the `.` that matches any character."""

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        tokens = list(stream)
        defined = {_split_head(token)[0] for token in tokens if token.type == "HEAD"}
        depth = 0
        for token in tokens:
            depth += (token in ("(", "(=")) - (token == ")")
            if depth > MAX_NESTING:
                raise _syntax_error(token, f"groups are nested more than {MAX_NESTING} deep")
            if token.type != "NAME" or token in defined:
                yield token
            elif token in _MACROS:
                yield token.update(type="MACRO")
            else:
                for piece in re.findall(r"\.|[^.]+", token):
                    yield token.update("DOT" if piece == "." else "NAME", piece)


class _RuleReader:
    """Turns a parse tree into `grammar`."""

    def __init__(self, tree: Any) -> None:
        self.grammar = ParsedGbnf()
        self._defined = {_split_head(rule.children[0])[0] for rule in tree.children}
        self._leaf_names: dict[tuple[type, TokenChoice | Macro], str] = {}
        for rule in tree.children:
            self._read_rule(*rule.children)

    def _read_rule(self, head: Token, body: Any, lookahead: Any) -> None:
        grammar = self.grammar
        name, attributes = _split_head(head)
        if name in grammar.rules:
            self._note(name, grammar.lines[name], f"it is replaced by the rule of that name on line {head.line}")
        grammar.rules[name] = self._expression(body)
        grammar.lines[name] = head.line or 0
        grammar.attributes.pop(name, None)
        if attributes:
            grammar.attributes[name] = attributes
            if "temperature" in attributes:
                self._note(name, grammar.lines[name], "a rule's temperature has no effect; the request's is used")
        if lookahead is not None:
            self._note(name, grammar.lines[name], "its look-ahead is only a hint for xgrammar, and is left out")

    def _note(self, name: str, line: int, reason: str) -> None:
        self.grammar.notes.append(SchemaNote("annotation", name, f"line {line}", reason))

    def _expression(self, node: Any) -> Regex:
        if isinstance(node, Token):
            return self._atom(node)
        if node.data == "macro":
            return self._macro(*node.children)
        if node.data == "item":
            return self._item(*node.children)
        parts = [self._expression(child) for child in node.children]
        return union(*parts) if node.data == "choice" else concat(*parts)

    def _item(self, atom: Any, *quantifiers: Any) -> Regex:
        regex = self._expression(atom)
        for quantifier in quantifiers:
            counts = _SHORT_QUANTIFIERS[quantifier] if isinstance(quantifier, Token) else _counts(*quantifier.children)
            regex = repeat(regex, *counts)
        return regex

    def _atom(self, token: Token) -> Regex:
        match token.type:
            case "STRING":
                return literal(_string(token))
            case "CLASS":
                try:
                    return read_class(token[1:-1])
                except ValueError as error:
                    raise _syntax_error(token, error) from None
            case "TOKEN":
                return self._leaf(TokenChoice((_token_name(token.removeprefix("!")),), token.startswith("!")))
            case "DOT":
                return ANY_CHAR
        if token not in self._defined:
            raise GrammarError(f"the grammar uses {token[:60]!r} on line {token.line}, and has no such rule; define it")
        return rule_ref(str(token))

    def _leaf(self, leaf: TokenChoice | Macro) -> Regex:
        name = self._leaf_names.setdefault((type(leaf), leaf), f"<{len(self._leaf_names)}>")
        self.grammar.leaves[name] = leaf
        return rule_ref(name)

    def _macro(self, name: Token, arguments: Any) -> Regex:
        if name not in _TOKEN_MACROS:
            return self._leaf(Macro((str(name), *self._macro_pieces(arguments))))
        values: list[Any] = [argument.children for argument in arguments.children if isinstance(argument, lark.Tree)]
        if not values or not all(len(value) == 1 and isinstance(value[0], Token) for value in values):
            raise _syntax_error(name, f"{name} takes token ids")
        return self._leaf(TokenChoice(tuple(_integer(value[0]) for value in values), name == "ExcludeToken"))

    def _macro_pieces(self, arguments: Any) -> Iterator[str | Regex]:
        yield "("
        for argument in arguments.children:
            if isinstance(argument, Token):
                yield ","
                continue
            *keyword, value = argument.children
            yield "".join(keyword)
            if isinstance(value, lark.Tree):
                yield from self._macro_pieces(value)
            elif value.type == "STRING":
                yield json.dumps(_string(value), ensure_ascii=False)
            elif value in ("true", "false") or value.isdecimal():
                yield str(value)
            else:
                yield self._atom(value)
        yield ")"


def _string(token: Token) -> str:
    try:
        return read_string(token[1:-1])
    except ValueError as error:
        raise _syntax_error(token, error) from None


def _integer(token: Token) -> int:
    if not (token.isascii() and token.isdecimal() and len(token) <= _MAX_DIGITS):
        raise _syntax_error(token, f"{token[:40]!r} is not a whole number of up to {_MAX_DIGITS} digits")
    return int(token)


def _counts(first: Token, comma: Token | None, last: Token | None) -> tuple[int, int | None]:
    """The least and the most repeats of `{m}`, `{m,}` or `{m,n}`."""
    min_count = _integer(first)
    if min_count > MAX_COUNT:
        raise _syntax_error(first, f"a repeat's minimum is above {MAX_COUNT}")
    if comma is None:
        return min_count, min_count
    if last is None or last == "-1":
        return min_count, None
    if _integer(last) < min_count:
        raise _syntax_error(first, "a repeat's minimum is above its maximum")
    return min_count, _integer(last)
