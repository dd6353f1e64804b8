"""Sets of tokens as bitmasks, in the layout that the kernels and the grammar libraries use."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]
"""[words]: one bit for each token, low bit first. A set bit allows the token."""


def mask_words(vocab_size: int) -> int:
    """The number of 32-bit words in a mask."""
    return (vocab_size + 31) // 32


def empty_mask(num_words: int) -> Mask:
    return np.zeros(num_words, np.uint32)


def full_mask(num_words: int) -> Mask:
    return np.full(num_words, 0xFFFFFFFF, np.uint32)


def allows(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def set_bit(mask: Mask, token: int, allowed: bool) -> None:
    if allows(mask, token) != allowed:
        mask[token >> 5] ^= 1 << (token & 31)


def packed(flags: NDArray[np.bool_]) -> Mask:
    """Packs one bool for each token into a mask."""
    mask = empty_mask(mask_words(len(flags)))
    bits = np.packbits(flags, bitorder="little")
    mask.view(np.uint8)[: len(bits)] = bits
    return mask


def unpacked(mask: Mask, vocab_size: int) -> NDArray[np.bool_]:
    """Unpacks a mask into one bool for each token."""
    return np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def allowed_tokens(mask: Mask) -> list[int]:
    """The tokens that the mask allows, in order. Only nonzero words are unpacked, so a sparse mask is quick."""
    words = np.flatnonzero(mask)
    bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
    return list((words[bits >> 5] * 32 + (bits & 31)).tolist())
