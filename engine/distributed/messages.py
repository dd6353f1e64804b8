"""The commands that rank 0 sends down each follower's stdin, and the answers that come back on its stdout."""

import pickle
from collections.abc import Sequence
from typing import IO, NamedTuple

import torch

from surefoot.engine.distributed.shard import ShardConfig
from surefoot.kernels.paging import CacheSize, Restore


class LoadShard(NamedTuple):
    """The first command. It is answered with the bytes that are free on the device once the shard is loaded."""

    config: ShardConfig
    rank: int
    device: torch.device
    num_threads: int
    leader_pid: int
    rendezvous_folder: str


class Connect(NamedTuple):
    """Join the process group. It has no answer."""


class AllocateCache(NamedTuple):
    """It is answered with None."""

    size: CacheSize


class RestoreStates(NamedTuple):
    """It has no answer."""

    restores: Sequence[Restore]


class RunLayers(NamedTuple):
    """Run the layers from `start` up to `end`. It has no answer.

    Two broadcasts follow: the rows of `pack_batch`, and then the [tokens, hidden] states.
    """

    query_lengths: Sequence[int]
    context_bound: int
    table_width: int
    has_windows: bool
    has_snapshots: bool
    start: int
    end: int


Command = Connect | AllocateCache | RestoreStates | RunLayers
"""Those that may follow `LoadShard`."""


class Failure(NamedTuple):
    """The last answer of a rank that has met an error."""

    cause: str


def send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()
