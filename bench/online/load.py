"""Sends a workload's requests, a number at a time or at a rate."""

import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from surefoot.bench.online.client import Endpoint, Exchange
from surefoot.workloads import Row

Body = dict[str, Any]


class Load(NamedTuple):
    """One of the two."""

    concurrency: int | None = None
    request_rate: float | None = None  # a second


def body_of(row: Row, fields: Mapping[str, Any]) -> Body:
    body = {**fields, "messages": row.messages}
    if row.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": row.schema}}
    return body


def warm_up(endpoint: Endpoint, fields: Mapping[str, Any]) -> Exchange:
    brief = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": max(8, fields.get("min_tokens", 0))}
    return endpoint.chat({**fields, **brief})


def send_all(
    endpoint: Endpoint, bodies: Sequence[Body], load: Load, on_done: Callable[[int, Exchange], object]
) -> None:
    """At a rate, arrivals are a Poisson process that does not wait for the server, and the same one every time."""
    places, rng = threading.Semaphore(load.concurrency or len(bodies)), random.Random(0)
    threads, due = [], time.perf_counter()

    def send(index: int, since: float | None) -> None:
        try:
            on_done(index, endpoint.chat(bodies[index], since))
        finally:
            places.release()

    for index in range(len(bodies)):
        places.acquire()
        time.sleep(max(0, due - time.perf_counter()))
        # Daemons, so that Ctrl-C need not wait for their replies.
        threads.append(threading.Thread(target=send, args=(index, due if load.request_rate else None), daemon=True))
        threads[-1].start()
        due += rng.expovariate(load.request_rate) if load.request_rate else 0
    for thread in threads:
        thread.join()
