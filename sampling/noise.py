"""Seeds and counters for sampling noise. The kernels get a draw's noise by hashing (seed, counter, token id).

Noise that has influenced a confirmed token must never be used again for a later one, or the distribution is skewed.
The counters here ensure that. A counter's top byte names its stream, so two streams never share noise.
"""

import hashlib
import secrets
from enum import IntEnum

from torch import Tensor

_STREAM_SHIFT = 56
_OFFSET_BITS = 16


class Stream(IntEnum):
    """An independent source of noise within one sequence."""

    COUPLED = 0  # by position: the draw that confirms a token, and under coupled verification the drafter's too
    PROPOSAL = 1  # by round: the drafter's draws under the other verification rules
    TEST = 2  # by round: those rules' acceptance tests


def sample_seed(seed: int | None, sample_index: int) -> int:
    """Returns the 64-bit seed for one of a request's `n` sequences.

    Without `seed` it is random, so unseeded sequences are independent.
    """
    key = secrets.token_bytes(16) if seed is None else f"{seed}/{sample_index}".encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little", signed=True)


def by_position(positions: Tensor) -> Tensor:
    """Returns counters of the coupled stream. The drafter and the target get the same noise at the same position."""
    return (Stream.COUPLED << _STREAM_SHIFT) + positions


def by_round(stream: Stream, lengths: Tensor, offsets: Tensor) -> Tensor:
    """Returns counters for the draft tokens at `offsets`, which are new in each round of drafting and verifying.

    A round is identified by `lengths`, the confirmed length at its start, since that only grows and survives
    preemption.
    """
    return (stream << _STREAM_SHIFT) + (lengths << _OFFSET_BITS) + offsets
