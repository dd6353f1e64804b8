"""A compiled constraint, loaded in the engine's process."""

import copy

from surefoot.errors import OptionError
from surefoot.structured.backends.interface import Backend, BatchRecognizer, Recognizer
from surefoot.structured.compile.pipeline import CompileResult
from surefoot.structured.gbnf.tokens import StopTokenRecognizer
from surefoot.structured.guard.guard import Guard
from surefoot.structured.json_schema.validator import SchemaValidator
from surefoot.structured.matcher import Matcher, MatcherOptions
from surefoot.structured.matching.background import BackgroundRecognizer, LateMask
from surefoot.structured.matching.grammar_matcher import GrammarMatcher
from surefoot.structured.matching.hints import DraftHints
from surefoot.structured.matching.leading_space import find_spaced_starts
from surefoot.structured.matching.timer import MaskTimer
from surefoot.structured.quotes.binding import bind_graph
from surefoot.structured.quotes.source import Source
from surefoot.structured.quotes.spans import Quotes
from surefoot.structured.tags.recognizer import TagGuard, TagRecognizer
from surefoot.structured.tags.validator import TagValidator
from surefoot.structured.tokens.bitmask import mask_words
from surefoot.structured.tokens.vocabulary import Vocabulary


class CompiledGrammar:
    """A constraint bound to a vocabulary. Any number of sequences share it, each with its own matcher."""

    def __init__(self, result: CompileResult, vocabulary: Vocabulary, backend: Backend) -> None:
        self.backend = result.backend
        self.notes = result.notes
        self.schema_summary = result.schema_summary
        self.argument_types = result.argument_types
        self.vocabulary = vocabulary
        self._late_mask = LateMask()
        self.validator: SchemaValidator | TagValidator | None = None
        if result.schema is not None:
            self.validator = SchemaValidator(*result.schema)
        self._guard = None if result.shapes is None else Guard(result.shapes, vocabulary)
        self._shapes = result.shapes
        self.quotes: Quotes | None = None
        """Set by `with_source`."""
        self._tag_guard = None
        if result.tag_layout is not None:
            self.validator = TagValidator(result.tag_layout, result.tag_schemas)
            if any(result.tag_layout.shapes):
                self._tag_guard = TagGuard(result.tag_layout, vocabulary)
        self._new_backend_recognizer = backend.load(result.compiled)
        self.token_choices = result.tokens
        self.named_tokens = {
            vocabulary.grammar_bytes.index(token.encode()) if isinstance(token, str) else token
            for choice in result.tokens
            if not choice.is_negated
            for token in choice.tokens
        }
        # Found here, off the engine's thread, as a wide pattern has thousands.
        self._spaced_starts = find_spaced_starts(self.grammar_matcher()) if vocabulary.adds_leading_space else None

    @property
    def has_quotes(self) -> bool:
        """Whether it needs `with_source`. Without that, its matchers take a quote for any string."""
        return self._shapes is not None and bool(self._shapes.quote_nodes)

    def with_source(self, source: Source | None, seconds: float) -> "CompiledGrammar":
        """This grammar for one request, whose quotes are spans of `source`. It compiles nothing.

        Raises `NoQuoteError` if no reply could then fit the schema.
        """
        if not self.has_quotes:
            return self
        assert self._shapes is not None
        assert isinstance(self.validator, SchemaValidator)
        if source is None:
            raise OptionError(
                "the schema has x-quote, and there is no text to quote; give source in structured_outputs"
            )
        bound = copy.copy(self)
        bound._guard = Guard(bind_graph(self._shapes, source, seconds), self.vocabulary)
        bound.validator = self.validator.with_source(source)
        bound.quotes = Quotes(source, {None: bound._guard.parser})
        if self._spaced_starts is not None:
            bound._spaced_starts = find_spaced_starts(bound.grammar_matcher())
        return bound

    def matcher(self, options: MatcherOptions) -> Matcher:
        """A new matcher for one sequence."""
        timer = MaskTimer()
        recognizer = self._reply_recognizer(options, timer)
        hints = DraftHints(self.schema_summary, source=None if self.quotes is None else self.quotes.source)
        return Matcher(self.vocabulary, recognizer, self._guard, options, hints, timer, self._spaced_starts)

    def part_matcher(self, options: MatcherOptions, timer: MaskTimer) -> GrammarMatcher:
        """A new matcher for one part of a reply that may call tools: its answer, or a call's arguments."""
        return GrammarMatcher(self.vocabulary, self._reply_recognizer(options, timer), self._guard)

    def grammar_matcher(self) -> GrammarMatcher:
        """A new matcher for checking a text, whose masks are computed in the caller's thread."""
        return GrammarMatcher(self.vocabulary, self.recognizer(), self._guard)

    def recognizer(self) -> Recognizer:
        """A new recognizer. For a JSON Schema it admits too much, unless the guard is put behind it."""
        recognizer = self._new_backend_recognizer()
        return recognizer if self._tag_guard is None else TagRecognizer(recognizer, self._tag_guard)

    def _reply_recognizer(self, options: MatcherOptions, timer: MaskTimer) -> Recognizer:
        """A recognizer for a reply. In an engine it runs in other threads, unless its library limits its work."""
        recognizer = self.recognizer()
        if named_stop_ids := self.named_tokens.intersection(options.stop_ids):
            recognizer = StopTokenRecognizer(recognizer, named_stop_ids, self.vocabulary.size)
        if options.max_mask_seconds is None or isinstance(recognizer, BatchRecognizer):
            return recognizer
        num_words = mask_words(self.vocabulary.size + 1)
        return BackgroundRecognizer(recognizer, num_words, self._late_mask, options.max_mask_seconds, timer)
