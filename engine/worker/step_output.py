"""What the device's part of a step returns to the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from surefoot.engine.fields.evidence import TokenEvidence
from surefoot.kernels.types import Fault
from surefoot.sampling.logprobs import RankedToken


@dataclass
class StepOutput:
    """What one step gave one sequence. In the middle of a chunked prefill, that is at most prompt logprobs."""

    tokens: list[int] = field(default_factory=list)  # the accepted draft tokens, then one more unless there is a fault
    num_accepted: int = 0
    draft_sources: Sequence[str] = ()  # of each draft token, accepted or not
    fault: Fault = Fault.NONE  # why no token could follow the accepted ones
    processor_error: Exception | None = None  # what a user's logits processor raised there, if that is why
    changed_by_closing: set[int] = field(default_factory=set)  # indices of tokens that were not the model's choice
    logprobs: list[Iterable[RankedToken]] = field(default_factory=list)  # for each of the tokens
    evidence: list[TokenEvidence] = field(default_factory=list)  # for each of the tokens, if fields are wanted
    prompt_logprobs: list[Iterable[RankedToken]] = field(default_factory=list)
