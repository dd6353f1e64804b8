"""A rank after the first. It takes orders on stdin and tensors from the group, and answers on stdout."""

import os
import pickle
import queue
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import torch

from surefoot.engine.distributed.group import Group
from surefoot.engine.distributed.shard import Split, read_shard
from surefoot.engine.models.layers import Layers
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.errors import SurefootError, one_line
from surefoot.kernels.runtime.memory import made_current
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import PagedBatch

_WATCH_SECONDS = 1


class Load(NamedTuple):
    """The first order. It is answered with the bytes that are then free."""

    split: Split
    rank: int
    device: torch.device
    threads: int
    leader_pid: int
    meeting_folder: str


class Connect(NamedTuple):
    """Is not answered."""


class Allocate(NamedTuple):
    num_blocks: int


class Run(NamedTuple):
    """Is not answered. Each sequence's first position and blocks follow through the group, and then the states."""

    lengths: Sequence[int]
    context_bound: int
    blocks: int
    first: int
    end: int


class Failure(NamedTuple):
    """An answer, and the rank's last."""

    cause: str


def send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with them
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
    try:
        load = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_listen, args=(load, orders), daemon=True).start()
        threading.Thread(target=_watch_leader, args=(load,), daemon=True).start()
        with made_current(load.device), torch.inference_mode():
            _obey(load, orders, answers)
    except Exception as error:
        cause = one_line(error) if isinstance(error, SurefootError) else f"{type(error).__name__}: {one_line(error)}"
        send(answers, Failure(cause))
    finally:
        os._exit(1)


def _listen(load: Load, orders: "queue.SimpleQueue[Any]") -> None:
    """The pipe closes however rank 0 ends. This thread sees that even while the other waits in a collective."""
    try:
        while True:
            orders.put(pickle.load(sys.stdin.buffer))
    finally:
        _leave(load)


def _watch_leader(load: Load) -> None:
    """A process that rank 0 has forked keeps the pipe open."""
    while os.getppid() == load.leader_pid:
        time.sleep(_WATCH_SECONDS)
    _leave(load)


def _leave(load: Load) -> None:
    shutil.rmtree(load.meeting_folder, ignore_errors=True)
    os._exit(0)


def _obey(load: Load, orders: "queue.SimpleQueue[Any]", answers: IO[bytes]) -> None:
    split, rank, device, threads, *_ = load
    torch.set_num_threads(threads)
    group = Group(rank, split.size, device, split.batch_invariant)
    kernels = select_kernels(device, split.kernels, split.batch_invariant)
    layers = read_shard(split, ModelFiles(split.folder, None), kernels, group)
    send(answers, free_bytes(device))
    while True:
        match orders.get():
            case Run() as run:
                _run(run, layers, group, split.shape.hidden_size, device)
            case Connect():
                group.connect(load.meeting_folder)
            case Allocate(num_blocks):
                layers.allocate_cache(num_blocks)
                send(answers, None)


def _run(run: Run, layers: Layers, group: Group, width: int, device: torch.device) -> None:
    places = group.broadcast(torch.empty((len(run.lengths), 1 + run.blocks), dtype=torch.int64, device=device))
    x = group.broadcast(torch.empty((sum(run.lengths), width), dtype=torch.float32, device=device))
    slots = torch.arange(len(places), device=device)
    batch = PagedBatch.of(places[:, 1:].contiguous(), slots, places[:, 0], run.lengths, run.context_bound)
    layers(x, batch, run.first, run.end)
