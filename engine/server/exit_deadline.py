"""Kills the server if it is still there long after SIGTERM or SIGINT.

A library that hangs while it holds the GIL keeps every thread, and Python's signal handlers too, from running. So the
deadline is kept by a small process, which runs this file. It hears of signals through the wakeup descriptor, to which
the interpreter writes their numbers without the GIL.
"""

import os
import select
import signal
import sys
import time

_EXIT_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def kill_after_signal(drain_seconds: float, grace_seconds: float) -> None:
    """Has this process killed `grace_seconds` after its drain, which starts at one signal and ends at the next.

    It must be called in the main thread, and holds for the rest of the process's life.
    """
    read_end, write_end = os.pipe()
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(drain_seconds), str(grace_seconds)]
    # The signals are blocked in it, as a terminal or a service manager sends them to every process.
    os.posix_spawn(
        command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, read_end, 0)], setsigmask=_EXIT_SIGNALS
    )
    os.close(read_end)
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)


def _watch(server_pid: int, drain_seconds: float, grace_seconds: float) -> None:
    """Reads signals' numbers from stdin, until that closes because the server has ended or the deadline passes."""
    deadline = None
    while select.select([0], [], [], None if deadline is None else max(0, deadline - time.monotonic()))[0]:
        received = os.read(0, 1)
        if not received:
            return
        if received[0] in _EXIT_SIGNALS:
            soonest = time.monotonic() + grace_seconds
            deadline = soonest + drain_seconds if deadline is None else min(deadline, soonest)
    if os.getppid() == server_pid:
        os.kill(server_pid, signal.SIGKILL)
        print("surefoot: error: the server did not end after its drain, and was killed", file=sys.stderr)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
