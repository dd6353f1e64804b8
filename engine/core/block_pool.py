"""KV blocks, counted by reference, and the prefix cache over them. One id names a block in every model's cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by all that came before it. A collision would give one request another's text, hence SHA-256."""
    return hashlib.sha256(parent + array("q", tokens).tobytes()).digest()


@dataclass(eq=False, slots=True)
class Block:
    id: int
    references: int = 1
    content_hash: bytes | None = None  # set while the prefix cache lists it
    is_kept: bool = False  # whether, when unused, it outlasts pages that were never touched
    has_draft_kv: bool = False  # false if it was filled while the drafter was not running


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.touched = 0  # blocks ever handed out; the pages of the rest cost no memory
        # Unused blocks, each the next to be taken first.
        self._spare: OrderedDict[int, Block] = OrderedDict()
        self._kept: OrderedDict[int, Block] = OrderedDict()
        self._by_hash: dict[bytes, Block] = {}

    @property
    def free(self) -> int:
        return self.size - self.touched + len(self._spare) + len(self._kept)

    def allocate(self) -> Block:
        """Takes a used page before a new one, and a new one before a kept one. There must be a free block."""
        if not self._spare and self.touched < self.size:
            self.touched += 1
            return Block(self.touched - 1)
        _, old = (self._spare or self._kept).popitem(last=False)
        if old.content_hash is not None:
            del self._by_hash[old.content_hash]
        return Block(old.id)

    def share(self, block: Block) -> None:
        (self._kept if block.is_kept else self._spare).pop(block.id, None)
        block.references += 1

    def release(self, blocks: Sequence[Block]) -> None:
        """Last block first, so that a cached prefix is eaten from its end."""
        for block in reversed(blocks):
            block.references -= 1
            if block.references == 0:
                (self._kept if block.is_kept else self._spare)[block.id] = block

    def publish(self, block: Block, content_hash: bytes, keep: bool) -> None:
        """Offers a full block of confirmed tokens to later requests, unless a twin is already on offer."""
        if content_hash not in self._by_hash:
            block.content_hash, block.is_kept = content_hash, keep
            self._by_hash[content_hash] = block

    def find(self, content_hash: bytes) -> Block | None:
        return self._by_hash.get(content_hash)
