"""Rank 0's layers. It describes each pass to the other ranks, which know nothing of requests, drafts or grammars."""

import contextlib
import signal
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.engine.distributed.batch_rows import pack_batch
from surefoot.engine.distributed.messages import AllocateCache, RestoreStates
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.distributed.shard import ShardConfig, load_shard
from surefoot.engine.models.registry import family_names
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import OptionError, SurefootError, one_line
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import CacheCost, CacheSize, Restore
from surefoot.kernels.types import PagedBatch


def rank_devices(target: Checkpoint, size: int, first: torch.device) -> list[torch.device]:
    """The device of each of `size` ranks, from `first` on. Refuses a size that the model or the machine cannot take."""
    if not target.is_native:
        raise OptionError(
            f"tensor_parallel_size is for {family_names()} models, and {target.fallback_reason}; leave it at 1"
        )
    heads = target.architecture.heads
    if heads % size:
        sizes = ", ".join(str(divisor) for divisor in range(1, heads + 1) if heads % divisor == 0)
        raise OptionError(f"tensor_parallel_size={size} does not divide the model's {heads} heads; give one of {sizes}")
    if obstacle := target.architecture.tensor_parallel_obstacle(size):
        raise OptionError(f"{target.name!r} cannot have tensor_parallel_size={size}, as {obstacle}; lower it")
    if not torch.distributed.is_available():
        raise OptionError("this build of torch has no torch.distributed; leave tensor_parallel_size at 1")
    if first.type == "cpu":
        return [first] * size
    num_gpus = torch.cuda.device_count() - first.index
    if num_gpus < size:
        raise OptionError(f"tensor_parallel_size={size} needs that many GPUs from {first} on, not {num_gpus}; lower it")
    return [torch.device("cuda", first.index + rank) for rank in range(size)]


class TensorParallelStack:
    """A `LayerStack` over several ranks. It starts the followers, and runs rank 0's shard in step with them."""

    def __init__(
        self, config: ShardConfig, weights: WeightSource, kernels: Kernels, devices: Sequence[torch.device]
    ) -> None:
        self.ranks = Ranks(config, devices)
        weakref.finalize(self, self.ranks.close)
        try:
            self.shard = load_shard(config, weights, kernels, self.ranks.group)
            self.ranks.connect()
        except BaseException:
            self.ranks.close()
            raise
        ranks_on_this_device = devices.count(devices[0])  # ranks on the CPU all share its memory
        self.cache_cost = sum([self.shard.cache_cost] * ranks_on_this_device, CacheCost())

    def allocate_cache(self, size: CacheSize) -> None:
        self.ranks.send_command(AllocateCache(size))
        self.shard.allocate_cache(size)
        self.ranks.wait_for_answers()

    def restore_states(self, restores: Sequence[Restore]) -> None:
        self.ranks.send_command(RestoreStates(restores))
        self.shard.restore_states(restores)

    def __call__(self, x: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        command, rows = pack_batch(batch, start, end)
        with _interrupt_deferred(), _num_threads(self.ranks.threads_per_rank):
            try:
                with self.ranks.watching():
                    self.ranks.send_command(command)
                    self.ranks.group.broadcast(rows)
                    self.ranks.group.broadcast(x)
                    return self.shard(x, replace(batch, wanted_rows=None), start, end)  # as the followers do
            except SurefootError:
                raise
            except BaseException as error:
                failure = self.ranks.fail(f"{type(error).__name__}: {one_line(error)}")
                if isinstance(error, Exception):
                    raise failure from error
                raise


@contextlib.contextmanager
def _num_threads(count: int) -> Iterator[None]:
    """Limits torch's threads for one pass. Then the followers sleep, and the drafter and lm_head get their cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the pass has ended, so that the engine stays usable. A second Ctrl-C gets through."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    was_interrupted = False

    def defer(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        signal.signal(signal.SIGINT, usual_handler)

    usual_handler = signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual_handler)
    if was_interrupted:
        signal.raise_signal(signal.SIGINT)
