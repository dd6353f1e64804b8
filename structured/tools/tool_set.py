"""The tools of one request."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from surefoot.structured.compile.special_tokens import special_token_text
from surefoot.structured.constraint import CompileJob
from surefoot.structured.tools.syntax import CallFormat, CallSyntax


@dataclass(frozen=True)
class ToolSet:
    """The tools that a reply may call, and how. The methods take `answer`, the constraint on a reply with no call."""

    call_format: CallFormat
    schemas: Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by the tool's name
    is_required: bool  # the reply must call a tool
    is_parallel: bool  # the reply may make several calls

    def syntax(self, answer: CompileJob | None) -> CallSyntax:
        answer_kind = None if answer is None else answer.kind
        return CallSyntax(self.call_format, list(self.schemas), self.is_required, self.is_parallel, answer_kind)

    def fixed_text(self, answer: CompileJob | None, token_bytes: Sequence[bytes]) -> str:
        """The text, JSON-escaped, whose special tokens the reply may generate."""
        text = json.dumps(self.call_format)
        return text if answer is None else text + special_token_text(answer, token_bytes)
