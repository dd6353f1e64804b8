"""The plan of one step: in which way each group of sequences is drafted for."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from surefoot.sampling.batch import SequenceView


class Mode(Enum):
    """A way of drafting."""

    OFF = auto()
    """No drafts, at no cost."""
    HOST = auto()
    """The host builds the draft, from the lookup drafters and from the drafter's tokens, which are masked and read one
    by one. It needs the last step's results first."""
    DEVICE = auto()
    """The drafter drafts alone and unmasked, and the host does not wait for it. Steps can overlap."""


class Group(NamedTuple):
    """Sequences that draft alike, and so share a mode and its statistics."""

    is_constrained: bool
    has_prediction: bool

    @staticmethod
    def of(seq: SequenceView) -> "Group":
        return _GROUPS[seq.matcher is not None][bool(seq.sampling.params.prediction)]


# Made once, as each step asks for each sequence's group.
_GROUPS = [[Group(is_constrained, False), Group(is_constrained, True)] for is_constrained in (False, True)]


class Choice(NamedTuple):
    """How one group drafts in one step."""

    mode: Mode
    draft_len: int  # on the host, only a limit
    is_probe: bool = False  # made to measure the mode, rather than because it is expected to pay


NO_DRAFTS = Choice(Mode.OFF, 0)


class DraftPlan(NamedTuple):
    """Made before a step is scheduled. A group that it leaves out gets no drafts."""

    choices: Mapping[Group, Choice]
    seconds_per_token: float = 0.0  # that the best plan is expected to take, which is what an accepted token saves
    masks_are_hidden: bool = False  # whether the verifier's masks are done before the forward pass is
    is_resting: bool = False  # whether planning was skipped, as drafts have not paid lately

    @property
    def needs_host_tokens(self) -> bool:
        """Whether every step in flight must be collected first."""
        return any(choice.mode is Mode.HOST for choice in self.choices.values())

    def choice_for(self, seq: SequenceView) -> Choice:
        return self.choices.get(Group.of(seq), NO_DRAFTS) if self.choices and seq.max_draft_len else NO_DRAFTS

    def max_draft_len(self, seq: SequenceView) -> int:
        return self.choice_for(seq).draft_len


NO_PLAN = DraftPlan({})  # no sequence can be drafted for
RESTING = DraftPlan({}, is_resting=True)
