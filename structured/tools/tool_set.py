"""The tools of one request."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from surefoot.structured.compile.special_tokens import special_token_text
from surefoot.structured.constraint import CompileJob, Constraint
from surefoot.structured.tools.formats import CallFormat, spellings


@dataclass(frozen=True)
class ToolSet:
    """The tools that a reply may call, and how."""

    call_format: CallFormat
    schemas: Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by the tool's name
    is_required: bool  # the reply must call a tool
    is_parallel: bool  # the reply may make several calls
    lenient_names: frozenset[str] = frozenset()  # of the tools that are marked `strict: false`
    options: Mapping[str, Any] = field(default_factory=dict)  # those of `structured_outputs` that apply to a schema

    def job(self, name: str) -> CompileJob:
        """The job that compiles a tool's schema. Its keys come in any order, unless an option says otherwise."""
        schema = dict(self.schemas[name])
        schema.pop("nullable", None)  # the arguments are never null
        options = {"key_order": "any", **self.options}
        if name in self.lenient_names:
            options["strict"] = False
        job = Constraint(json={"type": "object", **schema}, **options).job
        style = job.style._replace(any_value_escapes=True)
        if self.call_format.arguments is None:
            return job._replace(style=style)
        # The translation into JSON puts a space after a colon and a comma.
        return job._replace(style=style._replace(max_whitespace=max(1, style.max_whitespace)), is_translated=True)

    def fixed_text(self, answer: CompileJob | None, token_bytes: Sequence[bytes]) -> str:
        """The text, JSON-escaped, whose special tokens the reply may generate. `answer` is its other constraint."""
        text = json.dumps(spellings(self.call_format))
        return text if answer is None else text + special_token_text(answer, token_bytes)
