"""Takes a schema from its JSON text to a shape graph and a grammar, or says where and why that cannot be done."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import DeclinedError, Rules
from surefoot.structured.constraint import JsonStyle
from surefoot.structured.json_schema.document import SchemaDocument, UnenforceableError
from surefoot.structured.json_schema.drafts import is_keyword_in_any_draft
from surefoot.structured.json_schema.keywords import CONSTRAINING_KEYWORDS
from surefoot.structured.json_schema.pruning import prune
from surefoot.structured.json_schema.quote_keyword import check_quotes
from surefoot.structured.json_schema.rules import grammar_rules
from surefoot.structured.json_schema.shape_builder import ShapeBuilder
from surefoot.structured.json_schema.shapes import ROOT_NODE, ShapeGraph
from surefoot.structured.json_schema.unguarded import enforce_without_guard
from surefoot.structured.json_schema.unsatisfiable import pruned_subschema_notes, unsatisfiable_error
from surefoot.structured.notes import SchemaNote

Built = TypeVar("Built")


class CompiledSchema(NamedTuple, Generic[Built]):
    schema: SchemaDocument  # without the keywords that were dropped
    shapes: ShapeGraph
    notes: list[SchemaNote]
    built: Built  # what `build` made of the grammar rules


def compile_schema(
    text: str,
    style: JsonStyle,
    strict: bool,
    build: Callable[[Rules], Built],
    has_guard: bool = True,
    has_source: bool = False,
) -> CompiledSchema[Built]:
    """Compiles a schema into grammar rules, and calls `build` to hand them to a backend.

    A keyword that cannot be enforced raises `UnenforceableError`. Unless `strict`, it is dropped instead and the
    compile starts again. That includes a pattern that the backend declines, and without `has_guard` any keyword that
    only the guard can enforce, and without `has_source` a quote.
    """
    document = SchemaDocument.parse(text)
    if style.declared_only:
        _check_is_meant_as_schema(document)
    reading_notes = document.notes
    dropped: list[SchemaNote] = []
    while True:
        try:
            check_quotes(document.root, has_source)
            compiled = _compile_document(document, style, build, has_guard)
            return compiled._replace(notes=[*reading_notes, *dropped, *compiled.notes])
        except UnenforceableError as error:
            if strict or error.keyword not in error.subschema.contents:
                raise
            dropped.append(SchemaNote("dropped", error.keyword, error.subschema.pointer, error.reason))
            _drop_keyword(error)
            document = SchemaDocument(document.contents, document.draft)  # the old one has stale caches
        except RecursionError:
            raise GrammarError(
                "a reference in the schema leads back to itself with no value between; correct it"
            ) from None


def _check_is_meant_as_schema(document: SchemaDocument) -> None:
    """Refuses an object such as {"name": "string"}, which has unknown keys and constrains nothing."""
    if not isinstance(document.contents, dict) or not CONSTRAINING_KEYWORDS.isdisjoint(document.contents):
        return
    unknown = [key for key in document.contents if not is_keyword_in_any_draft(key)]
    if unknown:
        raise GrammarError(
            f"the schema would allow any value, as {unknown[0]!r} is not a keyword; give a JSON Schema, with 'type' "
            "and 'properties', or true for any value"
        )


def _compile_document(
    document: SchemaDocument, style: JsonStyle, build: Callable[[Rules], Built], has_guard: bool
) -> CompiledSchema[Built]:
    builder = ShapeBuilder(document.root, style)
    graph = builder.graph
    prune(graph)
    if not graph.instances[ROOT_NODE]:
        raise unsatisfiable_error(document.root, style)
    exact_numbers = None if has_guard else enforce_without_guard(builder)
    notes = [*builder.notes, *pruned_subschema_notes(builder)]

    rules = grammar_rules(document, graph, style, exact_numbers)
    try:
        return CompiledSchema(document, graph, notes, build(rules))
    except DeclinedError as error:
        if error.terminal is None or error.terminal not in builder.assertion_by_regex:
            raise
        assertion = builder.assertion_by_regex[error.terminal]
        raise UnenforceableError(assertion.subschema, assertion.keyword, str(error)) from None


def _drop_keyword(error: UnenforceableError) -> None:
    """Deletes the keyword from the document, in place."""
    schema = error.subschema.contents
    del schema[error.keyword]
    if error.keyword == "patternProperties":  # or additionalProperties would take over the keys that it matched
        schema.pop("additionalProperties", None)
