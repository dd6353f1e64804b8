"""How a step's work reaches the device: as stages, which this launcher runs at once and graphs.py replays.

A stage is a function `stage(form, *inputs)` of the device's tables. Its form is hashable, and with its inputs' shapes
it settles every op that the stage issues. A stage reads nothing back and changes nothing on the host, unless it is run
with `eager`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from surefoot.kernels.runtime.memory import upload

T = TypeVar("T")


class BatchShape(NamedTuple):
    """The shape of a forward pass."""

    bounds: tuple[int, ...]  # on each sequence's rows
    rows: int  # those of all sequences, then any padding
    context_bound: int


class Deferred(Generic[T]):
    """What a stage returns. It may be read, or else given to one later stage."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._values: list[T] = []

    @property
    def is_ready(self) -> bool:
        return bool(self._values)

    @property
    def value(self) -> T:
        """Launches the stage if it is still queued. This does not wait for the device."""
        if not self._values:
            self._flush()
        return self._values[0]

    def resolve(self, value: T) -> "Deferred[T]":
        self._values.append(value)
        return self


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Through named tuples. None stays None."""
    if isinstance(tree, tuple):
        return type(tree)(*[map_leaves(function, branch) for branch in tree])
    return None if tree is None else function(tree)


class Launcher:
    warmup_events = 0
    """Grows whenever a pass is launched more slowly than usual, so that its time tells nothing of later ones."""
    is_idle = True
    """Whether everything that was given to `run` has been launched."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def bucket(self, count: int) -> int:
        """What to pad a number of sequences or drafts to."""
        return count

    def padding(self, count: int, among: int) -> int:
        """Dummies to add to `count` sequences out of a step's `among`."""
        return 0

    def frame(self, sizes: Sequence[int], context_bound: int, eager: bool = False) -> BatchShape:
        return BatchShape(tuple(sizes), sum(sizes), context_bound)

    def run(self, stage: Callable[..., T], form: Hashable, *inputs: Any, eager: bool = False) -> Deferred[T]:
        """An input is a list of integers or of lists, a host tensor, a `Deferred`, None, or a named tuple of these.
        The stage gets them on the device. An int32 tensor is a table, and may arrive with more rows."""
        self.flush()
        later: Deferred[T] = Deferred(self.flush)
        return later.resolve(stage(form, *map(self.place, inputs)))

    def place(self, tree: Any) -> Any:
        """An input, on the device."""
        return map_leaves(self._placed, tree)

    def _placed(self, leaf: Deferred[Any] | Tensor | Sequence[object]) -> Any:
        return leaf.value if isinstance(leaf, Deferred) else upload(leaf, self.device)

    def flush(self) -> None:
        """Launches what is queued."""

    def discard(self) -> None:
        """Forgets what is queued, after a step has failed."""
