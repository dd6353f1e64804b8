"""A request's tools, compiled."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from surefoot.errors import GrammarError
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.constraint import CompileJob
from surefoot.structured.matcher import Matcher, MatcherOptions
from surefoot.structured.matching.hints import CallHints, DraftHints
from surefoot.structured.matching.timer import MaskTimer
from surefoot.structured.notes import SchemaNote
from surefoot.structured.quotes.annotation import QUOTE_KEYWORD
from surefoot.structured.quotes.binding import NoQuoteError
from surefoot.structured.quotes.source import Source
from surefoot.structured.quotes.spans import Quotes
from surefoot.structured.tools.argument_masks import ArgumentMasks
from surefoot.structured.tools.boundary_tokens import BoundaryTokens
from surefoot.structured.tools.formats import CallFormat
from surefoot.structured.tools.parser import CallParser
from surefoot.structured.tools.reader import CallReader
from surefoot.structured.tools.recognizer import CallRecognizer
from surefoot.structured.tools.syntax import CallSyntax
from surefoot.structured.tools.tool_set import ToolSet
from surefoot.structured.tools.value_types import ArgumentTypes

_CACHED_SYNTAXES = 8

Compile = Callable[[CompileJob], CompiledGrammar]


class CompiledTools:
    """Takes the place of a `CompiledGrammar` for a request with tools, and is its own validator.

    Each tool's schema is compiled alone, so its references stay within it. `answer` constrains a reply with no call.
    `argument_masks` is for a format whose arguments are not JSON.
    """

    def __init__(
        self,
        tools: ToolSet,
        answer: CompileJob | None,
        boundary_tokens: BoundaryTokens,
        argument_masks: ArgumentMasks | None,
        compile_job: Compile,
    ) -> None:
        self._boundary_tokens = boundary_tokens
        self._argument_masks = argument_masks
        self._tool_set = tools
        self._answer = None if answer is None else compile_job(answer)
        self._answer_kind = None if answer is None else answer.kind
        by_name = {name: _compile_tool(tools, name, compile_job) for name in tools.schemas}
        self._offer(by_name, tools.is_required)
        self.vocabulary = boundary_tokens.vocabulary
        self.backend = self._tools[0].backend
        self.quotes: Quotes | None = None
        self.notes = [] if self._answer is None else list(self._answer.notes)
        for name, tool in by_name.items():
            self.notes += [replace(note, reason=f"{note.reason} (in the tool {name!r})") for note in tool.notes]

    def _offer(self, by_name: Mapping[str, CompiledGrammar], is_required: bool) -> None:
        self._tools = list(by_name.values())
        self._syntax = _call_syntax(
            self._tool_set.call_format,
            tuple((name, tool.argument_types) for name, tool in by_name.items()),
            is_required,
            self._tool_set.is_parallel,
            self._answer_kind,
            not self._boundary_tokens.has_special_trigger,
        )

    @property
    def validator(self) -> "CompiledTools":
        return self

    def with_source(self, source: Source | None, seconds: float) -> "CompiledTools":
        """These tools for one request. A tool, or the answer, is left out if it needs a quote that `source` lacks."""
        parts: dict[str | None, CompiledGrammar] = dict(zip(self._syntax.tool_names, self._tools, strict=True))
        if self._answer is not None and not self._tool_set.is_required:
            parts[None] = self._answer
        if not any(part.has_quotes for part in parts.values()):
            return self
        bound = copy.copy(self)
        form = self._tool_set.call_format.arguments
        in_calls = source if source is None or form is None else source.barring(form.closing_tag)
        usable = {}
        errors = {}
        for name, part in parts.items():
            try:
                usable[name] = part.with_source(source if name is None else in_calls, seconds)
            except NoQuoteError as error:
                errors[name] = error
        if not usable and (self._tool_set.is_required or self._answer is not None):
            name, cause = next(iter(errors.items()))
            raise NoQuoteError(f"the tool {name!r} cannot be called: {cause}")
        bound.notes = [*self.notes, *map(_left_out_note, errors)]
        bound._answer = usable.get(None, self._answer)
        tools = {name: part for name, part in usable.items() if name is not None}
        bound._offer(tools, self._tool_set.is_required or None in errors)
        assert source is not None
        parsers = {name: part.quotes.parsers[None] for name, part in usable.items() if part.quotes is not None}
        bound.quotes = Quotes(source, parsers)
        return bound

    def matcher(self, options: MatcherOptions) -> Matcher:
        """A new matcher for one sequence."""
        start = CallReader.at_start(self._syntax)
        timer = MaskTimer()
        answer_matcher = None
        if self._answer is not None and not start.is_calling:
            answer_matcher = self._answer.part_matcher(options, timer)
        recognizer = CallRecognizer(
            start,
            self._boundary_tokens,
            self._argument_masks,
            lambda idx: self._tools[idx].part_matcher(options, timer),
            answer_matcher,
        )
        hints = DraftHints(
            schema_summary=None if self._answer is None else self._answer.schema_summary,
            calls=CallHints(start, [tool.schema_summary for tool in self._tools]),
            source=None if self.quotes is None else self.quotes.source,
        )
        return Matcher(self.vocabulary, recognizer, None, options, hints, timer)

    def validator_of(self, tool_idx: int | None) -> object:
        """The validator of a tool's arguments, or with None, of the answer."""
        grammar = self._answer if tool_idx is None else self._tools[tool_idx]
        return None if grammar is None else grammar.validator

    def validate(self, text: str) -> str | None:
        """Checks each call's arguments, or else the answer, against its schema. Returns the first error, if any."""
        content, calls = CallParser(self._syntax).push(text, is_last=True)
        values = [(self._tools[call.tool_idx or 0], call.arguments) for call in calls]
        if not calls and self._answer is not None:
            values = [(self._answer, content)]
        for grammar, value in values:
            error = None if grammar.validator is None else grammar.validator.validate(value)
            if error:
                return error
        return None


def _left_out_note(name: str | None) -> SchemaNote:
    what = "the reply must call a tool" if name is None else f"the tool {name!r} cannot be called"
    return SchemaNote("narrowed", QUOTE_KEYWORD, "#", f"the source lacks a span that it needs, so {what}")


@functools.lru_cache(_CACHED_SYNTAXES)
def _call_syntax(call_format: CallFormat, tools: tuple[tuple[str, ArgumentTypes], ...], *options: Any) -> CallSyntax:
    """Cached, as an agent sends the same tools with each turn, and their trie may be large."""
    return CallSyntax(call_format, dict(tools), *options)


def _compile_tool(tools: ToolSet, name: str, compile_job: Compile) -> CompiledGrammar:
    form = tools.call_format.arguments
    try:
        compiled = compile_job(tools.job(name))
        allows_object = compiled.grammar_matcher().consume_bytes(b"{")
        if not allows_object:
            raise GrammarError("they must be a JSON object; wrap them in one")
        for key, _ in compiled.argument_types.by_key:
            if form is not None and form.assign in key:
                raise GrammarError(f"this model ends a key at {form.assign!r}, so it cannot write {key!r}; rename that")
    except GrammarError as error:
        raise GrammarError(f"the parameters of the tool {name!r} are refused: {error}") from None
    return compiled
