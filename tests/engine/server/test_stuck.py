"""A stuck step fails /health, and nothing that is stuck keeps the process from ending after SIGTERM."""

import signal
import subprocess
import sys
import time

import pytest

from surefoot.bench.common.http_client import parse_stream
from tests.helpers import tiny
from tests.helpers.serving import CHAT, HELLO, Server

# libc's sleep, called without giving up the GIL, in a thread that signals do not interrupt.
FROZEN = """
import ctypes, signal, sys, threading
from surefoot.engine.server.exit_deadline import kill_after_signal

def freeze():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    libc = ctypes.PyDLL(None)
    libc.write(1, b"frozen\\n", 7)
    libc.sleep(600)

signal.signal(signal.SIGTERM, lambda *_: None)
kill_after_signal(drain_seconds=0.1, grace_seconds=0.1)
threading.Thread(target=freeze).start()
"""


def wait_for_health(server, status):
    for _ in range(1200):
        if server.call("/health")[0] == status:
            return
        time.sleep(0.05)
    raise AssertionError(f"/health never gave {status}")


@pytest.mark.slow
def test_a_stuck_step_fails_health_and_the_drain_still_ends_the_process(long_target, tmp_path):
    def hanging(name):
        return HELLO | {"cache_salt": f"hang:{tmp_path / name}", "max_tokens": 9, "ignore_eos": True, "stream": True}

    flags = ["--max-step-seconds", "1", "--drain-seconds", "0", "--max-compile-seconds", "3600"]
    with Server(long_target, *flags) as server:
        # A client that hangs up takes its compile with it, or this one would never be counted as ended.
        num_compiles = server.metrics()["grammar_compile_seconds_count"]
        with server.sending(CHAT, HELLO | {"structured_outputs": tiny.endless()}):
            server.wait_until(num_requests_waiting=1)
        server.wait_until(grammar_compile_seconds_count=num_compiles + 1)

        with server.open(CHAT, hanging("released")) as stream:
            wait_for_health(server, 503)
            status, message = server.refusal(CHAT, HELLO)
            assert status == 503
            assert "max_step_seconds" in message
            (tmp_path / "released").touch()
            assert parse_stream(stream.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        wait_for_health(server, 200)

        with server.open(CHAT, hanging("never")) as stream:
            wait_for_health(server, 503)
            server.process.send_signal(signal.SIGTERM)
            assert "shutting down" in parse_stream(stream.read().decode())[-1]["error"]["message"]
        assert server.wait(60) == 1
    assert "stuck in a step" in server.log
    assert "Traceback" not in server.log


def test_a_process_that_cannot_run_its_signal_handler_is_killed():
    with subprocess.Popen([sys.executable, "-c", FROZEN], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"frozen\n"
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == -signal.SIGKILL
            assert b"did not end after its drain" in process.stderr.read()
        finally:
            process.kill()
