"""Builds a workload's requests and sends them, at a fixed concurrency or at a fixed rate."""

import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from surefoot.bench.online.client import ChatClient, TimedResponse
from surefoot.workloads import Row

_WARM_UP_TOKENS = 8


class LoadLevel(NamedTuple):
    """How hard to drive a server. Only one of the fields is set."""

    concurrency: int | None = None
    request_rate: float | None = None  # requests a second


def request_body(row: Row, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The row's messages and schema, with the `fields` that all requests share."""
    body = {**fields, "messages": row.messages}
    if row.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": row.schema}}
    return body


def warm_up(client: ChatClient, fields: Mapping[str, Any]) -> TimedResponse:
    max_tokens = max(_WARM_UP_TOKENS, fields.get("min_tokens", 0))
    return client.chat({**fields, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": max_tokens})


def send_all(
    client: ChatClient,
    bodies: Sequence[Mapping[str, Any]],
    load: LoadLevel,
    on_response: Callable[[int, TimedResponse], object],
) -> None:
    """Sends each request from a thread of its own, which passes the request's index and response to `on_response`.

    At a request rate, the arrivals are a Poisson process that does not wait for the server. They are the same in every
    run, and a request is timed from when it was due, even if it was sent late.
    """
    concurrency_limit = threading.Semaphore(load.concurrency or len(bodies))

    def send(index: int, start_time: float | None) -> None:
        try:
            on_response(index, client.chat(bodies[index], start_time))
        finally:
            concurrency_limit.release()

    rng = random.Random(0)
    threads = []
    due_time = time.perf_counter()
    for index in range(len(bodies)):
        concurrency_limit.acquire()
        time.sleep(max(0, due_time - time.perf_counter()))
        start_time = due_time if load.request_rate else None
        # A daemon, so that Ctrl-C need not wait for the response.
        thread = threading.Thread(target=send, args=(index, start_time), daemon=True)
        thread.start()
        threads.append(thread)
        if load.request_rate:
            due_time += rng.expovariate(load.request_rate)
    for thread in threads:
        thread.join()
