"""The other ranks' processes, as rank 0 sees them. When one ends, all do."""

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

from surefoot.engine.distributed.follower import Connect, Failure, Load, send
from surefoot.engine.distributed.group import Group
from surefoot.engine.distributed.shard import Split
from surefoot.errors import GenerationError, one_line

_START = "import sys; sys.path[:] = sys.argv[1:]; from surefoot.engine.distributed.follower import serve; serve()"
_CAUSE_SECONDS = 2  # a broken connection may be seen just before the death that broke it


class Ranks:
    def __init__(self, split: Split, devices: Sequence[torch.device]) -> None:
        """Returns while the others load."""
        self.group = Group(0, split.size, devices[0], split.batch_invariant)
        self.threads = max(1, torch.get_num_threads() // split.size)
        """Each rank's, while they work together."""
        self.on_failure: list[Callable[[str], None]] = []
        """Called from another thread, so that an idle engine learns of it."""
        self.least_free_bytes = 0
        """On the others' devices, once they have loaded."""
        self.processes: list[subprocess.Popen[bytes]] = []
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._why_ended, self._ended, self._ending = "", threading.Event(), threading.Lock()
        self._folder, self._owner = tempfile.mkdtemp(prefix="surefoot-ranks-"), os.getpid()
        command, pipe = [sys.executable, "-c", _START, *sys.path], subprocess.PIPE
        for _ in devices[1:]:  # in sessions of their own, as Ctrl-C is for rank 0 to handle
            self.processes.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True))
        for rank, process in enumerate(self.processes, start=1):
            self._tell(process, Load(split, rank, devices[rank], self.threads, self._owner, self._folder))
            threading.Thread(target=self._watch, args=(rank, process), name="surefoot-rank", daemon=True).start()

    def connect(self) -> None:
        self.least_free_bytes = min(self.answers())
        self.order(Connect())
        threading.Thread(target=self._meet, name="surefoot-meeting", daemon=True).start()
        if isinstance(self._answers.get(), Failure):
            raise self.failure()

    def _meet(self) -> None:
        """In a thread, as it would wait out its time for a rank that has died."""
        try:
            self.group.connect(self._folder)
            self._answers.put(None)
        except Exception as error:
            self.failure(f"{type(error).__name__}: {one_line(error)}")

    def check(self) -> None:
        if self._why_ended:
            raise self.failure()

    def order(self, order: object) -> None:
        self.check()
        for process in self.processes:
            self._tell(process, order)

    def answers(self) -> list[Any]:
        answers: list[Any] = []
        while len(answers) < len(self.processes):
            if isinstance(answer := self._answers.get(), Failure):
                raise self.failure()
            answers.append(answer)
        return answers

    def failure(self, own_cause: str = "") -> GenerationError:
        """Ends the ranks, which half a pass has put out of step, and gives the error to raise."""
        self._ended.wait(_CAUSE_SECONDS)
        self._end(f"rank 0 failed ({own_cause})")
        return GenerationError(f"{self._why_ended}, so all ranks have stopped; start the engine again")

    def close(self) -> None:
        if self._owner == os.getpid():
            self._end("the engine was closed")

    def _tell(self, process: subprocess.Popen[bytes], order: object) -> None:
        assert process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # it has died, which its watcher reports
            send(process.stdin, order)

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        cause = None
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), process.stdout:
            while not isinstance(answer := pickle.load(process.stdout), Failure):
                self._answers.put(answer)
            cause = answer.cause
        status = process.wait()
        cause = cause or (signal.strsignal(-status) if status < 0 else f"status {status}")
        if self._end(f"rank {rank} died ({cause})"):
            for callback in self.on_failure:
                callback(str(self.failure()))

    def _end(self, why: str) -> bool:
        """Whether this is the first cause."""
        with self._ending:
            if self._why_ended:
                return False
            self._why_ended = why
            for process in self.processes:
                process.kill()
            self.group.abort()
            for process in self.processes:
                process.wait()
                assert process.stdin is not None
                with contextlib.suppress(OSError):
                    process.stdin.close()
            shutil.rmtree(self._folder, ignore_errors=True)
        self._answers.put(Failure(why))
        self._ended.set()
        return True
