"""Compiles a constraint. This is the part that may take long or crash, so it runs in a worker process."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from surefoot.errors import GrammarError, one_line
from surefoot.structured.backends.interface import (
    Backend,
    DeclinedError,
    Ebnf,
    GrammarSource,
    StructuralTag,
    TokenChoice,
)
from surefoot.structured.backends.select import backends_to_try
from surefoot.structured.compile.regex_rules import pattern_to_rules, regex_to_rules
from surefoot.structured.constraint import BackendName, CompileJob
from surefoot.structured.gbnf.translate import translate_gbnf
from surefoot.structured.json_schema.compile_schema import compile_schema
from surefoot.structured.json_schema.shapes import ShapeGraph
from surefoot.structured.json_schema.summary import SchemaSummary, summarize
from surefoot.structured.lark.checks import check_lark
from surefoot.structured.lark.schemas import with_schemas_compiled
from surefoot.structured.lark.source import split_source
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex.regex import literal, union
from surefoot.structured.tags.format import TagFormat
from surefoot.structured.tags.layout import TagLayout, find_layout
from surefoot.structured.tools.value_types import ArgumentTypes, argument_types

GetBackend = Callable[[BackendName], Backend]


class CompileResult(NamedTuple):
    """What a worker sends back to the engine's process."""

    backend: BackendName
    compiled: Any  # for that backend's `load`
    notes: list[SchemaNote]
    schema: tuple[Any, str] | None = None  # for the validator: the schema as enforced, and its JSON Schema version
    shapes: ShapeGraph | None = None  # for the guard, if one is needed
    schema_summary: SchemaSummary | None = None  # for lookup drafters
    tag_layout: TagLayout | None = None  # for a structural tag, if it is certain where its values are
    tag_schemas: tuple[tuple[Any, str], ...] = ()  # as `schema`, for each schema of that layout
    tokens: tuple[TokenChoice, ...] = ()  # the whole tokens that a GBNF grammar asks for
    argument_types: ArgumentTypes = ArgumentTypes()  # for a schema whose JSON is translated


def compile_constraint(job: CompileJob, get_backend: GetBackend) -> CompileResult:
    try:
        if job.kind == "json":
            return _compile_schema(job, get_backend, has_source=True)
        if job.kind == "lark":
            return _compile_lark(job, get_backend)
        if job.kind == "structural_tag":
            return _compile_tag(job, get_backend)
        notes: list[SchemaNote] = []
        source = _grammar_source(job, notes)
        backend, compiled = _compile_source(job, get_backend, source)
        return CompileResult(backend, compiled, notes, tokens=source.tokens if isinstance(source, Ebnf) else ())
    except DeclinedError as error:
        if job.backend == "auto":
            raise GrammarError(f"the constraint does not compile ({error}); correct it") from None
        raise GrammarError(f"that backend cannot enforce the constraint ({error}); set backend to auto") from None


def _compile_schema(job: CompileJob, get_backend: GetBackend, has_source: bool = False) -> CompileResult:
    compile_rules = functools.partial(_compile_source, job, get_backend)
    schema, shapes, notes, (backend, compiled) = compile_schema(
        job.text, job.style, job.strict, compile_rules, has_source=has_source
    )
    needs_guard = bool(shapes.guarded_nodes) or job.closes
    return CompileResult(
        backend,
        compiled,
        notes,
        schema=(schema.contents, schema.draft),
        shapes=shapes if needs_guard else None,
        schema_summary=summarize(shapes),
        argument_types=argument_types(shapes) if job.is_translated else ArgumentTypes(),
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
    """The source for a GBNF grammar, a regex or a choice. A grammar may add to `notes`."""
    if job.kind == "ebnf":
        return translate_gbnf(job.text, notes)
    if job.kind == "regex":
        return pattern_to_rules(job.text)
    return regex_to_rules(union(*map(literal, json.loads(job.text))), "the choices")


def _compile_lark(job: CompileJob, get_backend: GetBackend) -> CompileResult:
    notes: list[SchemaNote] = []
    source = split_source(job.text, job.style, notes)
    schema = source.only_schema
    if schema is not None:  # the whole reply is its value, so the guard and the last check can run
        return _compile_schema(job._replace(kind="json", text=schema.text, style=schema.style), get_backend)
    backend, compiled = _compile_source(job, get_backend, with_schemas_compiled(source, job.strict, notes))
    check_lark(source.outline, notes)
    return CompileResult(backend, compiled, notes)


def _compile_tag(job: CompileJob, get_backend: GetBackend, has_guard: bool = True) -> CompileResult:
    tag = TagFormat(json.loads(job.text), job, has_guard)
    backend, compiled = _compile_source(job, get_backend, StructuralTag(tag.format))
    layout = None
    if has_guard and tag.schemas:
        layout = find_layout(tag.format, [(each.built, each.shapes) for each in tag.schemas])
        if layout is None and tag.needs_guard:
            return _compile_tag(job, get_backend, has_guard=False)
    if layout is None:
        return CompileResult(backend, compiled, tag.notes)
    schemas = tuple((each.schema.contents, each.schema.draft) for each in tag.schemas)
    return CompileResult(backend, compiled, tag.notes, tag_layout=layout, tag_schemas=schemas)
