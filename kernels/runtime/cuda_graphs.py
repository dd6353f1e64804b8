"""Replays stages as CUDA graphs.

Stages queue up until the host needs a result or wants the device busy, and those that are launched together make one
graph. So a draft loop is one graph, unless a grammar has to see each token. Shapes are padded to buckets, so that few
graphs serve all steps. One is captured when its stages come up for the second time; the first compiles their kernels.
"""

import gc
import logging
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.errors import one_line
from surefoot.kernels.runtime.launcher import BatchShape, Deferred, Launcher, T, map_leaves
from surefoot.kernels.runtime.memory import pinned_for

Replay = Callable[[], list[Any]]
Capture = Callable[[Callable[[], list[Any]]], Replay]
"""Records what a function issues, without running it. Each replay fills the same output tensors."""

MOST_GRAPHS = 256
_FREE_ROWS = 64  # up to here a pass takes as long as reading the weights does, so padding costs nothing
_capturing = threading.Lock()  # a capture begins by waiting for the whole device, which would spoil another engine's


class CudaCapture:
    """All graphs share one pool of memory, so a replay may overwrite the outputs of any other."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, function: Callable[[], list[Any]]) -> Replay:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another engine's graph would spoil the capture
        try:
            # The outer context restores the stream if the capture fails, which the inner one does not.
            with (
                _capturing,
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                outputs = function()
        finally:
            if was_collecting:
                gc.enable()

        def replay() -> list[Any]:
            graph.replay()
            return outputs

        return replay


@dataclass(frozen=True)
class _Buffer:
    """An input that graphs read. They share it, as each fills it just before it runs."""

    index: int  # among one graph's
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Numbers:
    """A part of the buffer that all of a graph's integers arrive in."""

    start: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Result:
    stage: int  # an earlier one of the same graph


class _Call(NamedTuple):
    stage: Callable[..., Any]
    form: Hashable
    inputs: tuple[Any, ...]


class _Program:
    """Queued calls, taken apart into what a graph is known by and the values that it is run on."""

    def __init__(self, queue: Sequence[tuple[_Call, Deferred[Any]]], table_rows: int) -> None:
        self.values: dict[_Buffer, Tensor] = {}
        self._places = {later: place for place, (_, later) in enumerate(queue)}
        self._table_rows, self._numbers, self._size = table_rows, [np.zeros(2, np.int64)], 2
        self.calls = tuple(
            call._replace(inputs=tuple(map_leaves(self._describe, tree) for tree in call.inputs)) for call, _ in queue
        )
        self.numbers = _Buffer(-1, (1 << self._size.bit_length(),), torch.int64)
        self.values[self.numbers] = torch.from_numpy(np.concatenate(self._numbers))

    def _describe(self, leaf: Any) -> _Buffer | _Numbers | _Result:
        if isinstance(leaf, Deferred) and not leaf.is_ready:
            return _Result(self._places[leaf])
        if isinstance(leaf, Deferred):
            return self._buffer_for(leaf.value, len(leaf.value))
        if isinstance(leaf, Tensor) and leaf.dtype != torch.int64:
            return self._buffer_for(leaf, max(len(leaf), self._table_rows))
        numbers, start = np.asarray(leaf, np.int64), self._size
        # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
        self._numbers += [numbers.ravel(), self._numbers[0][: numbers.size % 2]]
        self._size += numbers.size + numbers.size % 2
        return _Numbers(start, numbers.shape)

    def _buffer_for(self, value: Tensor, rows: int) -> _Buffer:
        buffer = _Buffer(len(self.values), (rows, *value.shape[1:]), value.dtype)
        self.values[buffer] = value
        return buffer


