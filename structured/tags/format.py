"""Reads a structural tag, and compiles each schema, pattern and grammar in it."""

from typing import Any

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import Lark, Rules
from surefoot.structured.compile.regex_rules import pattern_to_rules
from surefoot.structured.constraint import CompileJob, JsonStyle
from surefoot.structured.gbnf.translate import translate_gbnf
from surefoot.structured.json_schema.compile_schema import CompiledSchema, compile_schema
from surefoot.structured.json_schema.sources import schema_text
from surefoot.structured.lark.schemas import with_schemas_compiled
from surefoot.structured.lark.source import split_source
from surefoot.structured.notes import SchemaNote

_GRAMMAR_KEYS = {"type", "grammar", "syntax"}


class TagFormat:
    """A tag's `format`, as xgrammar defines it, with our rules in place of each schema, pattern and GBNF grammar.

    Without `has_guard`, a keyword that only the guard can enforce is refused, or dropped if the job is not strict.
    """

    def __init__(self, tag: Any, job: CompileJob, has_guard: bool) -> None:
        self.notes: list[SchemaNote] = []
        self.schemas: list[CompiledSchema[Rules]] = []
        self._job = job
        self._has_guard = has_guard
        self.format = self._convert(_format_of(tag))

    @property
    def needs_guard(self) -> bool:
        return any(schema.shapes.guarded_nodes for schema in self.schemas)

    def _convert(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._convert(child) for child in node]
        if not isinstance(node, dict):
            return node
        if "json_schema" in node:
            return self._convert_schema(node)
        if node.get("type") == "regex" and node.keys() == {"type", "pattern"} and isinstance(node["pattern"], str):
            return pattern_to_rules(node["pattern"])
        if node.get("type", "grammar") == "grammar" and isinstance(node.get("grammar"), str):
            if node.get("syntax", "ebnf") == "ebnf" and node.keys() <= _GRAMMAR_KEYS:
                return translate_gbnf(node["grammar"], self.notes)
            if node.get("syntax") == "lark" and "%json" in node["grammar"] and node.keys() <= _GRAMMAR_KEYS:
                return self._convert_lark(node["grammar"])
        return {key: self._convert(child) for key, child in node.items()}

    def _convert_schema(self, node: dict[str, Any]) -> Rules:
        if not _is_plain_json_node(node):
            raise GrammarError(
                "a schema in a structural tag can be enforced only as plain JSON; drop its style and options"
            )
        return self._compile_schema(schema_text(node["json_schema"]), self._job.style)

    def _convert_lark(self, text: str) -> Rules | Lark:
        source = split_source(text, self._job.style, self.notes)
        schema = source.only_schema
        if schema is not None:
            return self._compile_schema(schema.text, schema.style)
        return with_schemas_compiled(source, self._job.strict, self.notes)

    def _compile_schema(self, text: str, style: JsonStyle) -> Rules:
        schema = compile_schema(text, style, self._job.strict, lambda rules: rules, self._has_guard)
        self.notes += schema.notes
        self.schemas.append(schema)
        return schema.built


def _format_of(tag: Any) -> Any:
    """A structural tag's `format`. The older `structures` and `triggers` are converted."""
    keys = tag.keys() - {"type"} if isinstance(tag, dict) else set()
    if keys == {"format"}:
        return tag["format"]
    if keys == {"structures", "triggers"} and _are_structures(tag["structures"]):
        tags = [
            {
                "begin": structure["begin"],
                "end": structure["end"],
                "content": {"type": "json_schema", "json_schema": structure["schema"]},
            }
            for structure in tag["structures"]
        ]
        return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
    raise GrammarError(
        "the structural tag is malformed; give 'format', or 'triggers' and 'structures' of begin, schema and end"
    )


def _are_structures(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and item.keys() == {"begin", "schema", "end"} for item in value
    )


def _is_plain_json_node(node: dict[str, Any]) -> bool:
    return (
        node.keys() - {"style"} == {"type", "json_schema"}
        and node["type"] == "json_schema"
        and node.get("style", "json") == "json"
    )
