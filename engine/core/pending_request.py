"""Gives a request's replies their matchers, once its constraint has compiled."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from surefoot.engine.core.sequence import SequenceState
from surefoot.errors import GrammarError, OptionError, SurefootError, one_line
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.constraint import Constraint
from surefoot.structured.matcher import Matcher, MatcherOptions
from surefoot.structured.reasoning_end import ReasoningEnd
from surefoot.structured.tools.toolbox import CompiledTools


@dataclass(frozen=True)
class PendingRequest:
    """A request that has passed the checks that are quick, and may still be waiting for its grammar."""

    replies: Sequence[SequenceState]
    constraint: Constraint | None
    grammar: Future[CompiledGrammar] | Future[CompiledTools] | None
    marker: ReasoningEnd | None
    continued: str  # the start of the reply, if the prompt ends with it

    @property
    def is_ready(self) -> bool:
        return self.grammar is None or self.grammar.done()

    def attach_matchers(self) -> list[SequenceState]:
        """Returns the replies that were still open. Each now has its matcher, or has been refused."""
        replies = [reply for reply in self.replies if reply.output.finish_reason is None]
        try:
            compiled = self.grammar.result() if self.grammar else None
            for reply in replies if compiled or self.marker else ():
                self._constrain(reply, compiled)
        except Exception as error:  # whatever it is, it is this request's alone
            for reply in replies:
                reply.request.error = (
                    type(error)(*error.args)  # a copy, as requests with one grammar share its error
                    if isinstance(error, SurefootError)
                    else GrammarError(f"the constraint could not be started ({one_line(error)}); simplify it")
                )
                reply.finish("error")
        return replies

    def _constrain(self, reply: SequenceState, compiled: CompiledGrammar | CompiledTools | None) -> None:
        sampling, constraint = reply.sampling, self.constraint
        if compiled is not None:
            reply.vocabulary, reply.validator = compiled.vocabulary, compiled.validator
            reply.request.grammar_backend, reply.request.schema_notes = compiled.backend, list(compiled.notes)
        banned = frozenset([*sampling.stop_ids, *(word[0] for word in sampling.bad_words if len(word) == 1)])
        allowed = sampling.params.allowed_token_ids
        usable = set(sampling.stop_ids).intersection(allowed or sampling.stop_ids) - {
            w[0] for w in sampling.bad_words if len(w) == 1
        }
        if constraint and constraint.job.closes and not usable:
            raise OptionError("closing needs a stop token, and all are banned; allow the model's end token")
        if self.marker and not set(self.marker.tokens).isdisjoint(sampling.stop_ids):
            raise OptionError("reasoning_end holds a stop token, so nothing could follow it; give another marker")
        is_json = isinstance(compiled, CompiledTools) or (constraint is not None and constraint.is_json)
        options = MatcherOptions(
            stop_ids=sampling.stop_ids,
            minimal_tokenizer=reply.vocabulary.minimal_tokenizer(banned, frozenset(allowed) if allowed else None),
            close_within=reply.max_length - sampling.prompt_length if constraint and constraint.job.closes else None,
            exempts_structure=sampling.penalized and is_json and not (constraint and constraint.penalize_structure),
            marker=self.marker,
            thinking_budget=sampling.params.thinking_token_budget,
        )
        reply.matcher = compiled.matcher(options) if compiled else Matcher(reply.vocabulary, None, None, options)
        reply.answer_start = reply.matcher.begin(self.continued)
