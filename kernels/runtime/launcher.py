"""Launches a step's work on the device, as stages.

A stage is a function `stage(static_args, *inputs)` that is safe to capture in a CUDA graph: its static arguments and
its inputs' shapes decide every op that it issues, it reads nothing back from the device, and it changes nothing on the
host. It returns a tensor or None. A stage that is run with `eager=True` is never captured, and is free of these rules.

`Launcher` runs each stage op by op. `GraphLauncher`, in cuda_graphs.py, replays it as a graph.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from surefoot.kernels.runtime.inputs import BatchShape, PaddedBatch
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.runtime.transfer import upload

T = TypeVar("T")


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to the leaves of nested named tuples. A list is a leaf, and None stays None."""
    if isinstance(tree, tuple):
        return type(tree)(*[map_leaves(function, branch) for branch in tree])
    return None if tree is None else function(tree)


class Launcher:
    """Runs each stage op by op, with no padding."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.device = timeline.device

    def graph_shape(self, query_lens: Sequence[int]) -> BatchShape | None:
        """The shape of the graph that serves a pass with these rows for each sequence. None if no graph does."""
        return None

    def capturing(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, each stage is captured as a graph, and gives no result."""
        return contextlib.nullcontext()

    def run(self, stage: Callable[..., T], static_args: Hashable, *inputs: Any, eager: bool = False) -> T:
        """Launches a stage, which gets its inputs as tensors on the device. It does not wait for the result.

        An input is a list of integers, a list of such lists, a host tensor, None, or a named tuple of these. An int32
        tensor is taken to be a lookup table, such as the masks, and may arrive with extra rows.
        """
        return self.timeline.run(partial(stage, static_args, *map(self.to_device, inputs)))

    def run_forward(self, stage: Callable[..., T], batch: PaddedBatch, *inputs: Any) -> T:
        """Launches a forward pass, as `stage(shape, slots, query_start, *inputs)`."""
        return self.run(stage, batch.shape, batch.slots, batch.query_start, *inputs, eager=batch.eager)

    def to_device(self, stage_input: Any) -> Any:
        return map_leaves(partial(upload, device=self.device), stage_input)
