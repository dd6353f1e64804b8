"""A stand-in for CUDA graphs on a CPU. Like them it replays ops on the very tensors that it recorded, with none of the
Python between them, and it refuses what a capture cannot hold."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from surefoot.kernels.runtime.cuda_graphs import Replay
from surefoot.kernels.select import has_triton

_READS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "bincount")


class NotCapturable(Exception):
    pass


def waits_for_device(op: Any, args: Sequence[Any]) -> bool:
    """Whether the op, on a GPU, would read a value back to the host."""
    name = op.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        accumulates = len(args) > 3 and args[3]  # which checks its indices on the host
        return accumulates or any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in _READS


def _repeat(op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: Any) -> None:
    for old, new in zip(tree_leaves(outputs), tree_leaves(op(*args, **kwargs)), strict=True):
        if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Callable[[], None]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if waits_for_device(op, args) or op is torch.ops.aten.lift_fresh.default:
            raise NotCapturable(f"{op} moves a value between the host and the device")
        outputs = op(*args, **kwargs or {})
        self.steps.append(partial(_repeat, op, args, kwargs or {}, outputs))
        return outputs

    def launch(self, launch: Any) -> None:
        with _disable_current_modes():
            launch.run()
        self.steps.append(launch.run)


def tape(function: Callable[[], list[Any]]) -> Replay:
    """A `Capture` for the reference and the interpreted kernels. The compiled ones are not torch ops."""
    with _Recording() as recording:
        if has_triton():
            from surefoot.kernels.triton.launch import handled_by

            with handled_by(recording.launch):
                outputs = function()
        else:
            outputs = function()
    pending: list[Callable[[], None]] = []  # recording ran them, so the first replay has nothing left to do

    def replay() -> list[Any]:
        for step in pending:
            step()
        pending[:] = recording.steps
        return outputs

    return replay
