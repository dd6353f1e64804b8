"""Slow compiles hold up neither ordinary ones nor the engine's streams."""

import os
import signal
import subprocess
import sys
import threading
from concurrent import futures

import psutil
import pytest

from surefoot.structured.compile import compiler as compiler_module
from surefoot.structured.compile import turns, worker
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.compile.turns import Lane, Lanes, TimeCredit, Turn
from surefoot.structured.constraint import Constraint
from surefoot.structured.tokens.vocabulary import Vocabulary
from tests.helpers import tiny

NO_LIMIT = 3600
WAIT = 120
TICK = 0.05


def slow_job(variant):
    return Constraint(**tiny.endless(), max_whitespace=variant).job


@pytest.fixture
def workers(monkeypatch):
    """Gives compilers a pool of their own, with one place in each lane. Lists the workers that are started."""
    started = []

    class Listed(worker.CompileWorker):
        def __init__(self):
            super().__init__()
            started.append(self.process)

    monkeypatch.setattr(worker, "CompileWorker", Listed)
    monkeypatch.setattr(worker.WorkerPool, "shared", worker.WorkerPool)
    monkeypatch.setattr(worker, "_INTERRUPT_SECONDS", WAIT)  # however busy the machine is
    monkeypatch.setattr(turns, "_MAX_QUICK_PLACES", 1)
    monkeypatch.setattr(turns, "_SLOW_PLACES", 1)
    yield started
    for process in started:
        process.kill()


def test_a_lane_gives_its_places_in_order():
    lane = Lane(2)
    tickets = [lane.join() for _ in range(5)]
    lane.leave(tickets[2])  # while it waits
    assert [ticket.done() for ticket in tickets] == [True, True, False, False, False]
    lane.leave(tickets[0])
    assert [ticket.done() for ticket in tickets[3:]] == [True, False]
    assert lane.has_waiters
    lane.leave(tickets[3])
    assert tickets[4].done()
    assert not lane.has_waiters


@pytest.mark.parametrize(("must_spare_cores", "num_slow", "share"), [(True, 1, 0.25), (True, 3, 0.25), (False, 1, 1)])
def test_slow_compiles_share_a_quarter_of_the_time_beside_streams(must_spare_cores, num_slow, share):
    now = TICK / 2
    lanes = Lanes()
    lanes.credit = TimeCredit(lambda: now)
    slow = [Turn(lanes, futures.Future(), lambda: must_spare_cores) for _ in range(num_slow)]
    ticks_run = 0
    for _ in range(1000):
        now += TICK
        for turn in slow:
            if turn.may_run:
                turn.add_time(TICK)
                ticks_run += 1
    assert ticks_run / 1000 == pytest.approx(share, abs=0.01)
    assert Turn(lanes, futures.Future(), lambda: must_spare_cores).may_run  # an ordinary compile does not wait


def test_all_workers_rest_together_beside_streams():
    now = TICK / 2
    lanes = Lanes()
    lanes.credit = TimeCredit(lambda: now)
    sparing, free = (Turn(lanes, futures.Future(), must_spare) for must_spare in (lambda: True, lambda: False))
    allowed = []
    for _ in range(8):
        allowed.append((sparing.may_load, sparing.may_run, free.may_load and free.may_run))
        now += TICK
    assert allowed == ([(True, True, True)] * 2 + [(False, False, True)] * 2) * 2


@pytest.mark.slow
def test_an_ordinary_constraint_passes_more_slow_ones_than_there_are_workers(workers):
    compiler = GrammarCompiler(Vocabulary.of_single_bytes())
    slow = [compiler.submit(slow_job(variant), NO_LIMIT) for variant in range(4)]
    try:
        ordinary = compiler.submit(Constraint(choice=["yes", "no"]).job, NO_LIMIT).result(WAIT)
        assert ordinary.grammar_matcher().consume_bytes(b"yes")
        assert not any(future.done() for future in slow)
        assert [process.poll() for process in workers] == [None, None]  # interrupted, and so not replaced
    finally:
        for future in slow:
            future.cancel()


@pytest.mark.slow
def test_a_compile_that_gave_way_is_run_again(workers):
    compiler = GrammarCompiler(Vocabulary.of_single_bytes())
    blocking = compiler.submit(slow_job(0), NO_LIMIT)
    second = compiler.submit(slow_job(1), 0.5)
    compiler.submit(Constraint(regex="a").job, NO_LIMIT).result(WAIT)
    assert not second.done()
    blocking.cancel()
    assert "did not compile within 0.5 s" in str(second.exception(WAIT))


