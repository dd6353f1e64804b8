"""One sequence's state in the engine. A request with `n` replies has `n` sequences."""

from dataclasses import dataclass, field
from typing import Protocol

from surefoot.engine.core.reply_text import ReplyText
from surefoot.engine.core.scheduler import SchedulerSequence
from surefoot.engine.fields.documents import find_documents
from surefoot.engine.fields.recorder import FieldRecorder
from surefoot.engine.outputs import CompletionOutput, FinishReason, RequestOutput
from surefoot.errors import GenerationError
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.spec_decode.lookup.factory import PromptIndex
from surefoot.structured.matcher import Matcher
from surefoot.structured.quotes.spans import Quotes


class Validator(Protocol):
    def validate(self, text: str) -> str | None:
        """Returns what is wrong with a finished reply, or None if it is valid."""


@dataclass
class ConstraintState:
    """What a constrained sequence keeps beside its matcher."""

    validator: Validator | None = None
    quotes: Quotes | None = None  # set if the schema, or a tool's, has quotes
    answer_prefix: str = ""  # the start of the constrained text, if the prompt ends with it
    penalty_exempt_tokens: list[int] = field(default_factory=list)  # the reply's JSON keys and punctuation so far
    was_changed_by_closing: bool = False  # whether closing within the token budget has overridden the model


@dataclass(eq=False, kw_only=True)
class SequenceState(SchedulerSequence):
    """A sequence's parameters, grammar state and output. output_processor.py advances it."""

    request: RequestOutput
    output: CompletionOutput  # this sequence's entry in `request.outputs`
    sampling: SamplingMetadata
    text: ReplyText
    is_streamed: bool = False  # whether a reader waits for each of its tokens
    salt: bytes = b""  # a digest of cache_salt
    prompt_index: PromptIndex | None = None  # shared by the request's sequences, if they speculate
    matcher: Matcher | None = None
    constraint: ConstraintState = field(default_factory=ConstraintState)
    fields: FieldRecorder | None = None  # set if the request asks for fields
    token_sources: list[str] = field(default_factory=list)  # for each token: an accepted draft's source, or "target"

    @property
    def is_finished(self) -> bool:
        return self.output.finish_reason is not None

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        output = self.output
        output.text = self.text.close()
        if self.text.reasoning is not None:
            output.reasoning = self.text.reasoning.close()
        output.stop_reason = stop_reason
        # Only a stop token shows that the model and the grammar were done. A stop string does not.
        output.cut_short = self.sampling.constrained and (reason != "stop" or isinstance(stop_reason, str))
        if self.fields is not None and self.matcher is not None and reason in ("stop", "length"):
            self._report_fields(self.fields, self.matcher)
        output.finish_reason = reason

    def _report_fields(self, recorder: FieldRecorder, matcher: Matcher) -> None:
        """Sets the output's fields, and nulls the doubtful values in its text."""
        constraint = self.constraint
        given = constraint.answer_prefix.encode()
        text = given + self.output.text.encode()
        text, self.output.fields = recorder.report(
            text,
            num_given=len(given),
            documents=find_documents(text, matcher.call_syntax, constraint.validator),
            has_ended=self.tokens[-1] in self.sampling.stop_ids,
            token_bytes=self.text.vocabulary.token_bytes,
            quotes=constraint.quotes,
        )
        self.output.text = text[len(given) :].decode()

    def fail(self, message: str, cause: Exception | None = None) -> None:
        self.request.error = GenerationError(message, text=self.text.close())
        self.request.error.__cause__ = cause
        self.finish("error")
