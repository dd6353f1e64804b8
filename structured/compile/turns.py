"""Decides which compiles have a worker, and when they may use the cores.

Every compile starts in the quick lane. One that turns out to be slow leaves it for the slow lane, so only
slow compiles wait for a slow one to end.
"""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import CancelledError, Future
from typing import Self

from surefoot.cgroups import num_usable_cores

_QUICK_SECONDS = 0.2  # a compile that has run for longer is slow
_MAX_QUICK_PLACES = 4
_SLOW_PLACES = 3
# A worker that takes one of the forward pass's cores stalls all its threads, which wait for each other.
_TIME_SHARE = 0.25  # that all compiles get between them, while they must spare the cores
_BURST_SECONDS = 0.4  # of credit that can be saved
_QUICK_RESERVE_SECONDS = 0.2  # of that, which slow compiles leave to quick ones
_MAX_PAUSE_SECONDS = 1.0  # after which a compile runs briefly without credit, as quick ones may never leave it any
# A step may barely advance while a worker runs. So all workers rest together, in every second period of this length.
_REST_SECONDS = 0.1


class Lane:
    """A number of places, which are given out in order of arrival. A ticket is done once it has a place."""

    def __init__(self, num_places: int) -> None:
        self._num_places = num_places
        self._tickets: list[Future[None]] = []  # those that have a place, and then those that wait
        self._lock = threading.Lock()

    @property
    def has_waiters(self) -> bool:
        return len(self._tickets) > self._num_places

    def join(self) -> Future[None]:
        ticket: Future[None] = Future()
        with self._lock:
            self._tickets.append(ticket)
            self._give_places()
        return ticket

    def leave(self, ticket: Future[None]) -> None:
        with self._lock:
            self._tickets.remove(ticket)
            self._give_places()

    def _give_places(self) -> None:
        for ticket in self._tickets[: self._num_places]:
            if not ticket.done():
                ticket.set_result(None)


class TimeCredit:
    """The seconds for which workers may run while they must spare the cores. It grows with the clock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._seconds = _BURST_SECONDS
        self._last_time = clock()
        self._lock = threading.Lock()

    @property
    def is_rest_time(self) -> bool:
        return self.clock() % (2 * _REST_SECONDS) >= _REST_SECONDS

    def spend(self, seconds: float) -> float:
        """Returns the credit that is left. A debt is bounded, as short compiles run without asking."""
        with self._lock:
            now = self.clock()
            earned = _TIME_SHARE * (now - self._last_time)
            self._last_time = now
            self._seconds = max(-_BURST_SECONDS, min(self._seconds + earned, _BURST_SECONDS) - seconds)
            return self._seconds


class Lanes:
    """What the compiles of one process share."""

    def __init__(self) -> None:
        self.quick = Lane(max(1, min(_MAX_QUICK_PLACES, num_usable_cores() // 2)))
        self.slow = Lane(_SLOW_PLACES)
        self.credit = TimeCredit()


class Turn:
    """One compile's place in the lanes. A `with` block waits for it, and raises `CancelledError` if abandoned first."""

    def __init__(self, lanes: Lanes, abandoned: Future[None], must_spare_cores: Callable[[], bool]) -> None:
        self._lanes = lanes
        self._abandoned = abandoned
        self._must_spare_cores = must_spare_cores
        self._tickets: dict[Lane, Future[None]] = {}
        self._seconds_run = 0.0
        self._last_run_time = lanes.credit.clock()

    def __enter__(self) -> Self:
        self._wait_for_place(self._lanes.quick)
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    @property
    def is_abandoned(self) -> bool:
        return self._abandoned.done()

    def must_give_way(self) -> bool:
        """Whether it is slow and holds up others in the quick lane. It first takes any place in the slow lane."""
        self._change_lanes_if_slow()
        quick = self._lanes.quick
        return self.is_slow and quick in self._tickets and quick.has_waiters

    @property
    def may_load(self) -> bool:
        """Whether its worker may now start up or load a library. That is done once, so it needs no credit."""
        return not (self._lanes.credit.is_rest_time and self._must_spare_cores())

    @property
    def may_run(self) -> bool:
        """Whether its worker may now compile."""
        credit = self._lanes.credit
        reserve = _QUICK_RESERVE_SECONDS if self.is_slow else 0
        is_overdue = credit.clock() - self._last_run_time > _MAX_PAUSE_SECONDS
        return not self._must_spare_cores() or (not credit.is_rest_time and (is_overdue or credit.spend(0) > reserve))

    def add_time(self, seconds: float) -> None:
        """Counts time for which it has compiled. Once it is slow, it moves to the slow lane when it can."""
        self._seconds_run += seconds
        self._last_run_time = self._lanes.credit.clock()
        if self._must_spare_cores():
            self._lanes.credit.spend(seconds)
        self._change_lanes_if_slow()

    def wait_in_slow_lane(self) -> None:
        """Gives up its place in the quick lane, and waits for one in the slow lane."""
        self._leave_lane(self._lanes.quick)
        self._wait_for_place(self._lanes.slow)

    def leave(self) -> None:
        for lane in list(self._tickets):
            self._leave_lane(lane)

    @property
    def is_slow(self) -> bool:
        return self._seconds_run > _QUICK_SECONDS

    def _change_lanes_if_slow(self) -> None:
        if self.is_slow and self._ticket_for(self._lanes.slow).done():
            self._leave_lane(self._lanes.quick)

    def _ticket_for(self, lane: Lane) -> Future[None]:
        if lane not in self._tickets:
            self._tickets[lane] = lane.join()
        return self._tickets[lane]

    def _wait_for_place(self, lane: Lane) -> None:
        futures.wait([self._ticket_for(lane), self._abandoned], return_when=futures.FIRST_COMPLETED)
        if self.is_abandoned:
            self.leave()
            raise CancelledError

    def _leave_lane(self, lane: Lane) -> None:
        if lane in self._tickets:
            lane.leave(self._tickets.pop(lane))
