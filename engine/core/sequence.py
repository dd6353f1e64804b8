"""One reply in progress: takes a step's tokens one at a time, so that it stops exactly where plain decoding would."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from surefoot.engine.core import scheduler
from surefoot.engine.core.detokenizer import Detokenizer
from surefoot.engine.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput
from surefoot.errors import GenerationError, one_line
from surefoot.kernels.types import Fault
from surefoot.sampling.logprobs import Ranked
from surefoot.sampling.state import SamplingMetadata
from surefoot.spec_decode.config import RuleName
from surefoot.structured.matcher import Matcher
from surefoot.structured.tokens.vocabulary import Vocabulary


class Validator(Protocol):
    def validate(self, text: str) -> str | None: ...


@dataclass
class StepOutput:
    """What one step gave one reply."""

    tokens: list[int] = field(default_factory=list)  # the accepted drafts, then one more unless there is a fault
    sources: Sequence[str] = ()  # of the drafts
    accepted: int = 0
    fault: Fault = Fault.NONE
    overruled: set[int] = field(default_factory=set)  # the tokens, by index, that were not the model's choice
    logprobs: list[Iterable[Ranked]] = field(default_factory=list)  # for each of the tokens
    prompt_logprobs: list[Iterable[Ranked]] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class SequenceState(scheduler.SchedulerSequence):
    request: RequestOutput
    output: CompletionOutput
    sampling: SamplingMetadata
    rule: RuleName
    text: Detokenizer
    thoughts: Detokenizer | None = None
    vocabulary: Vocabulary
    salt: bytes = b""
    matcher: Matcher | None = None
    validator: Validator | None = None
    answer_start: str = ""  # the part of the constrained text that is in the prompt
    sources: list[str] = field(default_factory=list)  # of each token: an accepted draft's, or "target"
    thought_tokens: int = 0
    _was_steered: bool = False

    def append_outputs(self, outcome: StepOutput, is_prefill: bool) -> None:
        request, output = self.request, self.output
        if self.unscored_from is not None and request.prompt_logprobs is not None:
            request.prompt_logprobs.extend(map(self._logprob_table, outcome.prompt_logprobs))
            done = len(request.prompt_logprobs) == self.sampling.prompt_length
            self.unscored_from = None if done else len(request.prompt_logprobs) - 1

        kept = 0
        while kept < len(outcome.tokens) and output.finish_reason is None:
            token = outcome.tokens[kept]
            if output.logprobs is not None:
                output.logprobs.append(self._logprob_table(outcome.logprobs[kept]))
                output.cumulative_logprob = (output.cumulative_logprob or 0.0) + output.logprobs[-1][token].logprob
            self._was_steered |= kept in outcome.overruled
            self.sources.append(outcome.sources[kept] if kept < outcome.accepted else "target")
            self._append(token)
            kept += 1
        if outcome.fault and output.finish_reason is None:
            self._fail(self._explain(outcome.fault), self.sampling.processor_errors.get(len(self.tokens)))
        if outcome.tokens:  # after a chunk of the prompt, they may be those of the next step, which is in flight
            self.sampling.processor_errors.clear()

        if kept:
            request.metrics.last_token_time = time.perf_counter()
            request.metrics.first_token_time = request.metrics.first_token_time or request.metrics.last_token_time
        if not is_prefill:
            # Drafts past the end of the reply were neither right nor wrong, and are not counted.
            ended_in_draft = 0 < kept <= outcome.accepted and output.finish_reason != "error"
            sources = outcome.sources[:kept] if ended_in_draft else outcome.sources
            request.speculation.count_pass(sources, min(kept, outcome.accepted))

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        output = self.output
        output.text, output.finish_reason, output.stop_reason = self.text.close(), reason, stop_reason
        # Only a stop token shows that the model, and the grammar, were done.
        output.cut_short = self.sampling.constrained and (reason != "stop" or isinstance(stop_reason, str))
        if self.thoughts is not None:
            output.reasoning = self.thoughts.close()

    def _append(self, token: int) -> None:
        params, matcher = self.sampling.params, self.matcher
        self.tokens.append(token)
        self.output.token_ids.append(token)
        is_hidden = params.skip_special_tokens and token in self.vocabulary.special_ids
        spelling = b"" if is_hidden else self.vocabulary.token_bytes[token]
        if token in self.sampling.stop_ids:
            self._stop_at(
                token, spelling if params.include_stop_str_in_output and not self.sampling.constrained else b""
            )
            return
        if matcher is not None:
            if matcher.is_thinking and self.thoughts is not None:
                if self.thoughts.push(self.vocabulary.token_bytes[token], may_stop=True):
                    self.thoughts.close()
                self.thought_tokens += 1
                spelling = matcher.answer_part(token) or b""
            if matcher.is_penalty_exempt(token):
                self.sampling.exempt_tokens.append(token)
            if not matcher.consume_token(token):
                why = matcher.failure or f"it refused token {token}, which its own mask allowed"
                self._fail(f"the grammar failed ({why}); simplify the constraint")
                return
        may_stop = len(self.output.token_ids) > params.min_tokens and not (matcher and matcher.may_be_calling)
        if stop := self.text.push(spelling, may_stop):
            self.finish("stop", stop)
        elif len(self.tokens) >= self.max_length and (
            matcher is None or matcher.options.close_within is None or self._fits()
        ):
            self.finish("length")

    def _stop_at(self, token: int, spelling: bytes) -> None:
        if self._fits():
            self.text.push(spelling, may_stop=False)
            if self._was_steered:
                self.finish("length")
            else:
                self.finish("stop", token if token in self.sampling.params.stop_token_ids else None)

    def _fits(self) -> bool:
        """Fails the reply if it does not. The grammar should make this check needless; it is what stands between a
        fault there and a silent one."""
        objection = self.validator and self.validator.validate(self.answer_start + self.text.close())
        if objection:
            self._fail(f"the reply does not fit the schema ({objection}); simplify that part of the schema")
        return not objection

    def _explain(self, fault: Fault) -> str:
        where = f"after {len(self.output.token_ids)} tokens"
        if error := self.sampling.processor_errors.get(len(self.tokens)):
            return f"a logits processor raised {type(error).__name__} {where} ({one_line(error)}); correct it"
        if self.matcher is not None and self.matcher.failure is not None:
            return f"the grammar failed {where} ({self.matcher.failure}); simplify the constraint"
        if fault == Fault.EMPTY:
            return f"dead end {where}: the constraint and the sampling options leave no token; loosen one of them"
        return f"the logits are NaN or infinite {where}; check the model's weights, dtype and any logits processor"

    def _fail(self, message: str, cause: Exception | None = None) -> None:
        self.request.error = GenerationError(message)
        self.request.error.__cause__ = cause
        self.finish("error")

    def _logprob_table(self, entries: Iterable[Ranked]) -> dict[int, Logprob]:
        spellings = self.vocabulary.token_bytes
        return {
            token: Logprob(value, rank, spellings[token].decode(errors="replace")) for token, value, rank in entries
        }
