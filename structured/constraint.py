"""Checks the `structured_outputs` option, and turns it into a job for the grammar compiler."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from surefoot.errors import GrammarError, OptionError, one_line
from surefoot.options import Options
from surefoot.structured.json_schema.sources import MAX_BYTES, schema_text

MAX_COMPILE_SECONDS = 10.0
BackendName = Literal["guidance", "xgrammar", "outlines"]
ConstraintKind = Literal["json", "regex", "choice", "ebnf", "lark", "structural_tag"]

_CONSTRAINT_FIELDS = ("json_schema", "json_object", "regex", "choice", "grammar", "structural_tag")
# These also apply to the schemas inside a structural tag or a Lark grammar.
_SCHEMA_OPTIONS = ("strict", "disable_additional_properties", "max_whitespace", "max_digits")
# These concern one reply, and are not part of what is compiled. They also apply to tool calls.
_REPLY_OPTIONS = ("source", "return_fields", "min_confidence")
_JSON_ONLY_OPTIONS = ("on_length", "detect_loops", "key_order", "show_schema", "penalize_structure", *_REPLY_OPTIONS)
_TOOL_OPTIONS = ("backend", "key_order", "penalize_structure", *_SCHEMA_OPTIONS)
_BACKEND_OF_PACKAGE = {"llguidance": "guidance", "outlines-core": "outlines"}
_EBNF_RULE = re.compile(r"(?<![^\r\n])[ \t]*+[\w.-]++\s*+::=")


class JsonStyle(NamedTuple):
    """The options that narrow how a schema's values are written."""

    declared_only: bool  # `disable_additional_properties`
    any_key_order: bool
    max_whitespace: int
    max_digits: int
    any_value_escapes: bool = False  # whether a value may have \u escapes even with `any_key_order`, as a tool's may
    # Only a `%json` schema sets the rest, in `x-guidance`. The first three are patterns.
    item_separator: str = ","
    key_separator: str = ":"
    whitespace_pattern: str | None = None  # takes the place of `max_whitespace`
    banned_escapes: str = ""  # the letters that may not follow a backslash

    @property
    def has_standard_punctuation(self) -> bool:
        """Whether the guard and the last check can read the text."""
        return (self.item_separator, self.key_separator, self.whitespace_pattern) == (",", ":", None)


class CompileJob(NamedTuple):
    """Everything that a compile depends on, besides the vocabulary. It is the key of the compiler's cache."""

    kind: ConstraintKind
    text: str
    style: JsonStyle
    backend: BackendName | Literal["auto"]
    strict: bool
    closes: bool  # `on_length="close"`: the value must be completed within the token limit
    is_translated: bool = False  # the JSON is a translation of a tool's arguments; see `tools/argument_masks.py`