@pytest.mark.slow
def test_a_pause_stops_the_worker_and_does_not_count_against_its_limit(workers, monkeypatch):
    statuses = []
    enough = threading.Event()

    def may_run(_):
        statuses.append(psutil.Process(workers[0].pid).status())
        if len(statuses) * worker._POLL_SECONDS > 1.5:  # the limit is long past by the clock
            enough.set()
        return enough.is_set()

    monkeypatch.setattr(Turn, "may_run", property(may_run))
    future = GrammarCompiler(Vocabulary.of_single_bytes()).submit(slow_job(0), 0.75)
    assert "did not compile within 0.75 s" in str(future.exception(WAIT))
    assert enough.is_set()
    assert statuses.count(psutil.STATUS_STOPPED) > 20


@pytest.mark.slow
@pytest.mark.usefixtures("workers")
def test_a_worker_that_is_paused_while_it_starts_still_compiles():
    compiler = GrammarCompiler(Vocabulary.of_single_bytes())
    compiler.must_spare_cores = lambda: True
    assert compiler.submit(Constraint(regex="a").job, NO_LIMIT).result(WAIT).grammar_matcher().consume_bytes(b"a")


@pytest.mark.slow
def test_a_worker_that_ignores_an_interrupt_is_killed(workers, monkeypatch):
    monkeypatch.setattr(worker, "_INTERRUPT_SECONDS", 0.05)
    monkeypatch.setattr(worker, "INTERRUPT_SIGNAL", signal.SIGINT)  # which it ignores
    is_running = threading.Event()
    monkeypatch.setattr(Turn, "add_time", lambda *_: is_running.set())
    future = GrammarCompiler(Vocabulary.of_single_bytes()).submit(slow_job(0), NO_LIMIT)
    assert is_running.wait(WAIT)
    future.cancel()
    assert workers[0].wait(WAIT) == -signal.SIGKILL


@pytest.mark.slow
def test_a_paused_worker_ends_with_an_engine_that_is_killed():
    script = (
        "import os, time; from surefoot.structured.compile.worker import CompileWorker; worker = CompileWorker(); "
        "worker._set_paused(True); os.waitpid(worker.process.pid, os.WUNTRACED); "
        "print(worker.process.pid, flush=True); time.sleep(120)"
    )
    # In a session of its own, or a test runner that is process 1 would count as the worker's new parent in it.
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=True) as engine:
        paused = psutil.Process(int(engine.stdout.readline()))
        os.kill(engine.pid, signal.SIGKILL)
    _, alive = psutil.wait_procs([paused], timeout=5)
    assert not alive or paused.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
@pytest.mark.parametrize(("last_act", "status"), [("pass", 0), ("w.kill_workers()", -signal.SIGKILL)])
def test_a_paused_worker_ends_with_its_engine_under_a_subreaper(last_act, status):
    engine = (
        "import os; from surefoot.structured.compile import worker as w; worker = w.CompileWorker(); "
        "worker._messages.recv(); worker._set_paused(True); os.waitpid(worker.process.pid, os.WUNTRACED); "
        f"{last_act}; os._exit(1)"
    )
    subreaper = (  # 36 is PR_SET_CHILD_SUBREAPER
        "import ctypes, os, subprocess, sys; ctypes.CDLL(None).prctl(36, 1); "
        "subprocess.run([sys.executable, '-c', sys.argv[1]]); print(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    output = subprocess.check_output([sys.executable, "-c", subreaper, engine], timeout=WAIT, start_new_session=True)
    assert int(output) == status


def test_steady_quick_compiles_do_not_pause_a_slow_one_for_ever():
    now = TICK / 2
    lanes = Lanes()
    lanes.credit = TimeCredit(lambda: now)
    slow = Turn(lanes, futures.Future(), lambda: True)
    slow.add_time(0.25)
    ticks_run = 0
    for _ in range(200):
        now += TICK
        lanes.credit.spend(TICK)
        if slow.may_run:
            slow.add_time(TICK)
            ticks_run += 1
    assert 8 <= ticks_run <= 10


@pytest.mark.usefixtures("workers")
def test_a_paused_compile_takes_its_slow_place_instead_of_giving_way():
    lanes = Lanes()
    ahead = lanes.slow.join()
    with Turn(lanes, futures.Future(), lambda: False) as turn:
        turn.add_time(1)
        waiter = lanes.quick.join()
        assert turn.must_give_way()
        lanes.slow.leave(ahead)
        assert not turn.must_give_way()
        assert waiter.done()


@pytest.mark.slow
@pytest.mark.usefixtures("workers")
def test_a_load_keeps_the_turn_and_is_charged(monkeypatch):
    compiler = GrammarCompiler(Vocabulary.of_single_bytes())
    lanes = compiler._workers.lanes
    events = []
    monkeypatch.setattr(Turn, "add_time", lambda *_: events.append("charged"))
    monkeypatch.setattr(compiler_module, "CompiledGrammar", lambda *_: events.append(lanes.quick.join().done()))
    compiler.submit(Constraint(regex="a").job, NO_LIMIT).result(WAIT)
    assert events[-2:] == [False, "charged"]
