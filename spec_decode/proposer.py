"""What a proposer is given and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from surefoot.sampling.state import SamplingMetadata
from surefoot.structured.masks import StepMasks
from surefoot.structured.matcher import Matcher

PAD_INDEX = -1
"""The owner of a dummy, which pads a batch to a shape that a graph has."""


class SequenceView(Protocol):
    """A reply in progress, as a proposer sees it."""

    tokens: list[int]  # the prompt and the reply, as far as the host has read it
    max_length: int
    sampling: SamplingMetadata
    matcher: Matcher | None
    salt: bytes  # what it leaves behind may serve only replies with the same
    num_computed_tokens: int  # positions that the target is known to have been through
    num_draft_computed_tokens: int  # positions known to be in the drafter's own cache; the drafter keeps this up


class BatchEntry(NamedTuple):
    """A reply's place in one step."""

    reply: SequenceView
    slot: int
    end_bound: int  # on its confirmed tokens, or in a prefill on those that this step reaches
    is_up_to_date: bool  # whether the host has all of its confirmed tokens, as it does if no step is in flight


class Load(NamedTuple):
    """The size of a forward pass."""

    rows: int  # drafts included
    sequences: int  # that a token is drawn for
    drafts: int = 0


@dataclass(frozen=True)
class Round:
    """The sequences that get a token in this step."""

    seats: Sequence[BatchEntry]
    limits: Sequence[int]  # most drafts for each; may be 0
    masks: StepMasks
    length_bound: int  # no slot in the step is longer, drafts included
    load: Load  # the target's, before any drafts


class Result(NamedTuple):
    """What the target made of one draft."""

    tokens: Sequence[int]
    accepted: int


Review = Callable[[Sequence[Result | None]], None]
"""Called before the replies take their tokens, with None for any that has left meanwhile."""


@dataclass(frozen=True)
class Draft:
    """A chain of guesses for each sequence of a round, as the host knows it. The tokens stay on the device."""

    bounds: Sequence[int]  # on the lengths; `Rig.cuts` may shorten them
    draft_prob_rows: Mapping[tuple[int, int], int] = field(
        default_factory=dict
    )  # of `Rig.draft_probs`, by place; others are certain
    sources: Sequence[Sequence[str]] = ()  # of each token, and of a last one that the grammar refused
    review: Review | None = None


class Proposer(ABC):
    @abstractmethod
    def propose(self, round_: Round) -> Draft:
        """Drafts, stages each token in the slot state, and hands it to `round_.masks`.

        Whether a chain goes on, and from which source, must be settled before its next token is drawn, never by
        what was drawn.
        """

    def prefill(self, prefills: Sequence[BatchEntry], length_bound: int) -> None:
        """A chance to read prompts while the target does."""
        return

    def clock(self, load: Load, seconds: float) -> None:
        """Told how long each of the target's steps took, drafting aside."""
        return
