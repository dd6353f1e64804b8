"""Starts, commands and watches the followers' processes, from rank 0. When one rank ends, all do."""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from surefoot.engine.distributed.group import Group
from surefoot.engine.distributed.messages import Command, Connect, Failure, LoadShard, send
from surefoot.engine.distributed.shard import ShardConfig
from surefoot.errors import GenerationError, one_line

_SCRIPT = "import sys; sys.path[:] = sys.argv[1:]; from surefoot.engine.distributed.follower import main; main()"
_CAUSE_WAIT_SECONDS = 2  # a broken connection may be seen just before the death that broke it


def _start_follower() -> subprocess.Popen[bytes]:
    """The process gets our import path, and a session of its own, as Ctrl-C is for rank 0 to handle."""
    command = [sys.executable, "-c", _SCRIPT, *sys.path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _send_to(process: subprocess.Popen[bytes], message: LoadShard | Command) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError, ValueError):  # the process has died, which its watcher reports
        send(process.stdin, message)


class Ranks:
    """The follower processes. The constructor returns while they are still loading their shards."""

    def __init__(self, config: ShardConfig, devices: Sequence[torch.device]) -> None:
        self.group = Group(0, config.world_size, devices[0], config.batch_invariant)
        self.threads_per_rank = max(1, torch.get_num_threads() // config.world_size)
        self.on_failure: list[Callable[[str], None]] = []
        """Called with the cause when a follower dies. They run in another thread, so an idle engine hears too."""
        self.least_free_bytes = 0
        """The least memory that a follower's device has free once its shard is loaded."""
        self.rendezvous_folder = tempfile.mkdtemp(prefix="surefoot-ranks-")
        self._leader_pid = os.getpid()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stop_reason = ""
        self._stop_lock = threading.Lock()
        self._has_stopped = threading.Event()

        self.processes = [_start_follower() for _ in devices[1:]]
        for rank, process in enumerate(self.processes, start=1):
            load = LoadShard(config, rank, devices[rank], self.threads_per_rank, os.getpid(), self.rendezvous_folder)
            _send_to(process, load)
            threading.Thread(target=self._watch, args=(rank, process), name="surefoot-rank", daemon=True).start()

    def connect(self) -> None:
        """Waits for the followers to load, and then forms the process group."""
        self.least_free_bytes = min(self.wait_for_answers())
        self.send_command(Connect())
        # Connecting would wait out its timeout for a rank that has died, so this thread waits on the answers instead.
        threading.Thread(target=self._connect_group, name="surefoot-rendezvous", daemon=True).start()
        self._next_answer()

    def check(self) -> None:
        """Raises if the ranks have stopped."""
        if self._stop_reason:
            raise self.fail()

    def send_command(self, command: Command) -> None:
        self.check()
        for process in self.processes:
            _send_to(process, command)

    def wait_for_answers(self) -> list[Any]:
        """One answer from each follower, in the order of their arrival."""
        return [self._next_answer() for _ in self.processes]

    def fail(self, own_cause: str = "") -> GenerationError:
        """Stops all ranks, which half a pass leaves out of step, and returns the error to raise.

        The error names a follower's death if there was one, and otherwise `own_cause`.
        """
        self._has_stopped.wait(_CAUSE_WAIT_SECONDS)
        self._stop(f"rank 0 failed ({own_cause})")
        return GenerationError(f"{self._stop_reason}, so all ranks have stopped; start the engine again")

    def close(self) -> None:
        """Stops the followers. In a fork of rank 0 it does nothing."""
        if self._leader_pid == os.getpid():
            self._stop("the engine was closed")

    def _connect_group(self) -> None:
        try:
            self.group.connect(self.rendezvous_folder)
            self._answers.put(None)
        except Exception as error:
            self.fail(f"{type(error).__name__}: {one_line(error)}")

    def _next_answer(self) -> Any:
        answer = self._answers.get()
        if isinstance(answer, Failure):
            raise self.fail()
        return answer

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        """Follows one process until it ends, and then stops the others."""
        cause = self._relay_answers(process)
        status = process.wait()
        if not cause:
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        is_first_failure = self._stop(f"rank {rank} died ({cause})")
        if is_first_failure:
            for callback in self.on_failure:
                callback(str(self.fail()))

    def _relay_answers(self, process: subprocess.Popen[bytes]) -> str | None:
        """Queues a follower's answers until they end. Returns the cause of its failure, if it gave one."""
        assert process.stdout is not None
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), process.stdout:
            while True:
                answer = pickle.load(process.stdout)
                if isinstance(answer, Failure):
                    return answer.cause
                self._answers.put(answer)
        return None

    def _stop(self, reason: str) -> bool:
        """Kills the followers and cleans up. Returns False if that had been done already, for another reason."""
        with self._stop_lock:
            if self._stop_reason:
                return False
            self._stop_reason = reason
            for process in self.processes:
                process.kill()
            self.group.abort()
            for process in self.processes:
                process.wait()
                assert process.stdin is not None
                with contextlib.suppress(OSError):
                    process.stdin.close()
            shutil.rmtree(self.rendezvous_folder, ignore_errors=True)
        self._answers.put(Failure(reason))
        self._has_stopped.set()
        return True
