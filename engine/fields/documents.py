"""Finds the JSON documents of a reply: its answer, or the arguments of each of its tool calls."""

from typing import NamedTuple

from surefoot.structured.json_schema.validator import SchemaValidator
from surefoot.structured.tools.compiled import CompiledTools
from surefoot.structured.tools.reader import CallReader, Segment
from surefoot.structured.tools.syntax import CallSyntax


class Document(NamedTuple):
    start: int  # in the reply's bytes
    validator: SchemaValidator | None
    pointer: str = ""  # under which its fields are reported
    tool_name: str | None = None


def find_documents(text: bytes, syntax: CallSyntax | None, validator: object) -> list[Document]:
    """`syntax` is set if the reply may call tools. `validator` is that of the whole reply."""
    if syntax is None or not isinstance(validator, CompiledTools):
        return [Document(0, _for_a_schema(validator))]
    calls: list[Document] = []
    reader = CallReader.at_start(syntax)
    for position in range(len(text)):
        segments: list[Segment] = []
        reader = reader.after(text[position : position + 1], segments)
        for segment in segments:
            if segment.starts_call and segment.tool_idx is not None:  # at the brace that opens its arguments
                tool_validator = _for_a_schema(validator.validator_of(segment.tool_idx))
                calls.append(Document(position, tool_validator, f"/{len(calls)}", syntax.tool_names[segment.tool_idx]))
    if not reader.is_calling and syntax.answers_in_json:
        return [Document(0, _for_a_schema(validator.validator_of(None)))]
    return calls


def _for_a_schema(validator: object) -> SchemaValidator | None:
    return validator if isinstance(validator, SchemaValidator) else None
