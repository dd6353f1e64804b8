"""A request between its checks and the scheduler's queue, while its grammar compiles."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from surefoot.engine.core.sequence import SequenceState
from surefoot.errors import GrammarError, OptionError, SurefootError, one_line
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.constraint import Constraint
from surefoot.structured.matcher import Matcher, MatcherOptions
from surefoot.structured.matching.text_reader import TextReader
from surefoot.structured.notes import SchemaNote
from surefoot.structured.reasoning.marker_tokens import MarkerTokens
from surefoot.structured.tools.compiled import CompiledTools

ATTACH_SECONDS_PER_STEP = 0.01
"""What all pending requests may add to a step. Each may have many replies, and a long message to read for each."""
_UNUSED_SOURCE = SchemaNote("annotation", "source", "#", "no string has x-quote, so nothing is quoted from it")


@dataclass
class PendingRequest:
    """A request that has passed the quick checks. Its sequences can be scheduled once they have their matchers."""

    seqs: Sequence[SequenceState]
    constraint: Constraint | None
    grammar: Future[CompiledGrammar] | Future[CompiledTools] | None
    reasoning: MarkerTokens | None  # set if a mask may have to start, end or follow the reasoning
    continued_text: str  # the start of the reply, if the prompt ends with it
    _reading: tuple[SequenceState, TextReader] | None = field(default=None, init=False)  # one sequence at a time
    # Where the next call goes on. With thousands of replies, looking through them again would use up its time.
    _num_attached: int = field(default=0, init=False)

    @property
    def awaited(self) -> Future[Any] | None:
        """The work in other threads that it waits for, or last waited for."""
        return (self._reading and self._reading[1].awaited) or self.grammar

    @property
    def is_ready(self) -> bool:
        return self.grammar is None or self.grammar.done()

    def cancel(self) -> None:
        """Stops waiting for the grammar. Its compile is dropped, unless another request waits for it too."""
        if self.grammar is not None:
            self.grammar.cancel()
        if self._reading is not None:
            self._reading[1].cancel()

    def attach_matchers(self, max_mask_seconds: float | None, deadline: float = inf) -> list[SequenceState] | None:
        """Gives each unfinished sequence its matcher, or fails them all if the grammar was refused. Returns them.

        If `time.monotonic()` passes `deadline` first, it returns None, and goes on at the next call. Without
        `max_mask_seconds`, no mask is late.
        """
        if self.grammar is None and self.reasoning is None:
            return self._unfinished_seqs()
        try:
            compiled = None if self.grammar is None else self.grammar.result()
            first = self._num_attached
            for index in range(first, len(self.seqs)):
                if (index > first and time.monotonic() > deadline) or not self._has_read_continued_text(deadline):
                    return None
                if not self.seqs[index].is_finished:
                    self._attach_matcher(self.seqs[index], compiled, max_mask_seconds)
                self._num_attached += 1
            if not self._has_read_continued_text(deadline):
                return None
        except Exception as error:  # whatever it is, it must fail this request alone
            seqs = self._unfinished_seqs()
            for seq in seqs:
                seq.request.error = _request_error(error)
                seq.finish("error")
            return seqs
        return self._unfinished_seqs()

    def _unfinished_seqs(self) -> list[SequenceState]:
        return [seq for seq in self.seqs if not seq.is_finished]

    def _attach_matcher(
        self, seq: SequenceState, compiled: CompiledGrammar | CompiledTools | None, max_mask_seconds: float | None
    ) -> None:
        if compiled is not None:
            seq.text.vocabulary = compiled.vocabulary
            seq.constraint.validator = compiled.validator
            seq.constraint.quotes = compiled.quotes
            seq.request.grammar_backend = compiled.backend
            seq.request.schema_notes = list(compiled.notes)
            if compiled.quotes is None and (seq.sampling.params.structured_outputs or {}).get("source") is not None:
                seq.request.schema_notes.append(_UNUSED_SOURCE)
        options = self._matcher_options(seq, has_tools=isinstance(compiled, CompiledTools))
        options = replace(options, max_mask_seconds=max_mask_seconds)
        seq.matcher = compiled.matcher(options) if compiled else Matcher(seq.text.vocabulary, None, None, options)
        if self.continued_text and max_mask_seconds is not None:
            self._reading = (seq, TextReader(seq.matcher, self.continued_text, max_mask_seconds))
        else:
            seq.constraint.answer_prefix = seq.matcher.begin(self.continued_text)

    def _has_read_continued_text(self, deadline: float) -> bool:
        """Goes on with the sequence that is reading the text, if there is one."""
        if self._reading is None:
            return True
        seq, reader = self._reading
        answer_prefix = reader.read_on(min(deadline - time.monotonic(), ATTACH_SECONDS_PER_STEP))
        if answer_prefix is None:
            return False
        seq.constraint.answer_prefix = answer_prefix
        self._reading = None
        return True

    def _matcher_options(self, seq: SequenceState, has_tools: bool) -> MatcherOptions:
        sampling = seq.sampling
        constraint = self.constraint
        allowed_ids = frozenset(sampling.params.allowed_token_ids or ()) or None
        closes = constraint is not None and constraint.job.closes

        usable_stop_ids = set(sampling.stop_ids).difference(sampling.banned_ids)
        if allowed_ids is not None:
            usable_stop_ids &= allowed_ids
        if closes and not usable_stop_ids:
            raise OptionError("closing needs a stop token, and all are banned; allow the model's end token")
        if self.reasoning is not None and set(self.reasoning.end_tokens).intersection(sampling.stop_ids):
            raise OptionError("reasoning_end holds a stop token, so nothing could follow it; give another marker")

        is_json = has_tools or (constraint is not None and constraint.is_json)
        penalizes_structure = (sampling.params.structured_outputs or {}).get("penalize_structure", False)
        unusable_ids = frozenset([*sampling.stop_ids, *sampling.banned_ids])
        return MatcherOptions(
            stop_ids=sampling.stop_ids,
            minimal_tokenizer=seq.text.vocabulary.minimal_tokenizer(unusable_ids, allowed_ids),
            close_within=seq.max_length - sampling.prompt_length if closes else None,
            loop_originals=_loop_originals(seq, constraint),
            exempts_structure=sampling.has_penalties and is_json and not penalizes_structure,
            reasoning=self.reasoning,
            max_reasoning_tokens=sampling.params.thinking_token_budget,
        )


def _loop_originals(seq: SequenceState, constraint: Constraint | None) -> list[str] | None:
    """The texts that the reply may copy a repetitive run from. None unless the request has `detect_loops`."""
    if constraint is None or not constraint.detect_loops:
        return None
    return [text for text in (seq.request.prompt, constraint.source) if text]


def _request_error(error: Exception) -> SurefootError:
    if isinstance(error, SurefootError):
        return type(error)(*error.args)  # a copy, as requests with the same grammar share its error
    return GrammarError(f"the constraint could not be started ({one_line(error)}); simplify it")
