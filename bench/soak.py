"""Soaks a server with mixed requests, and exits with 1 unless it held up.

A tenth of the requests are bad, a tenth of the clients hang up, and one request in 200 is costly. Flags that are not
listed go to `surefoot serve`.
"""

import argparse
import json
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jsonschema
import psutil

from surefoot.bench.common.costly_requests import CHAT, COMPLETIONS, COSTLY_REQUESTS
from surefoot.bench.common.http_client import parse_stream
from surefoot.bench.common.server_process import ServerProcess

_FAILED = "FAILED"  # starts the outcome of a request that the server handled wrongly

_SMALL_KV_CACHE = ["--max-model-len", "1024", "--num-kv-blocks", "96"]
_MEMORY_SAMPLES = 10
_COSTLY_PATIENCE_SECONDS = 10
_MAX_MEMORY_GROWTH = 0.03  # of resident memory, over the second half of the requests

_WORDS = ("cat", "harbour", "seven", "blue", "orchard", "winter", "lamp", "Miso", "río", "quietly")
_PATTERN = r"\d{3}-[a-z]{4}"
# Whole bodies, or fields that spoil a good body.
_BAD_BODIES: list[dict[str, Any] | bytes] = [
    b'{"messages": [',
    b"[" * 5000,
    {"temperature": -1},
    {"guided_jsn": {}},
    {"guided_regex": "^(ab$", "stream": True},
    {"guided_json": {"type": "string", "minLength": 5, "maxLength": 2}},
    {"messages": [{"role": "user", "content": "far too long " * 2000}]},
    {"logit_bias": {"99999999": 1}},
    {"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]},
    {"guided_choice": ["yes"], "allowed_token_ids": [0]},
    {"n": 1000},
    {"model": "another"},
]


class GoodRequest(NamedTuple):
    """A request that the server must answer."""

    path: str
    body: dict[str, Any]
    # Checks a choice's text and its tool calls. None accepts any reply.
    is_valid: Callable[[str, list[Any]], bool] | None = None


# Under load, this must get the same reply as on an idle server.
_SEEDED_REQUEST = GoodRequest(
    CHAT,
    {"messages": [{"role": "user", "content": "Tell me of a cat."}], "seed": 1, "max_tokens": 40, "stream": False},
)
# These sequences together outgrow the KV cache, so some are preempted however briefly the model answers the rest.
_CROWDING_REQUEST = GoodRequest(CHAT, _SEEDED_REQUEST.body | {"n": 8, "ignore_eos": True, "max_tokens": 200})


def _random_schema(rng: random.Random) -> dict[str, Any]:
    """One of 600 schemas, which is more than the grammar compiler's cache holds."""
    age = {"type": "integer", "minimum": 0, "maximum": rng.randint(1, 600)}
    properties = {"name": {"type": "string", "maxLength": 6}, "age": age, "kind": {"enum": ["cat", "dog"]}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _random_request(rng: random.Random) -> GoodRequest:
    prompt = " ".join(rng.choices(_WORDS, k=rng.randint(1, 24)))
    schema = _random_schema(rng)
    sampling = {"stream": rng.random() < 0.5, "temperature": rng.choice([0, 0.7, 1]), "max_tokens": 400}
    chat: dict[str, Any] = {**sampling, "messages": [{"role": "user", "content": prompt}]}
    short = {"max_tokens": rng.randint(1, 96)}
    response_format = {"response_format": {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}}
    tool = {
        "tools": [{"function": {"name": "pet", "parameters": schema}}],
        "tool_choice": {"function": {"name": "pet"}},
    }

    def text_fits_schema(text: str, _: list[Any]) -> bool:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))

    def text_fits_pattern(text: str, _: list[Any]) -> bool:
        return re.fullmatch(_PATTERN, text) is not None

    def arguments_fit_schema(_: str, calls: list[Any]) -> bool:
        return text_fits_schema("".join(call["function"]["arguments"] for call in calls), [])

    return rng.choice(
        [
            GoodRequest(CHAT, chat | short),
            GoodRequest(CHAT, chat | short | {"n": 2, "logprobs": True, "stop": ["."], "speculation": False}),
            GoodRequest(COMPLETIONS, {**sampling, **short, "prompt": rng.choices(range(3, 250), k=20)}),
            GoodRequest(CHAT, chat | response_format | {"frequency_penalty": 0.5}, text_fits_schema),
            GoodRequest(CHAT, chat | {"guided_regex": _PATTERN}, text_fits_pattern),
            GoodRequest(CHAT, chat | tool, arguments_fit_schema),
        ]
    )


def _checked_replies(request: GoodRequest, response: str) -> list[str] | None:
    """Returns the text of each choice, or None unless every choice has finished and is valid."""
    chunks = parse_stream(response) if request.body["stream"] else [json.loads(response)]
    replies = []
    for index in range(request.body.get("n", 1)):
        pieces = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        # A chat stream has deltas, a whole chat has a message, and a completion has bare text.
        messages = [piece.get("delta", piece.get("message", {"content": piece.get("text")})) for piece in pieces]
        text = "".join(message.get("content") or "" for message in messages)
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        if pieces[-1]["finish_reason"] not in ("stop", "length", "tool_calls"):
            return None
        if request.is_valid and not request.is_valid(text, calls):
            return None
        replies.append(text)
    return replies


