"""What a request returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

from surefoot.errors import SurefootError
from surefoot.structured.notes import SchemaNote

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Logprob:
    """One token's log-probability at one position. Rank 1 is the likeliest token."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool. `arguments` is JSON text, whatever form the model wrote them in."""

    name: str
    arguments: str
    index: int = 0  # of the call in the reply
    id: str = field(default="", compare=False)  # made up at random, for the `tool_call_id` of the call's result


@dataclass(frozen=True)
class FieldReport:
    """How far one value of a JSON reply can be trusted. docs/fields.md defines each part."""

    confidence: float  # from 0 to 1, by the model's raw probabilities
    overridden: bool = False  # the grammar, a length limit or the token budget kept the model from its own choice
    span: tuple[int, int] | None = None  # a quote's start and end, in characters of the source
    doubtful: bool = False  # the model wrote a value below `min_confidence`; it is null now, if the schema allows


@dataclass
class CompletionOutput:
    """The output of one sequence: its reply, and why it ended."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # a stop token included
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or one of stop_token_ids; None for the model's own end
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    reasoning: str | None = None  # what came before reasoning_end; `text` is what came after
    cut_short: bool = False  # a constrained reply was ended or hurried by its budget, a stop string or a failure
    tool_calls: list[ToolCall] = field(default_factory=list)  # `text` is what came before them
    fields: dict[str, FieldReport] | None = None  # by JSON pointer, once the reply has ended, with `return_fields`


@dataclass
class SpeculationStats:
    """Counts of draft tokens, summed over a request's sequences.

    A draft token that breaks the grammar counts as drafted and not accepted.
    """

    target_passes: int = 0  # prefill is left out
    drafted: int = 0
    accepted: int = 0
    drafted_by_position: list[int] = field(default_factory=list)  # entry j: the passes with more than j draft tokens
    accepted_by_position: list[int] = field(default_factory=list)
    drafted_by_source: dict[str, int] = field(default_factory=dict)  # grammar, suffix, prediction, ngram or model
    accepted_by_source: dict[str, int] = field(default_factory=dict)

    def count_pass(self, sources: Sequence[str], accepted: int) -> None:
        """Counts one pass of the target. `sources` has each draft token's source; the first `accepted` were kept."""
        self.target_passes += 1
        self.drafted += len(sources)
        self.accepted += accepted
        for position, source in enumerate(sources):
            if position == len(self.drafted_by_position):
                self.drafted_by_position.append(0)
                self.accepted_by_position.append(0)
            self.drafted_by_position[position] += 1
            self.drafted_by_source[source] = self.drafted_by_source.get(source, 0) + 1
            self.accepted_by_source.setdefault(source, 0)
            if position < accepted:
                self.accepted_by_position[position] += 1
                self.accepted_by_source[source] += 1

    def add(self, other: "SpeculationStats") -> None:
        self.target_passes += other.target_passes
        self.drafted += other.drafted
        self.accepted += other.accepted
        _add_by_position(self.drafted_by_position, other.drafted_by_position)
        _add_by_position(self.accepted_by_position, other.accepted_by_position)
        for source, drafted in other.drafted_by_source.items():
            self.drafted_by_source[source] = self.drafted_by_source.get(source, 0) + drafted
            self.accepted_by_source[source] = self.accepted_by_source.get(source, 0) + other.accepted_by_source[source]

    @property
    def mean_acceptance_length(self) -> float:
        """Tokens for each pass of the target, its own token included."""
        return 1 + self.accepted / self.target_passes if self.target_passes else 1.0


def _add_by_position(totals: list[int], counts: list[int]) -> None:
    totals[:] = [total + count for total, count in zip_longest(totals, counts, fillvalue=0)]


@dataclass
class RequestMetrics:
    """When a request reached each stage, by `time.perf_counter`."""

    arrival_time: float
    first_token_time: float | None = None
    last_token_time: float | None = None
    scheduled_time: float | None = None  # when it left the queue


@dataclass
class RequestOutput:
    """The result of one request, with an output for each of its `n` sequences."""

    prompt: str | None  # after the chat template; None if it was given as token ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # None for the first token
    num_cached_tokens: int = 0
    grammar_backend: str | None = None
    schema_notes: list[SchemaNote] = field(default_factory=list)
    error: SurefootError | None = None  # why an output's finish_reason is "error"

    @property
    def finished(self) -> bool:
        return all(output.finish_reason is not None for output in self.outputs)
