"""Simulates CUDA graphs on a CPU.

Like a real graph, a fake one replays the recorded ops on the recorded tensors, without the Python that ran between
them. It also refuses the ops that a real capture cannot hold.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from surefoot.kernels.runtime.cuda_graphs import Replay
from surefoot.kernels.select import has_triton

# Each returns a Python value, or a tensor whose shape depends on the input's values.
_SYNCING_OPS = (
    "item",
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "bincount",
)
_INDEXING_OPS = ("index", "index_put", "index_put_")


class NotCapturable(Exception):
    """The function used an op that a CUDA graph cannot capture."""


def waits_for_device(op: Any, args: Sequence[Any]) -> bool:
    """Whether this aten op, on a GPU, would read a value back to the host."""
    name = op.overloadpacket.__name__
    if name in _INDEXING_OPS:
        accumulates = len(args) > 3 and args[3]  # index_put(accumulate=True) checks its indices on the host
        has_bool_index = any(index is not None and index.dtype == torch.bool for index in args[1])
        return accumulates or has_bool_index
    return name in _SYNCING_OPS


def _replay_op(op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: Any) -> None:
    """Runs the op again, and writes its results into the tensors that it returned when it was recorded."""
    for recorded, new in zip(tree_leaves(outputs), tree_leaves(op(*args, **kwargs)), strict=True):
        if isinstance(recorded, Tensor) and recorded.data_ptr() != new.data_ptr():
            recorded.copy_(new)


class _Recorder(TorchDispatchMode):
    """Runs each torch op and Triton launch, and keeps a call that repeats it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], None]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        copies_from_host = op is torch.ops.aten.lift_fresh.default  # as torch.tensor([...]) does
        if copies_from_host or waits_for_device(op, args):
            raise NotCapturable(f"{op} moves a value between the host and the device")
        outputs = op(*args, **kwargs)
        self.calls.append(partial(_replay_op, op, args, kwargs, outputs))
        return outputs

    def record(self, function: Callable[[], Any]) -> Any:
        with self:
            if not has_triton():
                return function()
            from surefoot.kernels.triton.launch import handled_by

            with handled_by(self._record_launch):
                return function()

    def _record_launch(self, launch: Any) -> None:
        with _disable_current_modes():  # the interpreter's own torch ops are no part of the graph
            launch.run()
        self.calls.append(launch.run)


def fake_capture(function: Callable[[], Any]) -> Replay:
    """A `Capture` that records `function` as a fake graph.

    Recording runs the ops, so it serves as the first replay. A graph that is never replayed then costs nothing.
    It works for the reference kernels and Triton's interpreter. It cannot see the C kernels, which are not torch ops.
    """
    recorder = _Recorder()
    output = None

    def replay() -> Any:
        nonlocal output
        if recorder.calls:
            for call in recorder.calls:
                call()
        else:
            output = recorder.record(function)
        return output

    return replay
