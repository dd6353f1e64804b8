"""Reference-counted KV blocks, and the prefix cache over them. One id names a block in every model's KV cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.kernels.paging import BLOCK_SIZE


def hash_block(parent_hash: bytes, tokens: Sequence[int]) -> bytes:
    """Hashes a block with all before it. A collision would give one request another's text, hence SHA-256."""
    return hashlib.sha256(parent_hash + array("q", tokens).tobytes()).digest()


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], scope: bytes, lookahead: int, num_blocks: int) -> None:
    """Appends to a sequence's block hashes until it has `num_blocks`. Each covers `lookahead` tokens past its block."""
    while len(hashes) < num_blocks:
        start = len(hashes) * BLOCK_SIZE
        hashes.append(hash_block(hashes[-1] if hashes else scope, tokens[start : start + BLOCK_SIZE + lookahead]))


@dataclass(eq=False, slots=True)
class Block:
    id: int
    ref_count: int = 1
    content_hash: bytes | None = None  # set while it is in the prefix cache
    is_kept: bool = False  # whether, once unused, it is evicted only when no other block is free
    has_draft_kv: bool = False  # false if it was filled while the drafter was not running


class BlockPool:
    """Hands out blocks. On a CPU a block costs memory only once it is written, so used blocks are reused first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.num_touched = 0  # blocks that have ever been handed out
        # Unused blocks, in the order in which they will be taken:
        self._recyclable: OrderedDict[int, Block] = OrderedDict()
        self._kept: OrderedDict[int, Block] = OrderedDict()
        self._by_hash: dict[bytes, Block] = {}

    @property
    def num_free(self) -> int:
        return self.size - self.num_touched + len(self._recyclable) + len(self._kept)

    def allocate(self) -> Block:
        """Takes a recyclable block, or else an untouched one, or else evicts a kept one. One must be free."""
        if not self._recyclable and self.num_touched < self.size:
            self.num_touched += 1
            return Block(self.num_touched - 1)
        _, old = (self._recyclable or self._kept).popitem(last=False)
        if old.content_hash is not None:
            del self._by_hash[old.content_hash]
        return Block(old.id)

    def share(self, block: Block) -> None:
        """Adds a reference to a block that `find` returned."""
        self._free_list(block).pop(block.id, None)
        block.ref_count += 1

    def release(self, blocks: Sequence[Block]) -> None:
        """Drops a sequence's references, last block first, so that a cached prefix is evicted from its end."""
        for block in reversed(blocks):
            block.ref_count -= 1
            if block.ref_count == 0:
                self._free_list(block)[block.id] = block

    def recycle(self, block: Block) -> None:
        """Makes an unused block one of the first to be taken. Until then it stays in the prefix cache."""
        if self._kept.get(block.id) is block:
            block.is_kept = False
            self._recyclable[block.id] = self._kept.pop(block.id)

    def publish(self, block: Block, content_hash: bytes, keep: bool) -> None:
        """Adds a full block of confirmed tokens to the prefix cache, unless an equal block is there already."""
        if content_hash not in self._by_hash:
            block.content_hash = content_hash
            block.is_kept = keep
            self._by_hash[content_hash] = block

    def find(self, content_hash: bytes) -> Block | None:
        return self._by_hash.get(content_hash)

    def _free_list(self, block: Block) -> OrderedDict[int, Block]:
        return self._kept if block.is_kept else self._recyclable
