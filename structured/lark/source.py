"""Splits a Lark grammar's text into what llguidance reads and the schemas that we compile."""

import json
import re
from typing import Any, NamedTuple

from surefoot.errors import GrammarError, one_line
from surefoot.structured.constraint import JsonStyle
from surefoot.structured.json_schema.keywords import CONSTRAINING_KEYWORDS
from surefoot.structured.json_schema.loose_syntax import walk
from surefoot.structured.json_schema.sources import schema_text
from surefoot.structured.lark.json_options import apply_options
from surefoot.structured.notes import SchemaNote

# The branches without a group skip what may look like one of the others: strings, comments, regexes and tokens.
_LEXEME = re.compile(
    r"""
    "(?:[^"\\\n]++|\\.)*+"? | (?:\#|//)[^\n]* | /(?:[^/\\]++|\\.)*+/? | <[^<>\s]*+
    | (?P<directive>%(?:json|regex|llguidance|int_ranges))\s*
    | (?P<name>[\w-]++)(?P<priority>[ \t]*\.[ \t]*[+-]?[0-9]+(?=[ \t]*:))?
    """,
    re.VERBOSE | re.DOTALL,
)
_ONLY_SCHEMA = re.compile(r"(?:\s|(?:#|//).*|%llguidance)*+start[ \t]*:[ \t]*%json(?:\s|(?:#|//).*)*+")
_ANNOTATION_TYPES = {
    **dict.fromkeys(("title", "description", "$comment"), str),
    **dict.fromkeys(("readOnly", "writeOnly", "deprecated"), bool),
    "examples": list,
}


class InlineSchema(NamedTuple):
    """A `%json` schema."""

    text: str
    style: JsonStyle
    line: int


class LarkSource(NamedTuple):
    pieces: list[str | InlineSchema]
    outline: str
    """The grammar for `parser`: a directive's JSON is replaced by as many form feeds as it had line breaks."""

    @property
    def only_schema(self) -> InlineSchema | None:
        """The schema, if the grammar is nothing but `start: %json ...`, and its value is written as JSON."""
        if not _ONLY_SCHEMA.fullmatch(self.outline):
            return None
        schema = next(piece for piece in self.pieces if isinstance(piece, InlineSchema))
        return schema if schema.style.has_standard_punctuation else None


def split_source(text: str, style: JsonStyle, notes: list[SchemaNote]) -> LarkSource:
    """Adds to `notes`. Raises `GrammarError` if a directive is not followed by JSON."""
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise GrammarError(f"the grammar has the lone surrogate {surrogate[0]!r}, which is not text; remove it")
    pieces: list[str | InlineSchema] = []
    outline = []
    position = 0
    num_copied = 0
    line = 1
    while match := _LEXEME.search(text, position):
        position = match.end()
        if not match["directive"] and not match["priority"]:
            continue
        before = text[num_copied : match.start()]
        line += before.count("\n")
        if match["priority"]:
            reason = "its priority is left out, so any reading of a text is allowed"
            notes.append(SchemaNote("annotation", match["name"], f"line {line}", reason))
            pieces.append(before + match["name"])
            outline.append(before + match["name"])
        else:
            value, position = _read_json(text, position, match["directive"], line)
            source = text[match.start() : position]
            pieces += [before, _inline_schema(value, style, line) if match["directive"] == "%json" else source]
            outline.append(before + match["directive"] + " " + "\f" * source.count("\n"))
            line += source.count("\n")
        num_copied = position
    rest = text[num_copied:]
    return LarkSource([*pieces, rest], "".join(outline) + rest)


def _read_json(text: str, start: int, directive: str, line: int) -> tuple[Any, int]:
    """The JSON value at `start`, and where it ends."""
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"{directive} on line {line} is not followed by JSON ({one_line(error)}); fix it") from None


def _inline_schema(schema: Any, style: JsonStyle, line: int) -> InlineSchema:
    if not isinstance(schema, dict | bool):
        raise GrammarError(f"%json on line {line} is not followed by a schema; give an object")
    _tidy(schema)
    options = schema.pop("x-guidance", {}) if isinstance(schema, dict) else {}
    if isinstance(schema, dict) and CONSTRAINING_KEYWORDS.isdisjoint(schema):
        style = style._replace(declared_only=False)  # any value, as llguidance reads it; unknown keys get a note
    return InlineSchema(schema_text(schema), apply_options(options, style, line), line)


def _tidy(root: Any) -> None:
    """Mends, in place, the faults that change nothing in a schema's meaning, and that llguidance passes over."""
    for _, schema in walk(root):
        for keyword, expected in _ANNOTATION_TYPES.items():
            if keyword in schema and not isinstance(schema[keyword], expected):
                del schema[keyword]
        for keyword in ("required", "type"):
            names = schema.get(keyword)
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                schema[keyword] = list(dict.fromkeys(names))
