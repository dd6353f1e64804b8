"""The interface of a drafter that runs on the device."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.runtime.inputs import PaddedBatch
from surefoot.sampling.batch import StepBatch
from surefoot.spec_decode.types import BlockShape, DraftResult, DrawCall, HiddenStateSink, PassSize

Offsets = Mapping[int, int]
"""By seq_idx, how many draft tokens a sequence has so far. They are in the draft buffer, and may be from any source."""


class Drafter(ABC):
    """A source of draft tokens on the device. It lasts as long as the engine, and declares what it needs of it."""

    source: str
    """Its name in the acceptance statistics."""
    prior_acceptance: float
    """The acceptance rate to assume until one has been measured."""
    samples_tokens = False
    """Whether it draws tokens from a distribution, which the verifier then needs, rather than copying them."""
    is_fallback = False
    """Whether it only stands in for the lookup drafters, in steps that do without them."""
    context_length: int | None = None
    """The most positions that it can run, if it has a limit."""
    lookahead = 0
    """Its KV at position i depends on the token at i + lookahead. The prefix cache's hashes must cover that token."""
    is_recurrent = False
    """Whether it has a state for each sequence. It takes no snapshots, so it runs every prompt from its start."""
    block: BlockShape | None = None
    """Given if one pass predicts a whole draft, so that the tuner prices that pass once."""
    hidden_state_sink: HiddenStateSink | None = None
    """Receives the target's aux hidden states in every pass, and says from which layers."""

    @abstractmethod
    def begin(self, batch: StepBatch) -> "DraftSession":
        """Starts drafting for one step."""

    @property
    def cache_cost(self) -> CacheCost:
        """The memory that it keeps for each block of the target's KV cache, and for each sequence."""
        return CacheCost()

    def allocate_cache(self, size: CacheSize) -> None:
        return

    def profile_run(self) -> None:
        """Runs its largest pass, so that the engine can measure the memory that this takes."""
        return

    def warm_up(self, batch: StepBatch, query_lens: Sequence[int]) -> None:
        """Launches each of its passes that can have these rows, on padding alone, to compile and capture it."""
        return

    def prefill(self, batch: StepBatch, seq_indices: Sequence[int]) -> int:
        """Fills its KV cache for sequences that the target is prefilling. Returns the number of rows that it ran."""
        return 0


class DraftSession(ABC):
    """A drafter's work in one step: `run` is the costly pass, and `draw` takes one token from its output.

    An autoregressive drafter needs a run before each draw. A drafter that predicts several positions in one pass says
    so through `needs_run`, and is charged for that pass once. Either way tokens are drawn from left to right, so that
    masks, penalties and draft probabilities are exact.
    """

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter

    @abstractmethod
    def run(self, offsets: Offsets) -> PassSize:
        """Launches the pass after which each sequence can draw at its offset. Returns its size, for the tuner."""

    @abstractmethod
    def draw(self, padded: PaddedBatch, offsets: Sequence[int], masked: bool) -> DrawCall:
        """Returns the stage that draws each sequence's token at its offset, under the grammar's masks if `masked`.

        A drafter that samples must give the very scores that it drew from, and must draw with the right noise.
        `SamplingDrafter.draw_stage` does both. A copied token may be any token.
        """

    def needs_run(self, seq_idx: int, offset: int) -> bool:
        """Whether a draw at this offset needs another pass."""
        return True

    def can_draw(self, seq_idx: int, offset: int) -> bool:
        """Whether it can draft at this offset at all."""
        return True

    def num_uncached_tokens(self, seq_idx: int) -> int:
        """The confirmed tokens that the sequence's first pass must add to the drafter's KV cache."""
        return 0

    def reserve_or_prefill(self, seq_indices: Sequence[int]) -> Sequence[int]:
        """Returns the sequences that the next pass has room for. It may prefill the others meanwhile."""
        return seq_indices

    def on_verified(self, seq_idx: int, result: DraftResult) -> None:
        """Told what the target accepted, before the sequence takes those tokens."""
        return
