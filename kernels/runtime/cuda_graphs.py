"""Replays stages as CUDA graphs.

There is one graph for each stage and shape. All are captured as the engine starts, and none afterwards: a stage that
has no graph runs op by op.
"""

import contextlib
import gc
import logging
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from surefoot.errors import one_line
from surefoot.kernels.runtime.buckets import ShapeBuckets
from surefoot.kernels.runtime.inputs import BatchShape
from surefoot.kernels.runtime.launcher import Launcher, T, map_leaves
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.runtime.transfer import upload_into

Replay = Callable[[], Any]
Capture = Callable[[Callable[[], Any]], Replay]
"""Records the ops that a function issues, and may run it to do so. Each replay fills the same output tensors."""

_capture_lock = threading.Lock()  # a capture begins with a device-wide sync, which would break another engine's capture


class CudaCapture:
    """Captures CUDA graphs. They share one memory pool, so a replay may overwrite the outputs of any other graph."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, function: Callable[[], Any]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with _capture_lock, torch.cuda.stream(self._stream):
            function()  # compiles its kernels and gives cuBLAS its workspace, neither of which a capture can do
            torch.cuda.synchronize()
            if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved() - torch.cuda.memory_allocated():
                torch.cuda.empty_cache()  # a capture cannot free cached blocks for itself
            with _collector_disabled():  # freeing another engine's graph would break the capture
                # Not `torch.cuda.graph`, which empties the allocator's caches for every capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = function()
                finally:
                    graph.capture_end()

        def replay() -> Any:
            graph.replay()
            return output

        return replay


@contextlib.contextmanager
def _collector_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class _InputBuffer:
    """Names a static input buffer. Graphs share these buffers, as each is filled just before a graph runs."""

    index: int  # among one graph's inputs
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _IntSlice:
    """An integer input, as a part of the one buffer that carries all of a graph's integers in a single copy."""

    start: int
    shape: tuple[int, ...]


class _GraphKey(NamedTuple):
    stage: Callable[..., Any]
    static_args: Hashable
    inputs: tuple[Any, ...]  # with a placeholder for each leaf


class _GraphInputs:
    """Splits a stage's inputs into placeholders, which give their shapes, and the values to copy to the buffers."""

    def __init__(self, inputs: Sequence[Any], max_table_rows: int) -> None:
        self.values: dict[_InputBuffer, Tensor] = {}
        self._max_table_rows = max_table_rows
        self._int_parts = [np.zeros(2, np.int64)]  # so that the buffer is never empty
        self._num_ints = 2
        self.placeholders = tuple(map_leaves(self._placeholder, tree) for tree in inputs)
        self.int_buffer = _InputBuffer(-1, (1 << self._num_ints.bit_length(),), torch.int64)
        self.values[self.int_buffer] = torch.from_numpy(np.concatenate(self._int_parts))

    def _placeholder(self, leaf: Any) -> _InputBuffer | _IntSlice:
        if not isinstance(leaf, Tensor):
            return self._add_ints(np.array(leaf, np.int64))
        if leaf.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"a stage's input is int64, or int32 for a table, but not {leaf.dtype}")
        return self._add_ints(leaf.numpy()) if leaf.dtype == torch.int64 else self._add_table(leaf)

    def _add_table(self, table: Tensor) -> _InputBuffer:
        """Gives a lookup table a buffer of the greatest length, so that its own length is no part of the key."""
        buffer = _InputBuffer(len(self.values), (max(len(table), self._max_table_rows), *table.shape[1:]), table.dtype)
        self.values[buffer] = table
        return buffer

    def _add_ints(self, ints: np.ndarray) -> _IntSlice:
        placeholder = _IntSlice(self._num_ints, ints.shape)
        self._int_parts.append(ints.ravel())
        self._num_ints += ints.size
        return placeholder


class GraphLauncher(Launcher):
    """Pads passes to a few shapes, and launches each stage as a CUDA graph."""

    def __init__(self, timeline: Timeline, capture: Capture, buckets: ShapeBuckets, max_table_rows: int) -> None:
        super().__init__(timeline)
        self.num_replays = 0
        self.num_eager_runs = 0
        self.failure: str | None = None  # why some graphs were not captured
        self._capture = capture
        self._buckets = buckets
        self._max_table_rows = max_table_rows
        self._buffers: dict[_InputBuffer, Tensor] = {}
        self._graphs: dict[_GraphKey, Replay] = {}
        self._is_capturing = False
        self._has_given_up = False

    @property
    def num_graphs(self) -> int:
        return len(self._graphs)

    def graph_shape(self, query_lens: Sequence[int]) -> BatchShape | None:
        return self._buckets.shape(query_lens)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        self._is_capturing = True
        try:
            yield
        finally:
            self._is_capturing = False
            self.num_eager_runs = 0

    def run(self, stage: Callable[..., T], static_args: Hashable, *inputs: Any, eager: bool = False) -> T:
        if not eager:
            graph_inputs = _GraphInputs(inputs, self._max_table_rows)
            key = _GraphKey(stage, static_args, graph_inputs.placeholders)
            replay = self._graphs.get(key)
            if self._is_capturing and (replay is not None or self._try_capture(key, graph_inputs)):
                return cast(T, None)
            if replay is not None:
                return cast(T, self._replay(replay, graph_inputs))
        self.num_eager_runs += 1
        return super().run(stage, static_args, *inputs)

    def _replay(self, replay: Replay, inputs: _GraphInputs) -> Tensor | None:
        self._fill_buffers(inputs)
        self.num_replays += 1
        output: Tensor | None = self.timeline.run(replay)
        return None if output is None else output.clone()  # the next replay may overwrite the output

    def _fill_buffers(self, inputs: _GraphInputs) -> None:
        for buffer, value in inputs.values.items():
            if buffer not in self._buffers:
                self._buffers[buffer] = torch.zeros(buffer.shape, dtype=buffer.dtype, device=self.device)
            upload_into(self._buffers[buffer], value)

    def _try_capture(self, key: _GraphKey, inputs: _GraphInputs) -> bool:
        """Captures a stage on the static buffers, and returns whether that worked."""
        if self._has_given_up:
            return False
        self._fill_buffers(inputs)
        ints = self._buffers[inputs.int_buffer]

        def buffer_of(leaf: _InputBuffer | _IntSlice) -> Tensor:
            if isinstance(leaf, _IntSlice):
                return ints[leaf.start : leaf.start + math.prod(leaf.shape)].view(leaf.shape)
            return self._buffers[leaf]

        buffers = [map_leaves(buffer_of, tree) for tree in key.inputs]
        try:
            self._graphs[key] = self._capture(partial(key.stage, key.static_args, *buffers))
        except RuntimeError as error:
            # A smaller shape may still fit. After any other error, CUDA's state is in doubt.
            self._has_given_up = not isinstance(error, torch.OutOfMemoryError)
            if self.failure is None:
                logging.getLogger("surefoot").warning(
                    "capturing a CUDA graph failed (%s), so some steps run without one, more slowly; if memory ran "
                    "out, lower gpu_memory_utilization",
                    one_line(error),
                )
            self.failure = one_line(error)
            return False
        return True
