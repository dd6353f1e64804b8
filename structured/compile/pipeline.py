"""Compiles a constraint. This is the part that may take long or crash, so it runs in a worker process."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from surefoot.errors import GrammarError, one_line
from surefoot.structured.backends.interface import ROOT, Backend, DeclinedError, Ebnf, Lark, Rules, Source, Tags
from surefoot.structured.backends.select import candidates
from surefoot.structured.constraint import BackendName, CompileJob
from surefoot.structured.json_schema.analysis import analyse
from surefoot.structured.json_schema.outline import Outline, outline_of
from surefoot.structured.json_schema.shapes import Shapes
from surefoot.structured.json_schema.sources import schema_text
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import EMPTY, Regex, either, name, text


class CompileResult(NamedTuple):
    backend: BackendName
    compiled: Any
    notes: list[SchemaNote]
    document: tuple[Any, str] | None = None  # the schema that is enforced, and its draft
    shapes: Shapes | None = None  # if the guard is needed
    outline: Outline | None = None


def compile_constraint(job: CompileJob, backend_called: Callable[[BackendName], Backend]) -> CompileResult:
    def compiled(source: Source) -> tuple[BackendName, Any]:
        refusals = []
        for backend in candidates(source, job.backend):
            try:
                return backend, backend_called(backend).compile(source)
            except DeclinedError as error:
                refusals.append(DeclinedError(f"{backend}: {one_line(error).rstrip('.')}", error.terminal))
        raise refusals[0]

    try:
        if job.kind == "json":
            schema, shapes, notes, built = analyse(job.text, job.style, job.strict, compiled)
            guarded = shapes if shapes.watched or job.closes else None
            return CompileResult(*built, notes, (schema.document, schema.draft), guarded, outline_of(shapes))
        notes = []
        return CompileResult(*compiled(_source(job, notes)), notes)
    except DeclinedError as error:
        if job.backend == "auto":
            raise GrammarError(f"the constraint does not compile ({error}); correct it") from None
        raise GrammarError(f"that backend cannot enforce the constraint ({error}); set backend to auto") from None


def _source(job: CompileJob, notes: list[SchemaNote]) -> Source:
    match job.kind:
        case "ebnf":
            return Ebnf(job.text)
        case "lark":
            return Lark(job.text)
        case "regex":
            return _pattern_rules(job.text)
        case "choice":
            return _text_rules(either(*map(text, json.loads(job.text))), "the choices")
    return Tags(_with_rules(_tag_format(json.loads(job.text)), job, notes))


def _pattern_rules(pattern: str) -> Rules:
    try:
        return _text_rules(patterns.whole(pattern), "the regex")
    except patterns.BrokenPatternError as error:
        raise GrammarError(f"the regex cannot be read ({error}); correct it") from None
    except patterns.UnsupportedPatternError as error:
        raise GrammarError(f"the regex has {error}, which cannot be enforced; write it without") from None


def _text_rules(regex: Regex, subject: str) -> Rules:
    if regex.shortest is None:
        raise GrammarError(f"no text matches {subject}; correct it")
    return Rules({ROOT: EMPTY}, {}) if regex is EMPTY else Rules({ROOT: name("TEXT")}, {"TEXT": regex})


def _tag_format(tag: Any) -> Any:
    """xgrammar's `format`, from that or from the older `structures` and `triggers`."""
    keys = tag.keys() - {"type"} if isinstance(tag, dict) else set()
    if keys == {"format"}:
        return tag["format"]
    if keys == {"structures", "triggers"} and isinstance(tag["structures"], list):
        structures = tag["structures"]
        if all(isinstance(one, dict) and one.keys() == {"begin", "schema", "end"} for one in structures):
            contents = [{"type": "json_schema", "json_schema": one.pop("schema")} for one in structures]
            tags = [{**one, "content": content} for one, content in zip(structures, contents, strict=True)]
            return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
    raise GrammarError(
        "the structural tag is malformed; give 'format', or 'triggers' and 'structures' of begin, schema and end"
    )


def _with_rules(part: Any, job: CompileJob, notes: list[SchemaNote]) -> Any:
    if isinstance(part, list):
        return [_with_rules(inner, job, notes) for inner in part]
    if not isinstance(part, dict):
        return part
    if "json_schema" in part:
        if part.keys() - {"style"} != {"type", "json_schema"} or (part["type"], part.get("style", "json")) != (
            "json_schema",
            "json",
        ):
            raise GrammarError(
                "a schema in a structural tag can be enforced only as plain JSON; drop its style and options"
            )
        analysis = analyse(
            schema_text(part["json_schema"]), job.style, job.strict, lambda rules: rules, has_guard=False
        )
        notes += analysis.notes
        return analysis.built
    if part.get("type") == "regex" and part.keys() == {"type", "pattern"} and isinstance(part["pattern"], str):
        return _pattern_rules(part["pattern"])
    return {key: _with_rules(inner, job, notes) for key, inner in part.items()}
