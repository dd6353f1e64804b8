"""Replays stages as CUDA graphs.

Stages queue up until the host needs a result or wants the device busy. Those that are launched together make one
graph, so a whole draft loop is one graph unless a grammar has to see each token. Shapes are padded to buckets, so that
few graphs serve all steps. A run of stages is captured the second time that it comes up; the first compiles its
kernels.
"""

import gc
import logging
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.errors import one_line
from surefoot.kernels.runtime.inputs import BatchShape, PaddedBatch
from surefoot.kernels.runtime.launcher import Deferred, Launcher, T, map_leaves
from surefoot.kernels.runtime.transfer import pinned_for

Replay = Callable[[], list[Any]]
Capture = Callable[[Callable[[], list[Any]]], Replay]
"""Records the ops that a function issues, without running them. Each replay fills the same output tensors."""

MAX_GRAPHS = 256
_FREE_PADDING_ROWS = 64  # up to here a pass is bound by reading the weights, so padding costs nothing
_ROW_BUCKET = 32
_capture_lock = threading.Lock()  # a capture begins with a device-wide sync, which would break another engine's capture


class CudaCapture:
    """Captures CUDA graphs. They share one memory pool, so a replay may overwrite the outputs of any other graph."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, function: Callable[[], list[Any]]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        gc_was_enabled = gc.isenabled()
        gc.disable()  # freeing another engine's graph would break the capture
        try:
            # The outer context restores the stream if the capture fails, which the inner one does not.
            with (
                _capture_lock,
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                outputs = function()
        finally:
            if gc_was_enabled:
                gc.enable()

        def replay() -> list[Any]:
            graph.replay()
            return outputs

        return replay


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


@dataclass(frozen=True)
class _StageResult:
    """An input that is the result of an earlier stage of the same graph."""

    stage_index: int


_Placeholder = _InputBuffer | _IntSlice | _StageResult


class _StageCall(NamedTuple):
    stage: Callable[..., Any]
    static_args: Hashable
    inputs: tuple[Any, ...]


_GraphKey = tuple[_StageCall, ...]
"""Calls whose inputs are placeholders."""


class _GraphInputs:
    """Splits queued calls into the key of their graph and the values to copy into its buffers."""

    def __init__(self, queue: Sequence[tuple[_StageCall, Deferred[Any]]], max_table_rows: int) -> None:
        self.values: dict[_InputBuffer, Tensor] = {}
        self._stage_indices = {result: index for index, (_, result) in enumerate(queue)}
        self._max_table_rows = max_table_rows
        self._int_parts = [np.zeros(2, np.int64)]  # so that the buffer is never empty
        self._num_ints = 2
        self.key: _GraphKey = tuple(self._with_placeholders(call) for call, _ in queue)
        self.int_buffer = _InputBuffer(-1, (1 << self._num_ints.bit_length(),), torch.int64)
        self.values[self.int_buffer] = torch.from_numpy(np.concatenate(self._int_parts))

    def _with_placeholders(self, call: _StageCall) -> _StageCall:
        return call._replace(inputs=tuple(map_leaves(self._placeholder, tree) for tree in call.inputs))

    def _placeholder(self, leaf: Any) -> _Placeholder:
        if isinstance(leaf, Deferred) and not leaf.is_ready:
            return _StageResult(self._stage_indices[leaf])
        if isinstance(leaf, Deferred):
            return self._add_buffer(leaf.value, len(leaf.value))
        if (
            isinstance(leaf, Tensor) and leaf.dtype != torch.int64
        ):  # a lookup table, whose length must not be in the key
            return self._add_buffer(leaf, max(len(leaf), self._max_table_rows))
        return self._add_ints(np.asarray(leaf, np.int64))

    def _add_buffer(self, value: Tensor, num_rows: int) -> _InputBuffer:
        buffer = _InputBuffer(len(self.values), (num_rows, *value.shape[1:]), value.dtype)
        self.values[buffer] = value
        return buffer

    def _add_ints(self, ints: np.ndarray) -> _IntSlice:
        placeholder = _IntSlice(self._num_ints, ints.shape)
        # Keep the next slice aligned: Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
        alignment = self._int_parts[0][: ints.size % 2]
        self._int_parts += [ints.ravel(), alignment]
        self._num_ints += ints.size + alignment.size
        return placeholder


def _run_stages(calls: _GraphKey, buffers: dict[_InputBuffer, Tensor], ints: Tensor) -> list[Any]:
    """Runs the calls on the static buffers. Returns each one's result, or None where a later call consumed it."""
    results: list[Any] = []

    def resolve(leaf: _Placeholder) -> Any:
        if isinstance(leaf, _StageResult):
            result = results[leaf.stage_index]
            results[leaf.stage_index] = None
            return result
        if isinstance(leaf, _IntSlice):
            return ints[leaf.start : leaf.start + math.prod(leaf.shape)].view(leaf.shape)
        return buffers[leaf]

    for stage, static_args, inputs in calls:
        results.append(stage(static_args, *[map_leaves(resolve, tree) for tree in inputs]))
    return results


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _bucket(count: int) -> int:
    """Rounds up to one of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, and so on."""
    return _round_up(count, 1 << max(0, (count - 1).bit_length() - 2))


