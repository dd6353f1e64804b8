"""Runs one event. All its servers are loaded, and one at a time has work."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.bench.common.machine import Meter
from surefoot.bench.online.client import Endpoint, Exchange
from surefoot.bench.online.load import Load, body_of, send_all, warm_up
from surefoot.bench.race.scenarios import Event
from surefoot.bench.race.servers import serving
from surefoot.errors import GenerationError
from surefoot.workloads import Row

_REST_SECONDS = 0.1  # for the last entrant's threads to stop spinning


class Heat(NamedTuple):
    """One entrant's turn: a row, or with several clients a whole workload."""

    workload: str
    done: list[tuple[Row, Exchange]]
    seconds: float


@dataclass
class Outcome:
    heats: defaultdict[str, list[Heat]] = field(default_factory=lambda: defaultdict(list))  # by entrant
    # What the machine could do between the heats.
    bytes_per_second: list[float] = field(default_factory=list)
    operations_per_second: list[float] = field(default_factory=list)


def _heat(endpoint: Endpoint, event: Event, workload: str, rows: Sequence[Row]) -> Heat:
    bodies = [body_of(row, {"temperature": 0, "max_tokens": event.max_tokens}) for row in rows]
    time.sleep(_REST_SECONDS)
    done, started = dict[int, Exchange](), time.perf_counter()
    send_all(endpoint, bodies, Load(event.clients), done.__setitem__)
    return Heat(workload, [(row, done[index]) for index, row in enumerate(rows)], time.perf_counter() - started)


def run_event(
    event: Event, commands: Mapping[str, Sequence[str]], workloads: Mapping[str, list[Row]], meter: Meter
) -> Outcome:
    outcome, order = Outcome(), list(commands)
    turns = [(name, workloads[name][:count]) for name, count in event.rows.items()]
    if event.clients == 1:
        turns = [(name, [row]) for name, rows in turns for row in rows]
    with contextlib.ExitStack() as stack:
        endpoints = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        for name, endpoint in endpoints.items():
            if error := warm_up(endpoint, {"temperature": 0}).error:
                raise GenerationError(f"{name} failed a first request ({error})")
        for turn in turns:
            for name in order:
                outcome.heats[name].append(_heat(endpoints[name], event, *turn))
            order.reverse()  # so that a steady drift in the machine's speed cancels
            time.sleep(_REST_SECONDS)
            outcome.bytes_per_second.append(meter.bytes_per_second())
            outcome.operations_per_second.append(meter.operations_per_second())
    return outcome
