"""Compiles a constraint. This is the part that may take long or crash, so it runs in a worker process."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from surefoot.errors import GrammarError, one_line
from surefoot.structured.backends.interface import (
    ROOT,
    Backend,
    DeclinedError,
    Ebnf,
    GrammarSource,
    Lark,
    Rules,
    StructuralTag,
)
from surefoot.structured.backends.select import backends_to_try
from surefoot.structured.constraint import BackendName, CompileJob
from surefoot.structured.json_schema.compile_schema import compile_schema
from surefoot.structured.json_schema.shapes import ShapeGraph
from surefoot.structured.json_schema.sources import schema_text
from surefoot.structured.json_schema.summary import SchemaSummary, summarize
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import EPSILON, Regex, literal, rule_ref, union

GetBackend = Callable[[BackendName], Backend]


class CompileResult(NamedTuple):
    """What a worker sends back to the engine's process."""

    backend: BackendName
    compiled: Any  # for that backend's `load`
    notes: list[SchemaNote]
    schema: tuple[Any, str] | None = None  # for the validator: the schema as enforced, and its JSON Schema version
    shapes: ShapeGraph | None = None  # for the guard, if one is needed
    schema_summary: SchemaSummary | None = None  # for lookup drafters


def compile_constraint(job: CompileJob, get_backend: GetBackend) -> CompileResult:
    try:
        if job.kind == "json":
            return _compile_schema(job, get_backend)
        notes: list[SchemaNote] = []
        backend, compiled = _compile_source(job, get_backend, _grammar_source(job, notes))
        return CompileResult(backend, compiled, notes)
    except DeclinedError as error:
        if job.backend == "auto":
            raise GrammarError(f"the constraint does not compile ({error}); correct it") from None
        raise GrammarError(f"that backend cannot enforce the constraint ({error}); set backend to auto") from None


def _compile_schema(job: CompileJob, get_backend: GetBackend) -> CompileResult:
    compile_rules = functools.partial(_compile_source, job, get_backend)
    schema, shapes, notes, (backend, compiled) = compile_schema(job.text, job.style, job.strict, compile_rules)
    needs_guard = bool(shapes.guarded_nodes) or job.closes
    return CompileResult(
        backend,
        compiled,
        notes,
        schema=(schema.contents, schema.draft),
        shapes=shapes if needs_guard else None,
        schema_summary=summarize(shapes),
    )


def _compile_source(job: CompileJob, get_backend: GetBackend, source: GrammarSource) -> tuple[BackendName, Any]:
    """Compiles on the first backend that accepts the source. If none does, raises the first one's refusal."""
    refusals = []
    for backend in backends_to_try(source, job.backend):
        try:
            return backend, get_backend(backend).compile(source)
        except DeclinedError as error:
            refusals.append(DeclinedError(f"{backend}: {one_line(error).rstrip('.')}", error.terminal))
    raise refusals[0]


def _grammar_source(job: CompileJob, notes: list[SchemaNote]) -> GrammarSource:
    """The source for any constraint but a JSON Schema. The schemas inside a structural tag add to `notes`."""
    match job.kind:
        case "ebnf":
            return Ebnf(job.text)
        case "lark":
            return Lark(job.text)
        case "regex":
            return _pattern_to_rules(job.text)
        case "choice":
            return _regex_to_rules(union(*map(literal, json.loads(job.text))), "the choices")
    return StructuralTag(_schemas_to_rules(_tag_format(json.loads(job.text)), job, notes))


def _pattern_to_rules(pattern: str) -> Rules:
    try:
        return _regex_to_rules(patterns.fullmatch_regex(pattern), "the regex")
    except patterns.InvalidPatternError as error:
        raise GrammarError(f"the regex cannot be read ({error}); correct it") from None
    except patterns.UnsupportedPatternError as error:
        raise GrammarError(f"the regex has {error}, which cannot be enforced; rewrite it without that") from None


def _regex_to_rules(regex: Regex, description: str) -> Rules:
    """A grammar of one terminal. `description` names the constraint in an error."""
    if regex.shortest_match is None:
        raise GrammarError(f"no text matches {description}; correct it")
    if regex is EPSILON:
        return Rules({ROOT: EPSILON}, {})
    return Rules({ROOT: rule_ref("TEXT")}, {"TEXT": regex})


def _tag_format(tag: Any) -> Any:
    """A structural tag's `format`, as xgrammar defines it. The older `structures` and `triggers` are converted."""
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


def _schemas_to_rules(node: Any, job: CompileJob, notes: list[SchemaNote]) -> Any:
    """Copies a structural tag's format, with `Rules` in place of each schema and pattern."""
    if isinstance(node, list):
        return [_schemas_to_rules(child, job, notes) for child in node]
    if not isinstance(node, dict):
        return node
    if "json_schema" in node:
        if not _is_plain_json_node(node):
            raise GrammarError(
                "a schema in a structural tag can be enforced only as plain JSON; drop its style and options"
            )
        schema = schema_text(node["json_schema"])
        analysis = compile_schema(schema, job.style, job.strict, lambda rules: rules, has_guard=False)
        notes += analysis.notes
        return analysis.built
    if node.get("type") == "regex" and node.keys() == {"type", "pattern"} and isinstance(node["pattern"], str):
        return _pattern_to_rules(node["pattern"])
    return {key: _schemas_to_rules(child, job, notes) for key, child in node.items()}


def _is_plain_json_node(node: dict[str, Any]) -> bool:
    return (
        node.keys() - {"style"} == {"type", "json_schema"}
        and node["type"] == "json_schema"
        and node.get("style", "json") == "json"
    )
