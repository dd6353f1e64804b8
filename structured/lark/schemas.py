"""Compiles the `%json` schemas that are part of a Lark grammar."""

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import Lark, Rules
from surefoot.structured.json_schema.compile_schema import compile_schema
from surefoot.structured.lark.source import InlineSchema, LarkSource
from surefoot.structured.notes import SchemaNote


def with_schemas_compiled(source: LarkSource, strict: bool, notes: list[SchemaNote]) -> Lark:
    """The grammar with our rules in place of each schema. No guard runs behind them. Adds to `notes`."""
    return Lark([piece if isinstance(piece, str) else _rules(piece, strict, notes) for piece in source.pieces])


def _rules(schema: InlineSchema, strict: bool, notes: list[SchemaNote]) -> Rules:
    try:
        compiled = compile_schema(schema.text, schema.style, strict, lambda rules: rules, has_guard=False)
    except GrammarError as error:
        raise GrammarError(f"%json on line {schema.line} is refused: {error}") from None
    notes += compiled.notes
    return compiled.built