class GraphLauncher(Launcher):
    """Queues stages, and launches each run of them as one CUDA graph."""

    def __init__(self, device: torch.device, capture: Capture, context_length: int, max_table_rows: int) -> None:
        super().__init__(device)
        self.replays = 0
        self.failure: str | None = None  # why no more graphs are captured
        self._capture = capture
        self._context_length = context_length
        self._max_table_rows = max_table_rows
        self._queue: list[tuple[_StageCall, Deferred[Any]]] = []
        self._buffers: dict[_InputBuffer, Tensor] = {}
        self._graphs: OrderedDict[_GraphKey, Replay] = OrderedDict()  # least recently used first
        self._seen_once: set[_GraphKey] = set()

    def num_pad(self, num_seqs: int, batch_size: int) -> int:
        return _bucket(batch_size) - num_seqs

    def padded_shape(self, query_lens: Sequence[int], context_bound: int) -> BatchShape:
        max_query_len = 1 + _bucket(max(query_lens) - 1)
        bucketed_rows = max(_FREE_PADDING_ROWS, _round_up(sum(query_lens), _ROW_BUCKET))
        num_rows = min(len(query_lens) * max_query_len, bucketed_rows)
        return BatchShape((max_query_len,) * len(query_lens), num_rows, self._context_length)

    def run(self, stage: Callable[..., T], static_args: Hashable, *inputs: Any, eager: bool = False) -> Deferred[T]:
        if eager:
            return super().run(stage, static_args, *inputs)
        result: Deferred[T] = Deferred(self.flush)
        self._queue.append((_StageCall(stage, static_args, inputs), result))
        self.is_idle = False
        return result

    def run_forward(self, stage: Callable[..., T], batch: PaddedBatch, *inputs: Any) -> Deferred[T]:
        if batch.eager:
            self.warmup_events += 1  # launching each kernel takes longer than a replay
        return super().run_forward(stage, batch, *inputs)

    def discard(self) -> None:
        self._queue = []
        self.is_idle = True

    def flush(self) -> None:
        queue = self._queue
        if not queue:
            return
        self.discard()
        inputs = _GraphInputs(queue, self._max_table_rows)
        for buffer, value in inputs.values.items():
            if buffer not in self._buffers:
                self._buffers[buffer] = torch.zeros(buffer.shape, dtype=buffer.dtype, device=self.device)
            self._buffers[buffer][: len(value)].copy_(pinned_for(self.device, value), non_blocking=True)
        outputs = self._launch(inputs.key, self._buffers[inputs.int_buffer])
        for (_, result), output in zip(queue, outputs, strict=True):
            result.resolve(map_leaves(Tensor.clone, output))  # a copy, as the next replay may overwrite the output

    def _launch(self, key: _GraphKey, ints: Tensor) -> list[Any]:
        """Replays the stages' graph, having captured it if it is due. Without a graph, runs them directly."""
        replay = self._graphs.get(key)
        if replay is not None:
            self._graphs.move_to_end(key)
            self.replays += 1
            return replay()
        run_stages = partial(_run_stages, key, self._buffers, ints)
        if self.failure is not None:
            return run_stages()
        self.warmup_events += 1
        if key in self._seen_once:
            replay = self._try_capture(key, run_stages)
            return run_stages() if replay is None else replay()
        if len(self._seen_once) >= 16 * MAX_GRAPHS:
            self._seen_once.clear()
        self._seen_once.add(key)
        return run_stages()

    def _try_capture(self, key: _GraphKey, run_stages: Callable[[], list[Any]]) -> Replay | None:
        try:
            replay = self._capture(run_stages)
        except RuntimeError as error:  # out of memory too; nothing has run, so the step can go on without a graph
            self.failure = one_line(error)
            logging.getLogger("surefoot").warning(
                "capturing a CUDA graph failed (%s), so new shapes run without one, more slowly; if memory ran out, "
                "lower gpu_memory_utilization",
                self.failure,
            )
            return None
        self._seen_once.remove(key)
        self._graphs[key] = replay
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)
        return replay
