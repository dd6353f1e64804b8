"""The ranks' collectives: NCCL between GPUs, and gloo over loopback between CPU processes."""

import functools
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from surefoot.kernels.runtime.memory import made_current

# Ranks connect only once all have loaded, and wait for each other only within a layer.
_CONNECTING, _SILENCE = timedelta(seconds=60), timedelta(seconds=300)


class Group:
    """Stands apart from torch's default group, so a program may have its own, or several engines."""

    def __init__(self, rank: int, size: int, device: torch.device, batch_invariant: bool) -> None:
        self.rank, self.size, self._device = rank, size, device
        self._sums_in_order = batch_invariant or device.type == "cpu"
        self._backend: Any = None

    def connect(self, meeting_folder: str) -> None:
        dist: Any = torch.distributed  # its stubs lack these classes
        store = dist.FileStore(f"{meeting_folder}/meeting", self.size)
        store.set_timeout(_CONNECTING)
        if self._device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _SILENCE
            self._backend = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
        else:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout, options._threads = _SILENCE, 1
            self._backend = dist.ProcessGroupGloo(store, self.rank, self.size, options)
        with made_current(self._device):
            self.sum(torch.zeros(1, device=self._device))  # NCCL connects on first use

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From rank 0, in place."""
        self._backend.broadcast([tensor]).wait()
        return tensor

    def sum(self, part: Tensor) -> Tensor:
        """An all-reduce adds in an order that depends on where a number lies in the tensor, and so on the batch."""
        if not self._sums_in_order:
            self._backend.allreduce([part]).wait()
            return part
        parts = [torch.empty_like(part) for _ in range(self.size)]
        self._backend.allgather([parts], [part]).wait()
        return functools.reduce(Tensor.add_, parts)

    def abort(self) -> None:
        """From any thread. NCCL would wait for a dead peer, where gloo sees its socket close."""
        backend, self._backend = self._backend, None
        if backend is not None and self._device.type == "cuda":
            backend.abort()
