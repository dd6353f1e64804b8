"""The process of a rank other than 0. It takes commands on stdin and tensors from the group, and answers on stdout."""

import os
import pickle
import queue
import shutil
import sys
import threading
import time
from typing import IO

import torch

from surefoot.engine.distributed.batch_rows import empty_rows, unpack_batch
from surefoot.engine.distributed.group import Group
from surefoot.engine.distributed.messages import (
    AllocateCache,
    Command,
    Connect,
    Failure,
    LoadShard,
    RestoreStates,
    RunLayers,
    send,
)
from surefoot.engine.distributed.shard import load_shard
from surefoot.engine.models.weights.opening import open_weights
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.errors import SurefootError, one_line
from surefoot.kernels.runtime.device import use_device
from surefoot.kernels.select import select_kernels

_STDOUT = 1
_STDERR = 2
_LEADER_POLL_SECONDS = 1


def main() -> None:
    """Serves rank 0 until rank 0 goes away or an error occurs, and then ends the process."""
    answers = os.fdopen(os.dup(_STDOUT), "wb")
    os.dup2(_STDERR, _STDOUT)  # whatever a library prints must not mix with the answers
    commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
    try:
        load: LoadShard = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_read_commands, args=(load, commands), daemon=True).start()
        threading.Thread(target=_watch_leader, args=(load,), daemon=True).start()
        with use_device(load.device), torch.inference_mode():
            _serve(load, commands, answers)
    except Exception as error:
        cause = one_line(error) if isinstance(error, SurefootError) else f"{type(error).__name__}: {one_line(error)}"
        send(answers, Failure(cause))
    finally:
        os._exit(1)


def _read_commands(load: LoadShard, commands: queue.SimpleQueue[Command]) -> None:
    """Queues commands, and exits once the pipe closes, as it does however rank 0 ends.

    It has a thread of its own, so that it sees the pipe close even while the main thread waits in a collective.
    """
    try:
        while True:
            commands.put(pickle.load(sys.stdin.buffer))
    finally:
        _exit(load)


def _watch_leader(load: LoadShard) -> None:
    """Exits once rank 0 is gone. The pipe alone may not show that, as a fork of rank 0 keeps it open."""
    while os.getppid() == load.leader_pid:
        time.sleep(_LEADER_POLL_SECONDS)
    _exit(load)


def _exit(load: LoadShard) -> None:
    shutil.rmtree(load.rendezvous_folder, ignore_errors=True)
    os._exit(0)


def _serve(load: LoadShard, commands: queue.SimpleQueue[Command], answers: IO[bytes]) -> None:
    config = load.config
    torch.set_num_threads(load.num_threads)
    group = Group(load.rank, config.world_size, load.device, config.batch_invariant)
    kernels = select_kernels(load.device, config.kernels, config.batch_invariant)
    stack = load_shard(config, config.weights or open_weights(config.weights_path), kernels, group)
    send(answers, free_bytes(load.device))
    num_states = 0
    while True:
        match commands.get():
            case RunLayers() as run:
                batch = unpack_batch(run, group.broadcast(empty_rows(run, load.device)), num_states)
                shape = sum(run.query_lengths), config.architecture.hidden_size
                x = group.broadcast(torch.empty(shape, dtype=torch.float32, device=load.device))
                stack(x, batch, run.start, run.end)
            case RestoreStates(restores):
                stack.restore_states(restores)
            case Connect():
                group.connect(load.rendezvous_folder)
            case AllocateCache(size):
                stack.allocate_cache(size)
                num_states = size.num_states
                send(answers, None)
