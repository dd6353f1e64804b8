"""Rank 0's layers. Each pass is described to the other ranks, which know nothing of requests, drafts or grammars."""

import contextlib
import signal
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from surefoot.engine.distributed.follower import Allocate, Run
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.distributed.shard import Split, read_shard
from surefoot.engine.models.architecture import FAMILY_NAMES
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import OptionError, SurefootError, one_line
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.types import PagedBatch


def rank_devices(target: Checkpoint, size: int, first: torch.device) -> list[torch.device]:
    """Refuses a size that the model or the machine cannot take."""
    if not target.is_native:
        raise OptionError(
            f"tensor_parallel_size is for {FAMILY_NAMES} models, and {target.fallback_reason}; leave it at 1"
        )
    if (heads := target.architecture.heads) % size:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise OptionError(f"tensor_parallel_size={size} does not divide the model's {heads} heads; give one of {sizes}")
    if not torch.distributed.is_available():
        raise OptionError("this build of torch has no torch.distributed; leave tensor_parallel_size at 1")
    if first.type == "cpu":
        return [first] * size
    if (count := torch.cuda.device_count() - first.index) < size:
        raise OptionError(f"tensor_parallel_size={size} needs that many GPUs from {first} on, not {count}; lower it")
    return [torch.device("cuda", first.index + rank) for rank in range(size)]


class LeadingLayers:
    def __init__(self, split: Split, target: Checkpoint, kernels: Kernels, devices: Sequence[torch.device]) -> None:
        self.ranks = Ranks(split, devices)
        weakref.finalize(self, self.ranks.close)
        try:
            self._own = read_shard(split, target, kernels, self.ranks.group)
            self.ranks.connect()
        except BaseException:
            self.ranks.close()
            raise
        self.block_bytes = self._own.block_bytes * devices.count(devices[0])  # CPU ranks share one memory

    def allocate_cache(self, num_blocks: int) -> None:
        self.ranks.order(Allocate(num_blocks))
        self._own.allocate_cache(num_blocks)
        self.ranks.answers()

    def __call__(self, x: Tensor, batch: PagedBatch, first: int, end: int) -> Tensor:
        heads = batch.query_start[:-1]  # no graph is captured, so no row is padding
        blocks = batch.block_table[batch.slots[heads], : blocks_for(batch.context_bound)]
        places = torch.cat([batch.positions[heads, None], blocks], dim=1)
        with _uninterrupted(), _threads(self.ranks.threads):
            try:
                self.ranks.order(Run(list(batch.query_bounds), batch.context_bound, blocks.shape[1], first, end))
                self.ranks.group.broadcast(places)
                return self._own(self.ranks.group.broadcast(x), batch, first, end)
            except SurefootError:
                raise
            except BaseException as error:
                failure = self.ranks.failure(f"{type(error).__name__}: {one_line(error)}")
                if isinstance(error, Exception):
                    raise failure from error
                raise


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    """Between passes the other ranks sleep, and the drafter and the output layer can have their cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the pass has ended, so that the engine stays usable. A second one gets through."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    held = []

    def hold(*_: object) -> None:
        held.append(signal.signal(signal.SIGINT, handler))

    handler = signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        signal.raise_signal(signal.SIGINT)
