"""Sampling noise, as a stateless hash of (seed, counter, token id). Every backend computes these same integers.

The seed and the counter are hashed to a 64-bit key by SplitMix64's finalizer. The key and each token id then go through
a 32-bit mixer, because vector units multiply 32-bit integers natively. Torch's int64 stands in for both unsigned types.
"""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment


def _signed(constant: int) -> int:
    """The int64 that has the bits of this uint64."""
    return constant - (1 << 64) if constant >> 63 else constant


def _logical_shift_right(x: Tensor, bits: int) -> Tensor:
    """Shifts zeros in, where torch's `>>` would copy the sign bit."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _mix64(x: Tensor) -> Tensor:
    x = (x ^ _logical_shift_right(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _logical_shift_right(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _logical_shift_right(x, 31)


def _mix32(x: Tensor) -> Tensor:
    x = x & _LOW_32
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _LOW_32
    x = ((x ^ (x >> 15)) * 0x846CA68B) & _LOW_32
    return x ^ (x >> 16)


def _key(seeds: Tensor, counters: Tensor) -> Tensor:
    return _mix64(seeds + _mix64(counters + _signed(_GOLDEN_GAMMA)))


def uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """One number in [0, 1) for each pair of a seed and a counter, made from the top 24 bits of their key."""
    return _logical_shift_right(_key(seeds, counters), 40).float() * 2.0**-24


def gumbel(seeds: Tensor, counters: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab_size] standard Gumbel noise, from [rows] seeds and counters."""
    key = _key(seeds, counters)[:, None]
    token_ids = torch.arange(vocab_size, device=seeds.device)
    bits = _mix32(_mix32(token_ids ^ key) + _logical_shift_right(key, 32))
    u = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)  # strictly between 0 and 1
    # With 1 - u in place of u, the large values that decide a draw come from small u, where floats are dense.
    return -torch.log(-torch.log1p(-u))
