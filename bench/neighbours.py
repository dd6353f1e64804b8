"""Sends each costly request beside a plain stream, and reports how much that stream was held up.

The stream's pace is given as a share of the pace that it has beside ordinary JSON requests. A request that is
answered quickly is sent again, for 3 seconds. Flags that are not listed go to `surefoot serve`.
"""

import argparse
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from surefoot.bench.common.costly_requests import COMPLETIONS, COSTLY_REQUESTS, CostlyRequest, chat_body
from surefoot.bench.common.http_client import HttpClient, iter_chunks
from surefoot.bench.common.server_process import ServerProcess
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.errors import GenerationError

_MIN_SECONDS = 3.0  # to watch the stream for, as work may go on after a response
# Without speculation, the stream's pace does not depend on its text.
_STREAM = {"prompt": "Once upon a time", "stream": True, "ignore_eos": True, "max_tokens": 4000, "speculation": False}
_ORDINARY_SCHEMA = {"type": "array", "items": {"type": "string"}}
_ORDINARY = CostlyRequest(lambda: chat_body("List some animals.", {"json": _ORDINARY_SCHEMA}))
_OTHER_BACKEND = CostlyRequest(lambda: chat_body("Hi", {"regex": "a", "backend": "xgrammar"}))


class Disturbance(NamedTuple):
    status: int | None  # of the other request; None if its client hung up
    longest_gap: float
    chunks_per_second: float


def watch_stream(client: HttpClient, disturb: Callable[[], int | None]) -> Disturbance:
    """Calls `disturb` once a stream is flowing, and times the stream's chunks from then on."""
    arrivals: list[float] = []
    is_flowing = threading.Event()
    should_stop = threading.Event()

    def read() -> None:
        try:
            with client.open(COMPLETIONS, _STREAM) as response:
                for _ in iter_chunks(response):
                    arrivals.append(time.perf_counter())
                    is_flowing.set()
                    if should_stop.is_set():
                        return
        finally:
            is_flowing.set()

    reader = threading.Thread(target=read)
    reader.start()
    is_flowing.wait()
    started = time.perf_counter()
    status = disturb()
    seconds = time.perf_counter() - started
    time.sleep(max(0, _MIN_SECONDS - seconds))
    if not reader.is_alive():
        raise GenerationError("the plain stream ended early; give a model with a longer context, or lower --seconds")
    should_stop.set()
    reader.join()
    times = [started, *(arrival for arrival in arrivals if arrival > started)]
    longest_gap = max(later - earlier for earlier, later in pairwise(times))
    return Disturbance(status, longest_gap, (len(times) - 1) / (times[-1] - started))


def _beside(client: HttpClient, request: CostlyRequest, patience: float) -> Disturbance:
    bodies = request.encode()

    def send_while_answered() -> int | None:
        deadline = time.perf_counter() + _MIN_SECONDS
        while (status := request.send(client, bodies, patience)) == 200 and time.perf_counter() < deadline:
            pass
        return status

    return watch_stream(client, send_while_answered)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=10, help="after which a costly request's client hangs up")
    parser.add_argument("--only", nargs="+", default=[""], help="send only the requests with such text in their names")
    args, server_flags = parser.parse_known_args(argv)
    with ServerProcess([args.model, *server_flags]) as server:
        for request in (_ORDINARY, _OTHER_BACKEND):  # starts a compile worker, and imports the libraries
            request.send(server, request.encode(max_tokens=1), patience=60)
        usual = _beside(server, _ORDINARY, args.seconds)  # first, as a costly request may leave work behind
        print_markdown_header(["Request", "Its status", "Longest gap, s", "Pace"])
        for name, request in COSTLY_REQUESTS.items():
            if not any(text in name for text in args.only):
                continue
            costly = _beside(server, request, args.seconds)
            pace = costly.chunks_per_second / usual.chunks_per_second
            status = str(costly.status or "hung up")
            print_markdown_row([name, status, f"{costly.longest_gap:.2f}", f"{pace:.0%}"])
            time.sleep(_MIN_SECONDS)  # for any work that it left behind


if __name__ == "__main__":
    main()
