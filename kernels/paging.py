"""The units of the caches. They have their own module so that the scheduler can import them without torch."""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK_SIZE = 16
"""Tokens in a KV block. It must equal BLOCK in cpu/src/api.h: the CPU kernels multiply by 16 keys at a time."""

NO_SNAPSHOT = -1
"""In a table of snapshots, marks a block at whose end none is taken."""


def blocks_for(tokens: int) -> int:
    """The number of blocks needed to hold this many tokens."""
    return -(-tokens // BLOCK_SIZE)


class Restore(NamedTuple):
    """A slot whose recurrent states are to go on from a snapshot."""

    slot: int
    snapshot: int
    position: int  # at which the snapshot was taken


@dataclass(frozen=True)
class CacheCost:
    """The bytes that a model's caches take for each of the things that `CacheSize` counts."""

    block_bytes: int = 0  # of the layers that keep every position
    window_block_bytes: int = 0  # of those whose blocks are freed behind a window
    state_bytes: int = 0  # of recurrent layers, for each sequence
    snapshot_bytes: int = 0
    window: int = 0  # the longest of those windows

    def __add__(self, other: "CacheCost") -> "CacheCost":
        return CacheCost(
            self.block_bytes + other.block_bytes,
            self.window_block_bytes + other.window_block_bytes,
            self.state_bytes + other.state_bytes,
            self.snapshot_bytes + other.snapshot_bytes,
            max(self.window, other.window),
        )


@dataclass(frozen=True)
class CacheSize:
    num_blocks: int
    num_window_blocks: int = 0
    num_states: int = 0
    num_snapshots: int = 0