class Constraint(Options):
    """Exactly one kind of constraint, and its options. docs/structured-output.md describes them."""

    json_schema: Any = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None
    structural_tag: Any = None

    backend: BackendName | Literal["auto"] = "auto"
    strict: bool = True
    disable_additional_properties: bool = True
    max_whitespace: int = Field(default=24, ge=0, le=256)
    max_digits: int = Field(default=20, ge=1, le=100)
    on_length: Literal["truncate", "close"] = "truncate"
    detect_loops: bool = False
    key_order: Literal["schema", "any"] = "schema"
    show_schema: bool = False
    penalize_structure: bool = False
    source: str | None = None
    return_fields: bool = False
    min_confidence: float | None = Field(default=None, ge=0, le=1)  # implies `return_fields`

    @field_validator("backend", mode="before")
    @classmethod
    def _accept_package_name(cls, value: object) -> object:
        return _BACKEND_OF_PACKAGE.get(str(value).replace("_", "-"), value)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        given = [field for field in _CONSTRAINT_FIELDS if getattr(self, field) is not None]
        if len(given) != 1:
            raise OptionError(
                "structured_outputs needs exactly one of json, json_object, regex, choice, grammar and structural_tag"
            )
        for name in self._inapplicable_options():
            # Spelling out a default is harmless: it asks for nothing, and other constraints are always strict.
            if getattr(self, name) != type(self).model_fields[name].default:
                raise OptionError(f"{name} applies only to json and json_object constraints; remove it")
        return self

    def _inapplicable_options(self) -> tuple[str, ...]:
        if self.is_json:
            return ()
        holds_schemas = self.structural_tag or "%json" in (self.grammar or "")
        return _JSON_ONLY_OPTIONS if holds_schemas else _JSON_ONLY_OPTIONS + _SCHEMA_OPTIONS

    @property
    def is_json(self) -> bool:
        return self.json_schema is not None or self.json_object is not None

    @cached_property
    def job(self) -> CompileJob:
        kind, text = self._kind_and_text()
        if len(text) > MAX_BYTES:
            raise GrammarError(f"the constraint has {len(text)} bytes, above the limit of {MAX_BYTES}; shorten it")
        style = JsonStyle(
            declared_only=self.disable_additional_properties,
            any_key_order=self.key_order == "any",
            max_whitespace=self.max_whitespace,
            max_digits=self.max_digits,
        )
        return CompileJob(kind, text, style, self.backend, self.strict, closes=self.on_length == "close")

    def _kind_and_text(self) -> tuple[ConstraintKind, str]:
        if self.is_json:
            return "json", schema_text({"type": "object"} if self.json_object else self.json_schema)
        if self.regex is not None:
            return "regex", self.regex
        if self.choice is not None:
            return "choice", json.dumps(self.choice)
        if self.grammar is not None:
            return ("ebnf" if _EBNF_RULE.search(self.grammar) else "lark"), self.grammar
        try:
            tag = self.structural_tag
            return "structural_tag", json.dumps(json.loads(tag) if isinstance(tag, str | bytes) else tag)
        except (ValueError, TypeError, RecursionError) as error:
            raise GrammarError(
                f"the structural tag is not JSON ({one_line(error)}); give a dict or JSON text"
            ) from None


def read_constraint(structured_outputs: Any) -> Constraint:
    """Builds a `Constraint` from a value that has not been checked to be a dict."""
    if not isinstance(structured_outputs, Mapping):
        raise OptionError(
            f'structured_outputs is a {type(structured_outputs).__name__}; give a dict like {{"json": schema}}'
        )
    return Constraint(**{str(key): value for key, value in structured_outputs.items()})


def has_kind(structured_outputs: Mapping[str, Any]) -> bool:
    """Whether the option holds a constraint, and not only options for one."""
    return any(structured_outputs.get(name) is not None for name in ("json", *_CONSTRAINT_FIELDS))


def split_for_tools(structured_outputs: Mapping[str, Any]) -> tuple[Constraint | None, dict[str, Any]]:
    """For a request with tools: the constraint on a reply that calls none, and the options for the tools' schemas."""
    options = {name: value for name, value in structured_outputs.items() if name in _TOOL_OPTIONS}
    if not has_kind(structured_outputs):
        answer = None
        checked = Constraint(**{**structured_outputs, "json_object": True})
    else:
        only_for_tools = {*options, *_REPLY_OPTIONS}
        only_for_tools &= set(_without_options(structured_outputs)._inapplicable_options())
        answer = checked = Constraint(
            **{name: value for name, value in structured_outputs.items() if name not in only_for_tools}
        )
    if checked.on_length == "close":
        raise OptionError('on_length="close" cannot close a tool call; leave it out, or set tool_choice to "none"')
    if checked.detect_loops:
        raise OptionError('detect_loops does not work with tools; leave it out, or set tool_choice to "none"')
    return answer, options


def applicable_options(options: Mapping[str, Any], constraint: Mapping[str, Any], has_tools: bool) -> dict[str, Any]:
    """Those of the options that mean something for a request with this constraint, which may be empty, or its tools."""
    names: set[str] = set()
    if has_kind(constraint):
        names = options.keys() - _without_options(constraint)._inapplicable_options()
    if has_tools:
        names = names.union(_TOOL_OPTIONS, _REPLY_OPTIONS) - {
            "on_length",
            "detect_loops",
        }  # a call cannot be ended early
    return {name: value for name, value in options.items() if name in names}


def _without_options(structured_outputs: Mapping[str, Any]) -> Constraint:
    kinds = ("json", *_CONSTRAINT_FIELDS)
    return Constraint(**{name: value for name, value in structured_outputs.items() if name in kinds})
