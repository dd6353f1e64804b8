"""The caches of layers that keep only what a sequence needs to go on: a window of blocks, or a recurrent state.

They do the job of the sliding window and Mamba managers in vLLM's hybrid KV cache. A prefix cache hit can go on only
from a position at which the window or the state was kept. So a prompt has resume points: block boundaries at which a
later prompt is likely to part from it.
"""

from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from surefoot.kernels.paging import BLOCK_SIZE

if TYPE_CHECKING:
    from surefoot.engine.core.scheduler import SchedulerSequence

# In blocks. Prompts share a system prompt or a document, and one of these lies past the middle of it.
_POINTS_FROM_START = [2**power for power in range(4, 18)]
# The next turn of a chat may rewrite the last few tokens, and another question about one document a few hundred.
_POINTS_FROM_END = (2, 16)


@dataclass
class TableChanges:
    """What the device must do to a slot before the sequence's next step."""

    restored_snapshot: int | None = None  # to copy to the slot's state
    new_entries: list[tuple[int, int]] = field(default_factory=list)  # columns of its row in the table, with their ids


def resume_points(seq: "SchedulerSequence", num_shared_blocks: int, last_from_start: float = inf) -> set[int]:
    """In blocks. `num_shared_blocks` is where the prompt parts from the closest one in the prefix cache."""
    if seq.cache_scope is None:
        return set()
    last = (len(seq.tokens) - 1) // BLOCK_SIZE  # the last token always runs
    points = {last}  # from which the request's other replies go on
    if seq.keeps_cache:
        points.add(num_shared_blocks)
        points.update(point for point in _POINTS_FROM_START if point <= last_from_start)
        points.update(last - distance for distance in _POINTS_FROM_END)
    return {point for point in points if 0 < point <= last}


class HybridCache:
    """What the scheduler asks of such a cache. This class is for a model that has none.

    A sequence's `block_hashes` cover every block that a method is told to be cached or computed.
    """

    @property
    def usage(self) -> float:
        """The share of it that running sequences hold."""
        return 0.0

    def longest_resumable(self, seq: "SchedulerSequence", num_blocks: int) -> int:
        """How many of the first `num_blocks`, which the other layers have cached, the sequence can go on from."""
        return num_blocks

    def can_admit(self, seq: "SchedulerSequence", num_blocks: int, num_running: int) -> bool:
        """Whether there is room for a sequence that goes on from `num_blocks`."""
        return True

    def admit(self, seq: "SchedulerSequence", num_blocks: int, num_shared_blocks: int) -> None:
        """Starts a sequence after `num_blocks`, of the `num_shared_blocks` that the other layers have cached."""

    def capacity(self, seq: "SchedulerSequence") -> float:
        """The position up to which the sequence could run now."""
        return inf

    def allocate(self, seq: "SchedulerSequence", confirmed_end: int, end: int) -> None:
        """Makes room for a step that runs up to `end`, of which the tokens before `confirmed_end` are no draft."""

    def take_changes(self, seq: "SchedulerSequence") -> TableChanges | None:
        """Returns the changes since the last call."""
        return None

    def complete(self, seq: "SchedulerSequence", confirmed_end: int) -> None:
        """Publishes and frees what it can after a step, whose tokens before `confirmed_end` were no draft."""

    def free(self, seq: "SchedulerSequence") -> None:
        return
