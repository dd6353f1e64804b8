"""Runs one scenario. All its servers stay loaded, and they take turns, so that only one has work at a time."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.bench.common.machine import HardwareProbe
from surefoot.bench.online.client import ChatClient, TimedResponse
from surefoot.bench.online.load import LoadLevel, request_body, send_all, warm_up
from surefoot.bench.race.scenarios import Scenario
from surefoot.bench.race.servers import start_server
from surefoot.errors import GenerationError
from surefoot.workloads import Row

_REST_SECONDS = 0.1  # for the previous server's threads to stop spinning


class ServerRun(NamedTuple):
    """One server's turn: a single row, or a whole workload if the scenario has several clients."""

    workload: str
    responses: list[tuple[Row, TimedResponse]]
    seconds: float


@dataclass
class ScenarioTimings:
    """Each server's runs by its name, and the machine's limits as measured between the runs."""

    runs: defaultdict[str, list[ServerRun]] = field(default_factory=lambda: defaultdict(list))
    bytes_per_second: list[float] = field(default_factory=list)
    operations_per_second: list[float] = field(default_factory=list)


def run_scenario(
    scenario: Scenario, commands: Mapping[str, Sequence[str]], workloads: Mapping[str, list[Row]], probe: HardwareProbe
) -> ScenarioTimings:
    turns = [(workload, workloads[workload][:count]) for workload, count in scenario.num_rows.items()]
    if scenario.concurrency == 1:
        turns = [(workload, [row]) for workload, rows in turns for row in rows]
    timings = ScenarioTimings()
    with contextlib.ExitStack() as stack:
        clients = {server: stack.enter_context(start_server(command)) for server, command in commands.items()}
        for server, client in clients.items():
            response = warm_up(client, {"temperature": 0})
            if response.error:
                raise GenerationError(f"{server} failed the warm-up request ({response.error})")
        order = list(clients)
        for workload, rows in turns:
            for server in order:
                timings.runs[server].append(_run_rows(clients[server], scenario, workload, rows))
            order.reverse()  # so that a steady drift in the machine's speed cancels
            time.sleep(_REST_SECONDS)
            timings.bytes_per_second.append(probe.bytes_per_second())
            timings.operations_per_second.append(probe.operations_per_second())
    return timings


def _run_rows(client: ChatClient, scenario: Scenario, workload: str, rows: Sequence[Row]) -> ServerRun:
    bodies = [request_body(row, {"temperature": 0, "max_tokens": scenario.max_tokens}) for row in rows]
    responses: dict[int, TimedResponse] = {}
    time.sleep(_REST_SECONDS)
    start = time.perf_counter()
    send_all(client, bodies, LoadLevel(scenario.concurrency), on_response=responses.__setitem__)
    seconds = time.perf_counter() - start
    return ServerRun(workload, [(row, responses[index]) for index, row in enumerate(rows)], seconds)