def _execute(calls: Sequence[_Call], buffers: dict[_Buffer, Tensor], numbers: Tensor) -> list[Any]:
    """Each call's result, or None where a later call took it."""
    results: list[Any] = []

    def resolve(leaf: _Buffer | _Numbers | _Result) -> Any:
        if isinstance(leaf, _Result):
            result, results[leaf.stage] = results[leaf.stage], None
            return result
        if isinstance(leaf, _Numbers):
            return numbers[leaf.start : leaf.start + math.prod(leaf.shape)].view(leaf.shape)
        return buffers[leaf]

    for stage, form, inputs in calls:
        results.append(stage(form, *[map_leaves(resolve, tree) for tree in inputs]))
    return results


class GraphLauncher(Launcher):
    def __init__(self, device: torch.device, capture: Capture, context_length: int, table_rows: int) -> None:
        super().__init__(device)
        self.replays = 0
        self.failure: str | None = None  # why no more graphs are captured
        self._capture, self._context_length, self._table_rows = capture, context_length, table_rows
        self._queue: list[tuple[_Call, Deferred[Any]]] = []
        self._buffers: dict[_Buffer, Tensor] = {}
        self._graphs: OrderedDict[tuple[_Call, ...], Replay] = OrderedDict()  # the longest unused first
        self._seen_once: set[tuple[_Call, ...]] = set()

    def bucket(self, count: int) -> int:
        """1, 2, 3, 4, 6, 8, 12, 16, 24, and so on."""
        step = 1 << max(0, (count - 1).bit_length() - 2)
        return -(-count // step) * step

    def padding(self, count: int, among: int) -> int:
        return self.bucket(among) - count

    def frame(self, sizes: Sequence[int], context_bound: int, eager: bool = False) -> BatchShape:
        if eager:
            self.warmup_events += 1
            return super().frame(sizes, context_bound)
        longest = 1 + self.bucket(max(sizes) - 1)
        rows = min(len(sizes) * longest, max(_FREE_ROWS, -(-sum(sizes) // 32) * 32))
        return BatchShape((longest,) * len(sizes), rows, self._context_length)

    def run(self, stage: Callable[..., T], form: Hashable, *inputs: Any, eager: bool = False) -> Deferred[T]:
        if eager:
            return super().run(stage, form, *inputs)
        later: Deferred[T] = Deferred(self.flush)
        self._queue.append((_Call(stage, form, inputs), later))
        self.is_idle = False
        return later

    def discard(self) -> None:
        self._queue, self.is_idle = [], True

    def flush(self) -> None:
        if not (queue := self._queue):
            return
        self.discard()
        program = _Program(queue, self._table_rows)
        for buffer, value in program.values.items():
            if buffer not in self._buffers:
                self._buffers[buffer] = torch.zeros(buffer.shape, dtype=buffer.dtype, device=self.device)
            self._buffers[buffer][: len(value)].copy_(pinned_for(self.device, value), non_blocking=True)
        for (_, later), result in zip(queue, self._launch(program.calls, program.numbers), strict=True):
            later.resolve(map_leaves(Tensor.clone, result))

    def _launch(self, calls: tuple[_Call, ...], numbers: _Buffer) -> list[Any]:
        if (replay := self._graphs.get(calls)) is not None:
            self._graphs.move_to_end(calls)
            self.replays += 1
            return replay()

        def execute() -> list[Any]:
            return _execute(calls, self._buffers, self._buffers[numbers])

        if self.failure is not None:
            return execute()
        self.warmup_events += 1
        if calls not in self._seen_once:
            if len(self._seen_once) >= 16 * MOST_GRAPHS:
                self._seen_once.clear()
            self._seen_once.add(calls)
            return execute()
        try:
            replay = self._graphs[calls] = self._capture(execute)
        except RuntimeError as error:  # out of memory too; nothing has run, so the step can go on without it
            self.failure = one_line(error)
            logging.getLogger("surefoot").warning(
                "capturing a CUDA graph failed (%s), so new shapes run without one, more slowly; if memory ran out, "
                "lower gpu_memory_utilization",
                self.failure,
            )
            return execute()
        self._seen_once.remove(calls)
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        return replay()
