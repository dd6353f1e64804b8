"""Runs a group of scenarios. All their servers stay loaded, and take turns, so that only one has work at a time."""

import contextlib
import sys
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
from surefoot.errors import GenerationError, OptionError
from surefoot.workloads import Row

Command = tuple[str, ...]

_REST_SECONDS = 0.1  # for the previous server's threads to stop spinning
_WARM_UP_FIELDS = {  # with a schema, so that whatever a server starts for its first grammar is not timed
    "temperature": 0,
    "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"type": "string"}}},
}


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
    operations_per_second: list[float] = field(default_factory=list)  # of integers, for a quantized file


@dataclass
class _Round:
    """The requests that each server gets in its turn, and the scenarios that count them."""

    workload: str
    rows: list[Row]
    scenario_indices: list[int] = field(default_factory=list)


def run_scenarios(
    scenarios: Sequence[Scenario],
    commands: Sequence[Mapping[str, Sequence[str]]],
    workloads: Mapping[str, list[Row]],
    probe: HardwareProbe,
) -> list[ScenarioTimings]:
    """Returns the timings of each scenario, given its servers' commands by name.

    Scenarios that have the same command share a server, which gets each row once, so that no prompt is in its cache.
    """
    servers = [{name: tuple(command) for name, command in named.items()} for named in commands]
    rounds = _plan_rounds(scenarios, workloads)
    all_timings = [ScenarioTimings() for _ in scenarios]
    with contextlib.ExitStack() as stack:
        names = {command: name for named in servers for name, command in named.items()}
        clients = {command: stack.enter_context(start_server(command)) for command in names}
        for command, client in clients.items():
            response = warm_up(client, _WARM_UP_FIELDS)
            if response.error:
                raise GenerationError(f"{names[command]} failed the warm-up request ({response.error})")

        order = list(clients)
        for number, round_ in enumerate(rounds, 1):
            print(f"{scenarios[0].model_label}: round {number} of {len(rounds)}", file=sys.stderr, flush=True)
            runs: dict[Command, ServerRun] = {}
            for command in order:
                users = [scenarios[index] for index in round_.scenario_indices if command in servers[index].values()]
                if users:
                    longest = max(users, key=lambda scenario: scenario.max_tokens)
                    runs[command] = _run_rows(clients[command], longest, round_.workload, round_.rows)
            order.reverse()  # so that a steady drift in the machine's speed cancels
            time.sleep(_REST_SECONDS)
            bytes_per_second = probe.bytes_per_second()
            operations_per_second = probe.operations_per_second(integers=scenarios[0].quant is not None)
            for index in round_.scenario_indices:
                timings = all_timings[index]
                timings.bytes_per_second.append(bytes_per_second)
                timings.operations_per_second.append(operations_per_second)
                for name, command in servers[index].items():
                    timings.runs[name].append(runs[command])
    return all_timings


def _plan_rounds(scenarios: Sequence[Scenario], workloads: Mapping[str, list[Row]]) -> list[_Round]:
    """A round is one row, or a whole workload if the scenario has several clients."""
    rounds: list[_Round] = []
    for index, scenario in enumerate(scenarios):
        for workload in scenario.num_rows:
            rows = scenario.rows(workload, workloads[workload])
            if not rows:
                raise OptionError(f"{workload} has no row of up to {scenario.max_prompt_chars} characters; add some")
            for batch in [[row] for row in rows] if scenario.concurrency == 1 else [rows]:
                shared = (round_ for round_ in rounds if round_.workload == workload and round_.rows[0] is batch[0])
                round_ = next(shared, None)
                if round_ is None:
                    round_ = _Round(workload, batch)
                    rounds.append(round_)
                round_.scenario_indices.append(index)
    return rounds


def _run_rows(client: ChatClient, scenario: Scenario, workload: str, rows: Sequence[Row]) -> ServerRun:
    bodies = [request_body(row, {"temperature": 0, "max_tokens": scenario.max_tokens}) for row in rows]
    responses: dict[int, TimedResponse] = {}
    time.sleep(_REST_SECONDS)
    start = time.perf_counter()
    send_all(client, bodies, LoadLevel(scenario.concurrency), on_response=responses.__setitem__)
    seconds = time.perf_counter() - start
    return ServerRun(workload, [(row, responses[index]) for index, row in enumerate(rows)], seconds)
