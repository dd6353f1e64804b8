"""The collectives between ranks: NCCL between GPUs, and gloo over loopback between CPU processes."""

import contextlib
import functools
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from surefoot.kernels.runtime.device import use_device

# These can be short, as the ranks connect only once all have loaded, and wait for each other only within a layer.
ANSWER_SECONDS = 300
"""How long rank 0 waits for the other ranks before it stops them all."""
_CONNECT_TIMEOUT = timedelta(seconds=60)
# The library's own limit comes later than rank 0's, or a healthy rank that waits for a hung one would be blamed.
_COLLECTIVE_TIMEOUT = timedelta(seconds=2 * ANSWER_SECONDS)

_NCCL_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Group:
    """A process group that is separate from torch's default one, so a program may have its own, or several engines."""

    def __init__(self, rank: int, world_size: int, device: torch.device, batch_invariant: bool) -> None:
        self.rank = rank
        self.world_size = world_size
        self.num_collectives = 0
        """How many this rank has started."""
        self._device = device
        self._sums_in_rank_order = batch_invariant or device.type == "cpu"
        self._backend: Any = None

    def connect(self, rendezvous_folder: str) -> None:
        """Blocks until every rank has called it with the same folder."""
        dist: Any = torch.distributed  # its stubs lack these classes
        store = dist.FileStore(f"{rendezvous_folder}/store", self.world_size)
        store.set_timeout(_CONNECT_TIMEOUT)
        if self._device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _COLLECTIVE_TIMEOUT
            with _nccl_teardown_disabled() if self.rank == 0 else contextlib.nullcontext():
                self._backend = dist.ProcessGroupNCCL(store, self.rank, self.world_size, options)
        else:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = _COLLECTIVE_TIMEOUT
            options._threads = 1
            self._backend = dist.ProcessGroupGloo(store, self.rank, self.world_size, options)
        with use_device(self._device):
            self.all_reduce(torch.zeros(1, device=self._device))  # NCCL connects on first use

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Copies rank 0's tensor into every other rank's, and returns it."""
        self.num_collectives += 1
        self._backend.broadcast([tensor]).wait()
        return tensor

    def all_reduce(self, part: Tensor) -> Tensor:
        """Returns the sum of every rank's `part`, which may be overwritten.

        A library's all-reduce adds in an order that depends on where a number lies in the tensor, and so on the batch.
        For batch invariance, the parts are gathered and added in the order of the ranks.
        """
        self.num_collectives += 1
        if not self._sums_in_rank_order:
            self._backend.allreduce([part]).wait()
            return part
        parts = [torch.empty_like(part) for _ in range(self.world_size)]
        self._backend.allgather([parts], [part]).wait()
        return functools.reduce(Tensor.add_, parts)

    def abort(self) -> None:
        """Ends the group, from any thread. NCCL would wait for a dead peer, while gloo sees its socket close.

        NCCL's kernels then return with wrong sums, which frees a thread that is waiting for the device.
        """
        backend = self._backend
        self._backend = None
        if backend is not None and self._device.type == "cuda":
            backend.abort()


@contextlib.contextmanager
def _nccl_teardown_disabled() -> Iterator[None]:
    """Keeps torch from ending the process over an error in a group that is made in this block.

    A group reads the variable once, as it is made, so the program's other groups are unaffected. A value that the user
    has set is kept.
    """
    if _NCCL_ERROR_HANDLING in os.environ:
        yield
        return
    os.environ[_NCCL_ERROR_HANDLING] = "0"
    try:
        yield
    finally:
        os.environ.pop(_NCCL_ERROR_HANDLING, None)
