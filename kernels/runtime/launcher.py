"""Launches a step's work on the device, as stages.

A stage is a function `stage(static_args, *inputs)` that is safe to capture in a CUDA graph: its static arguments and
its inputs' shapes decide every op that it issues, it reads nothing back from the device, and it changes nothing on the
host. A stage that is run with `eager=True` is never captured, and is free of these rules.

`Launcher` runs each stage at once. `GraphLauncher`, in cuda_graphs.py, queues stages and replays them as graphs.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from surefoot.kernels.runtime.inputs import BatchShape, PaddedBatch
from surefoot.kernels.runtime.transfer import upload

T = TypeVar("T")


class Deferred(Generic[T]):
    """The result of a stage that may still be queued. Either read its `value`, or pass it to one later stage."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self.is_ready = False

    @property
    def value(self) -> T:
        """The result. Reading it launches the stage if it is still queued, but does not wait for the device."""
        if not self.is_ready:
            self._flush()
        return self._value

    def resolve(self, value: T) -> Self:
        self._value = value
        self.is_ready = True
        return self


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to the leaves of nested named tuples. A list is a leaf, and None stays None."""
    if isinstance(tree, tuple):
        return type(tree)(*[map_leaves(function, branch) for branch in tree])
    return None if tree is None else function(tree)


class Launcher:
    """Runs each stage at once, with no padding."""

    warmup_events = 0
    """Counts launches that are slower than usual, such as graph captures."""
    is_idle = True
    """Whether every stage that was given to `run` has been launched."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def num_pad(self, num_seqs: int, batch_size: int) -> int:
        """How many sequences of padding to add to a pass over `num_seqs` of a step's `batch_size`."""
        return 0

    def padded_shape(self, query_lens: Sequence[int], context_bound: int) -> BatchShape:
        return BatchShape.exact(query_lens, context_bound)

    def run(self, stage: Callable[..., T], static_args: Hashable, *inputs: Any, eager: bool = False) -> Deferred[T]:
        """Runs or queues a stage, which gets its inputs as tensors on the device.

        An input is a list of integers, a list of such lists, a host tensor, a `Deferred`, None, or a named tuple of
        these. An int32 tensor is taken to be a lookup table, such as the masks, and may arrive with extra rows.
        """
        self.flush()
        result: Deferred[T] = Deferred(self.flush)
        return result.resolve(stage(static_args, *map(self.to_device, inputs)))

    def run_forward(self, stage: Callable[..., T], batch: PaddedBatch, *inputs: Any) -> Deferred[T]:
        """Runs or queues a forward pass, as `stage(shape, slots, query_start, *inputs)`."""
        return self.run(stage, batch.shape, batch.slots, batch.query_start, *inputs, eager=batch.eager)

    def to_device(self, stage_input: Any) -> Any:
        return map_leaves(self._leaf_to_device, stage_input)

    def flush(self) -> None:
        """Launches the queued stages."""

    def discard(self) -> None:
        """Drops the queued stages, after a step has failed."""

    def _leaf_to_device(self, leaf: Deferred[Any] | Tensor | Sequence[object]) -> Any:
        return leaf.value if isinstance(leaf, Deferred) else upload(leaf, self.device)
