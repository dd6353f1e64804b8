"""The block size of the KV cache. It has its own module so that the scheduler can import it without torch."""

BLOCK_SIZE = 16
"""Tokens in a KV block. It must equal BLOCK in cpu/src/api.h: the CPU kernels multiply by 16 keys at a time."""


def blocks_for(tokens: int) -> int:
    """The number of blocks needed to hold this many tokens."""
    return -(-tokens // BLOCK_SIZE)
