"""The masks of one step: one for each draft position of each constrained sequence."""

import functools
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from torch import Tensor

from surefoot.kernels.runtime.memory import Download
from surefoot.kernels.types import Masks, Roles
from surefoot.structured.matcher import Matcher, TokenMask
from surefoot.structured.matching.roles import Role
from surefoot.structured.tokens.bitmask import allows, mask_words

Places = Sequence[tuple[int, int]]
"""Rows of logits, each as (sequence, drafts before it). A sequence that the step does not have is unconstrained."""

_WORTH_A_THREAD = 200e-6  # seconds a mask; below this, handing it over costs more than filling it


@functools.cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "surefoot-masks")


def _signed(words: np.ndarray) -> Tensor:
    return torch.from_numpy(words.view(np.int32))


class _Walk:
    """One matcher's trip along a draft."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.drafts: list[int] = []  # those that the host has
        self.positions: list[TokenMask] = []  # positions[j] is for the token after j drafts
        self.ended = False  # at a stop token or an illegal one; nothing after it can be kept

    def extend(self, depth: int) -> None:
        """To the position after so many drafts."""
        matcher = self.matcher
        while len(self.positions) <= depth and not self.ended:
            if self.positions:
                draft = self.drafts[len(self.positions) - 1]
                is_legal = draft not in matcher.options.stop_ids and allows(self.positions[-1].mask, draft)
                self.ended = not (is_legal and matcher.consume_token(draft))
            if not self.ended:
                started = time.thread_time()
                self.positions.append(matcher.compute_mask())
                matcher.mask_seconds = time.thread_time() - started
                matcher.all_mask_seconds += matcher.mask_seconds
                matcher.masks += 1


class StepMasks:
    """Masks trail the device by one token. Each draft starts its copy to the host when it is drawn, and is waited for
    only when the mask after it is asked for, by which time the next forward pass has been launched. The target gets
    the masks that the drafter had. A batch with no constraint copies nothing.

    On leaving the `with` block every matcher is back at its confirmed text.
    """

    def __init__(self, matchers: Sequence[Matcher | None], vocab_size: int) -> None:
        self._walks = {owner: _Walk(matcher) for owner, matcher in enumerate(matchers) if matcher is not None}
        self._words = mask_words(vocab_size)
        self._arriving: deque[tuple[Download, Sequence[int]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for walk in self._walks.values():
            walk.matcher.rollback(max(0, len(walk.positions) - 1))

    def push(self, drafts: Tensor, owners: Sequence[int]) -> None:
        """The next draft of each owner. One whose draft has ended may hold any token."""
        self._arriving.append((Download(drafts), owners))

    def give(self, owner: int, draft: int) -> None:
        """The owner's next draft, which the host has. None of its earlier ones may have been pushed."""
        if owner in self._walks:
            self._walks[owner].drafts.append(draft)

    def is_constrained(self, owner: int) -> bool:
        return owner in self._walks

    def reach(self, owner: int, offset: int) -> TokenMask | None:
        """Like `position`, for a constrained sequence's place whose mask has not been asked for yet."""
        self._walks[owner].extend(offset)
        return self.position(owner, offset)

    def has_ended(self, owner: int) -> bool:
        return owner in self._walks and self._walks[owner].ended

    def position(self, owner: int, offset: int) -> TokenMask | None:
        """For a place whose mask has been asked for. None if it has no constraint, or is past the end of its walk."""
        positions = self._walks[owner].positions if owner in self._walks else []
        return positions[offset] if offset < len(positions) else None

    def at(self, places: Places, unsteered: bool = False) -> Masks | None:
        """On the host. Past the end of a walk nothing is allowed."""
        if not (depths := {owner: offset for owner, offset in sorted(places) if owner in self._walks}):
            return None
        self._fill(depths)
        everything, nothing = 0, 1
        masks, rows = [np.full(self._words, 0xFFFFFFFF, np.uint32), np.zeros(self._words, np.uint32)], []
        for owner, offset in places:
            if (position := self.position(owner, offset)) is None:
                rows.append(nothing if owner in self._walks else everything)
            else:
                rows.append(len(masks))
                masks.append(position.unsteered if unsteered and position.unsteered is not None else position.mask)
        return Masks(_signed(np.stack(masks)), torch.tensor(rows))

    def roles(self, places: Places, depth: int) -> Roles | None:
        """For places whose masks have been asked for. None if penalties spare nothing there."""
        matchers = (self._walks[owner].matcher for owner, _ in places if owner in self._walks)
        if (matcher := next((matcher for matcher in matchers if matcher.options.exempts_structure), None)) is None:
            return None
        paths = [[self.position(owner, offset) for offset in range(depth + 1)] for owner, _ in places]
        roles = [[Role.FREE_TEXT if position is None else position.role for position in path] for path in paths]
        return Roles(_signed(matcher.vocabulary.role_masks), torch.tensor(roles, dtype=torch.int64))

    def _fill(self, depths: dict[int, int]) -> None:
        """The libraries release the GIL, so sequences whose masks are slow get them side by side."""
        trips = [(self._walks[owner], depth) for owner, depth in depths.items()]
        while self._arriving and any(len(walk.drafts) < depth for walk, depth in trips):
            download, owners = self._arriving.popleft()
            for owner, draft in zip(owners, download.result().tolist(), strict=True):
                self.give(owner, draft)
        slow = [
            (walk, depth)
            for walk, depth in trips
            if walk.matcher.mask_seconds > _WORTH_A_THREAD and len(walk.positions) <= depth
        ]
        if len(slow) > 1 and (threads := torch.get_num_threads()) > 1:
            list(_threads(threads).map(_Walk.extend, *zip(*slow, strict=True)))
        for walk, depth in trips:
            walk.extend(depth)