class MixedTraffic:
    """Sends numbered requests of every kind. A request's number decides its kind and its content."""

    def __init__(self, server: ServerProcess) -> None:
        self._server = server
        _, response = server.call(CHAT, _SEEDED_REQUEST.body)
        self._replies_when_idle = _checked_replies(_SEEDED_REQUEST, response)

    def send(self, number: int) -> str:
        """Sends one request, and returns its outcome in words."""
        rng = random.Random(number)
        try:
            if number % 10 == 0:
                return self._send_bad(rng)
            if number % 10 == 1:
                return self._send_and_hang_up(rng)
            if number % 20 == 2:
                return self._send_good(number, _SEEDED_REQUEST)
            if number % 200 == 3:
                return self._send_good(number, _CROWDING_REQUEST)
            if number % 200 == 104:
                return self._send_costly(number // 200)
            return self._send_good(number, _random_request(rng))
        except Exception as error:
            return f"{_FAILED}: request {number} raised {error!r}"

    def _send_good(self, number: int, request: GoodRequest) -> str:
        status, response = self._server.call(request.path, request.body)
        replies = _checked_replies(request, response) if status == 200 else None
        if replies is None or (request is _SEEDED_REQUEST and replies != self._replies_when_idle):
            return f"{_FAILED}: request {number} got {status} {response[-300:]}"
        return "answered and valid"

    def _send_bad(self, rng: random.Random) -> str:
        bad = rng.choice(_BAD_BODIES)
        status, response = self._server.call(CHAT, bad if isinstance(bad, bytes) else _SEEDED_REQUEST.body | bad)
        is_refused = 400 <= status < 500 and json.loads(response)["error"]["message"]
        return "bad and refused" if is_refused else f"{_FAILED}: {str(bad)[:80]} got {status}"

    def _send_costly(self, turn: int) -> str:
        name = list(COSTLY_REQUESTS)[turn % len(COSTLY_REQUESTS)]
        request = COSTLY_REQUESTS[name]
        status = request.send(self._server, request.encode(), _COSTLY_PATIENCE_SECONDS)
        return "costly and dealt with" if status is None or status < 500 else f"{_FAILED}: {name} got {status}"

    def _send_and_hang_up(self, rng: random.Random) -> str:
        """Hangs up after the first line of a stream, or after a short wait."""
        request = _random_request(rng)
        body = request.body | {"ignore_eos": True, "max_tokens": 500}
        with self._server.sending(request.path, body) as connection:
            if body["stream"] and rng.random() < 0.7:
                with connection.getresponse() as response:
                    response.readline()
            else:
                time.sleep(rng.random() * 0.2)
        return "hung up"


def _metrics_when_idle(server: ServerProcess) -> dict[str, float]:
    """Returns the metrics once the server has aborted the last clients' requests, or after 10 seconds."""
    for _ in range(100):
        metrics = server.metrics()
        if metrics["num_requests_running"] == 0 and metrics["num_requests_waiting"] == 0:
            break
        time.sleep(0.1)
    return metrics


def soak(server: ServerProcess, num_requests: int, num_clients: int) -> dict[str, bool]:
    """Sends the requests, and returns each finding in words with whether it is as it should be."""
    process = psutil.Process(server.process.pid)
    outcomes: Counter[str] = Counter()
    resident_mb: list[float] = []
    start = time.perf_counter()
    traffic = MixedTraffic(server)
    with ThreadPoolExecutor(num_clients) as pool:
        for num_done, outcome in enumerate(pool.map(traffic.send, range(num_requests)), 1):
            outcomes[outcome] += 1
            if num_done * _MEMORY_SAMPLES // num_requests > len(resident_mb):
                resident_mb.append(process.memory_info().rss / 1e6)
    seconds = time.perf_counter() - start

    metrics = _metrics_when_idle(server)
    preemptions = metrics["num_preemptions_total"]
    aborts = metrics["request_success_total/abort"]
    kv_cache_usage = metrics["kv_cache_usage_perc"]
    halfway_mb = resident_mb[_MEMORY_SAMPLES // 2 - 1]
    memory_growth = resident_mb[-1] / halfway_mb - 1
    health_status, _ = server.call("/health")
    return {
        f"{metrics['generation_tokens_total']:.0f} tokens in {seconds:.0f} s": True,
        **{f"{count} {outcome}": not outcome.startswith(_FAILED) for outcome, count in sorted(outcomes.items())},
        f"{preemptions:.0f} preemptions": preemptions > 0,
        f"{aborts:.0f} sequences aborted": aborts > 0,
        f"{kv_cache_usage:.0%} of the blocks still in use": kv_cache_usage == 0,
        f"MB resident at each tenth: {' '.join(f'{size:.0f}' for size in resident_mb)}": True,
        f"{memory_growth:+.1%} over the second half": memory_growth < _MAX_MEMORY_GROWTH,
        "nothing went wrong in the log": "Traceback" not in server.log and "failed" not in server.log,
        "/health passes": health_status == 200,
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    args, server_flags = parser.parse_known_args(argv)
    if args.requests < _MEMORY_SAMPLES or args.clients < 1:
        parser.error(f"give at least {_MEMORY_SAMPLES} requests and 1 client")
    with ServerProcess([args.model, *_SMALL_KV_CACHE, *server_flags]) as server:
        findings = soak(server, args.requests, args.clients)
    for finding, is_good in findings.items():
        print("ok " if is_good else "BAD", finding)
    return 0 if all(findings.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
