"""A request's tools, from their schemas to a matcher. Each schema compiles alone, so references stay within it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from surefoot.errors import GrammarError
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.constraint import CompileJob, Constraint
from surefoot.structured.matcher import Calls, Matcher, MatcherOptions
from surefoot.structured.tools.parser import CallParser
from surefoot.structured.tools.reader import CallFormat, Syntax
from surefoot.structured.tools.recognizer import CallRecognizer
from surefoot.structured.tools.tokens import CallTokens


@dataclass(frozen=True)
class Toolbox:
    form: CallFormat
    schemas: Mapping[str, Mapping[str, Any]]  # of the arguments, by the name of each tool that may be called
    is_required: bool
    is_parallel: bool

    def syntax(self, answer: CompileJob | None) -> Syntax:
        return Syntax(self.form, list(self.schemas), self.is_required, self.is_parallel, answer and answer.kind)

    def fixed_text(self, answer: CompileJob | None) -> str:
        """As JSON. The special tokens in it may be generated."""
        return json.dumps(self.form) + (answer.text if answer and answer.kind == "structural_tag" else "")


class CompiledTools:
    """Stands in for a `CompiledGrammar`, and is its own judge."""

    def __init__(
        self,
        toolbox: Toolbox,
        answer: CompileJob | None,
        tokens: CallTokens,
        compile_job: Callable[[CompileJob], CompiledGrammar],
    ) -> None:
        self.vocabulary, self.validator, self._tokens = tokens.vocabulary, self, tokens
        self._syntax = toolbox.syntax(answer)
        self._answer = answer and compile_job(answer)
        self._tools: list[CompiledGrammar] = []
        self.notes = list(self._answer.notes if self._answer else ())
        for name, schema in toolbox.schemas.items():
            try:
                self._tools.append(compiled := compile_job(Constraint(json={"type": "object", **schema}).job))
                if not _inner_matcher(compiled).consume_bytes(b"{"):
                    raise GrammarError("they must be a JSON object; wrap them in one")
            except GrammarError as error:
                raise GrammarError(f"the parameters of the tool {name!r} are refused: {error}") from None
            self.notes += compiled.notes
        self.backend = self._tools[0].backend

    def matcher(self, options: MatcherOptions) -> Matcher:
        start, tools = self._syntax.start, self._tools
        answer = None if self._answer is None or start.is_calling else _inner_matcher(self._answer)
        recognizer = CallRecognizer(start, self._tokens, lambda tool: _inner_matcher(tools[tool]), answer)
        calls = Calls(start, [tool.outline for tool in tools])
        return Matcher(
            self.vocabulary, recognizer, None, options, self._answer.outline if self._answer else None, calls
        )

    def validate(self, text: str) -> str | None:
        content, calls = CallParser(self._syntax).push(text, is_last=True)
        judged = [(self._tools[call.tool or 0], call.arguments) for call in calls]
        judged = judged or ([(self._answer, content)] if self._answer else [])
        objections = (each.validator.validate(part) for each, part in judged if each.validator)
        return next(filter(None, objections), None)


def _inner_matcher(compiled: CompiledGrammar) -> Matcher:
    return compiled.matcher(MatcherOptions((), compiled.vocabulary.minimal_tokenizer()))
