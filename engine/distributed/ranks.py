"""Starts, commands and watches the followers' processes, from rank 0. When one rank ends or hangs, all end."""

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

import psutil
import torch

from surefoot.engine.distributed.group import ANSWER_SECONDS, Group
from surefoot.engine.distributed.messages import Command, Connect, Failure, LoadShard, send
from surefoot.engine.distributed.shard import ShardConfig
from surefoot.engine.distributed.watchdog import Watchdog
from surefoot.errors import GenerationError, one_line

_SCRIPT = "import sys; sys.path[:] = sys.argv[1:]; from surefoot.engine.distributed.follower import main; main()"
_CAUSE_WAIT_SECONDS = 2  # a broken connection may be seen just before the death that broke it
_LOAD_SECONDS = 1800  # from when rank 0 has loaded its own shard, for which it has more threads
_EXIT_SECONDS = 30  # a process that is stuck in a driver outlasts even SIGKILL
_RESTART_ADVICE = "start the engine again"
_HANG_ADVICE = {
    "cpu": f"check that the machine has memory to spare, and {_RESTART_ADVICE}",
    "cuda": f"check the GPUs with nvidia-smi, and {_RESTART_ADVICE} with NCCL_DEBUG=INFO",
}


def _start_follower() -> subprocess.Popen[bytes]:
    """The process gets our import path, and a session of its own, as Ctrl-C is for rank 0 to handle."""
    command = [sys.executable, "-c", _SCRIPT, *sys.path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _send_to(process: subprocess.Popen[bytes], message: LoadShard | Command) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError, ValueError):  # the process has died, which its watcher reports
        send(process.stdin, message)


def _is_suspended(process: subprocess.Popen[bytes]) -> bool:
    try:
        return psutil.Process(process.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


class Ranks:
    """The follower processes. The constructor returns while they are still loading their shards."""

    def __init__(self, config: ShardConfig, devices: Sequence[torch.device]) -> None:
        self.group = Group(0, config.world_size, devices[0], config.batch_invariant)
        self.threads_per_rank = max(1, torch.get_num_threads() // config.world_size)
        self.on_failure: list[Callable[[str], None]] = []
        """Called with the cause when a rank dies or hangs. They run in another thread, so an idle engine hears too."""
        self.least_free_bytes = 0
        """The least memory that a follower's device has free once its shard is loaded."""
        self.rendezvous_folder = tempfile.mkdtemp(prefix="surefoot-ranks-")
        self._leader_pid = os.getpid()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._device = devices[0]
        self._watchdog = Watchdog(devices[0], lambda: self.group.num_collectives)
        self._stop_message = ""
        self._stop_lock = threading.Lock()
        self._has_stopped = threading.Event()

        self.processes = [_start_follower() for _ in devices[1:]]
        for rank, process in enumerate(self.processes, start=1):
            load = LoadShard(config, rank, devices[rank], self.threads_per_rank, os.getpid(), self.rendezvous_folder)
            _send_to(process, load)
            threading.Thread(target=self._watch, args=(rank, process), name="surefoot-rank", daemon=True).start()
        threading.Thread(target=self._watch_for_hang, name="surefoot-watchdog", daemon=True).start()

    def connect(self) -> None:
        """Waits for the followers to load, and then forms the process group."""
        with self._watchdog.watching(_LOAD_SECONDS):
            self.least_free_bytes = min(self._next_answer() for _ in self.processes)
        self.send_command(Connect())
        # Connecting would wait out its timeout for a rank that has died, so this thread waits on the answers instead.
        threading.Thread(target=self._connect_group, name="surefoot-rendezvous", daemon=True).start()
        with self.watching():
            self._next_answer()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Marks a block that waits for the followers, or queues GPU work that does. If it hangs, all ranks stop."""
        return self._watchdog.watching(ANSWER_SECONDS)

    def check(self) -> None:
        """Raises if the ranks have stopped."""
        if self._stop_message:
            raise self.fail()

    def send_command(self, command: Command) -> None:
        self.check()
        for process in self.processes:
            _send_to(process, command)

    def wait_for_answers(self) -> list[Any]:
        """One answer from each follower, in the order of their arrival."""
        with self.watching():
            return [self._next_answer() for _ in self.processes]

    def fail(self, own_cause: str = "") -> GenerationError:
        """Stops all ranks, which half a pass leaves out of step, and returns the error to raise.

        The error names a rank's death or hang if there was one, and otherwise `own_cause`.
        """
        self._has_stopped.wait(_CAUSE_WAIT_SECONDS)
        self._stop(f"rank 0 failed ({own_cause})")
        return GenerationError(self._stop_message)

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
        self._stop_and_report(f"rank {rank} died ({cause})", _RESTART_ADVICE)

    def _watch_for_hang(self) -> None:
        """Stops all ranks once rank 0 has waited too long for them. That ends its wait, and it then raises."""
        seconds = self._watchdog.wait_for_timeout(cancelled=self._has_stopped)
        if seconds is None:
            return
        for rank, process in enumerate(self.processes, start=1):
            if _is_suspended(process):
                reason = f"rank {rank} did not answer for {seconds:g} s (its process was suspended)"
                self._stop_and_report(reason, f"keep debuggers and stop signals away from it, and {_RESTART_ADVICE}")
                return
        self._stop_and_report(f"a rank did not answer for {seconds:g} s", _HANG_ADVICE[self._device.type])

    def _stop_and_report(self, reason: str, advice: str) -> None:
        is_first_failure = self._stop(reason, advice)
        if is_first_failure:
            for callback in self.on_failure:
                callback(self._stop_message)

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

    def _stop(self, reason: str, advice: str = _RESTART_ADVICE) -> bool:
        """Kills the followers and cleans up. Returns False if that had been done already, for another reason."""
        with self._stop_lock:
            if self._stop_message:
                return False
            # Set before the abort, so that `check` rejects the step that the abort lets through.
            self._stop_message = f"{reason}, so all ranks have stopped; {advice}"
            for process in self.processes:
                process.kill()
            with contextlib.suppress(RuntimeError):  # NCCL's own error must not keep the cause from being reported
                self.group.abort()
            for process in self.processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)
                assert process.stdin is not None
                with contextlib.suppress(OSError):
                    process.stdin.close()
            shutil.rmtree(self.rendezvous_folder, ignore_errors=True)
        self._answers.put(Failure(reason))
        self._has_stopped.set()
        return True
