"""A bounded pool of snapshots of recurrent states, and the prefix cache over them."""

from collections import OrderedDict
from enum import Enum, auto
from typing import NamedTuple

_GUESSES_SHARE = 0.25  # of a full pool, below which the other snapshots give way


class Use(Enum):
    """What a snapshot is kept for."""

    SIBLINGS = auto()  # only the request's other replies, so it is the first to be used again
    GUESS = auto()  # a later prompt may part there
    NEXT_TURN = auto()  # a chat goes on from there, as a rule only once
    SHARED = auto()  # several prompts have it in common


class Snapshot(NamedTuple):
    id: int
    use: Use


class SnapshotPool:
    """Hands out ids. The least recently used snapshot is evicted, among the guesses or else among the others.

    A prompt's guesses far outnumber its hits. In one queue they would flush the snapshots that chats go on from.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.num_touched = 0  # ids that have ever been handed out; on a CPU, only those take memory
        self._free_ids: list[int] = []
        # By the hash of the block at whose end each was taken, in the order in which they will be evicted:
        self._guesses: OrderedDict[bytes, Snapshot] = OrderedDict()
        self._protected: OrderedDict[bytes, Snapshot] = OrderedDict()

    @property
    def num_free(self) -> int:
        """Counts the cached ones too, as any of them can be evicted."""
        return self.size - self.num_touched + len(self._free_ids) + len(self._guesses) + len(self._protected)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._guesses or block_hash in self._protected

    def allocate(self) -> int:
        """One must be free."""
        if self._free_ids:
            return self._free_ids.pop()
        oldest_guess = next(iter(self._guesses.values()), None)
        if self.num_touched < self.size and not (oldest_guess and oldest_guess.use is Use.SIBLINGS):
            self.num_touched += 1
            return self.num_touched - 1
        evicts_a_guess = len(self._guesses) > _GUESSES_SHARE * self.size or not self._protected
        _, evicted = (self._guesses if evicts_a_guess else self._protected).popitem(last=False)
        return evicted.id

    def release(self, snapshot: int) -> None:
        """Takes back one that was not published."""
        self._free_ids.append(snapshot)

    def publish(self, snapshot: int, block_hash: bytes, use: Use) -> None:
        """Adds a snapshot that has been taken to the prefix cache. If an equal one is there, that counts as a hit."""
        if block_hash in self:
            self.release(snapshot)
            self.hit(block_hash)
        else:
            self._put(block_hash, Snapshot(snapshot, use))

    def hit(self, block_hash: bytes) -> Snapshot:
        """Returns a cached snapshot as it was, and marks it as used."""
        snapshot = self._guesses.pop(block_hash, None) or self._protected.pop(block_hash)
        next_use = {Use.GUESS: Use.SHARED, Use.NEXT_TURN: Use.GUESS}.get(snapshot.use, snapshot.use)
        self._put(block_hash, snapshot._replace(use=next_use))
        return snapshot

    def drop_unless_hit(self, block_hash: bytes) -> None:
        """Frees a snapshot for a next turn, which a later one is about to replace."""
        cached = self._protected.get(block_hash)
        if cached is not None and cached.use is Use.NEXT_TURN:
            self.release(self._protected.pop(block_hash).id)

    def _put(self, block_hash: bytes, cached: Snapshot) -> None:
        queue = self._protected if cached.use in (Use.NEXT_TURN, Use.SHARED) else self._guesses
        queue[block_hash] = cached
