"""Sets of tokens, as the kernels take them."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]
"""One bit a token, low bit first."""


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def allows(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def set_bit(mask: Mask, token: int, allowed: bool) -> None:
    if allows(mask, token) != allowed:
        mask[token >> 5] ^= 1 << (token & 31)


def packed(flags: NDArray[np.bool_]) -> Mask:
    words = np.zeros(mask_words(len(flags)), np.uint32)
    words.view(np.uint8)[: -(-len(flags) // 8)] = np.packbits(flags, bitorder="little")
    return words


def unpacked(mask: Mask, vocab_size: int) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def members(mask: Mask) -> list[int]:
    """Quick for a mask that allows few."""
    words = np.flatnonzero(mask)
    bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
    return list((words[bits >> 5] * 32 + (bits & 31)).tolist())
