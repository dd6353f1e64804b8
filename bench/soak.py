"""Soaks a server with mixed requests, and exits with 1 unless it held up.

A tenth of the requests are bad, and a tenth of the clients hang up. Flags that are not listed go to `surefoot serve`.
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

from surefoot.bench.common.server_process import ServerProcess, chunks_of

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_SMALL_CACHE = ["--max-model-len", "1024", "--num-kv-blocks", "96"]
# Replies that together outgrow that cache, so that some are preempted however briefly the model answers the rest.
_CROWDING = {"n": 8, "ignore_eos": True, "max_tokens": 200}
_MOST_GROWTH = 0.03  # of resident memory, over the second half
_WORDS = ("cat", "harbour", "seven", "blue", "orchard", "winter", "lamp", "Miso", "río", "quietly")
_BAD: list[dict[str, Any] | bytes] = [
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


class Good(NamedTuple):
    path: str
    body: dict[str, Any]
    is_valid: Callable[[str, list[Any]], bool]  # given a choice's text and its calls


def _schema(rng: random.Random) -> dict[str, Any]:
    """One of more than the compiler keeps."""
    age = {"type": "integer", "minimum": 0, "maximum": rng.randint(1, 600)}
    properties = {"name": {"type": "string", "maxLength": 6}, "age": age, "kind": {"enum": ["cat", "dog"]}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _fits(text: str, schema: dict[str, Any]) -> bool:
    return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def _good(rng: random.Random) -> Good:
    prompt, schema = " ".join(rng.choices(_WORDS, k=rng.randint(1, 24))), _schema(rng)
    body: dict[str, Any] = {"stream": rng.random() < 0.5, "temperature": rng.choice([0, 0.7, 1]), "max_tokens": 400}
    chat, short = body | {"messages": [{"role": "user", "content": prompt}]}, {"max_tokens": rng.randint(1, 96)}
    tool = {
        "tools": [{"function": {"name": "pet", "parameters": schema}}],
        "tool_choice": {"function": {"name": "pet"}},
    }
    form = {"response_format": {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}}
    return rng.choice(
        [
            Good(_CHAT, chat | short, lambda *_: True),
            Good(
                _CHAT, chat | short | {"n": 2, "logprobs": True, "stop": ["."], "speculation": False}, lambda *_: True
            ),
            Good(_COMPLETIONS, body | short | {"prompt": rng.choices(range(3, 250), k=20)}, lambda *_: True),
            Good(_CHAT, chat | form | {"frequency_penalty": 0.5}, lambda text, _: _fits(text, schema)),
            Good(
                _CHAT, chat | {"guided_regex": r"\d{3}-[a-z]{4}"}, lambda t, _: bool(re.fullmatch(r"\d{3}-[a-z]{4}", t))
            ),
            Good(
                _CHAT, chat | tool, lambda _, calls: _fits("".join(c["function"]["arguments"] for c in calls), schema)
            ),
        ]
    )


def _texts(good: Good, answer: str) -> list[str] | None:
    """Of the choices, or None unless each is there, has ended, and is valid."""
    chunks = chunks_of(answer) if good.body["stream"] else [json.loads(answer)]
    texts = []
    for index in range(good.body.get("n", 1)):
        pieces = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        messages = [piece.get("delta", piece.get("message", {"content": piece.get("text")})) for piece in pieces]
        texts.append("".join(message.get("content") or "" for message in messages))
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        if pieces[-1]["finish_reason"] not in ("stop", "length", "tool_calls") or not good.is_valid(texts[-1], calls):
            return None
    return texts


class Soak:
    def __init__(self, server: ServerProcess) -> None:
        self._server = server
        body = {"messages": [{"role": "user", "content": "Tell me of a cat."}], "seed": 1, "max_tokens": 40}
        self._repeated = Good(_CHAT, body | {"stream": False}, lambda *_: True)
        self._alone = _texts(self._repeated, server.call(_CHAT, self._repeated.body)[1])

    def one(self, number: int) -> str:
        """What became of a request. A failure starts with FAILED."""
        rng = random.Random(number)
        try:
            if number % 10 == 0:
                return self._bad(rng)
            if number % 10 == 1:
                return self._hang_up(rng)
            good = self._repeated if number % 20 == 2 else _good(rng)
            if number % 200 == 3:
                good = self._repeated._replace(body=self._repeated.body | _CROWDING)
            status, answer = self._server.call(good.path, good.body)
            texts = _texts(good, answer) if status == 200 else None
            if texts is None or (good is self._repeated and texts != self._alone):
                return f"FAILED: request {number} got {status} {answer[-300:]}"
        except Exception as error:
            return f"FAILED: request {number} met {error!r}"
        return "answered and valid"

    def _bad(self, rng: random.Random) -> str:
        bad = rng.choice(_BAD)
        status, answer = self._server.call(_CHAT, bad if isinstance(bad, bytes) else self._repeated.body | bad)
        is_refused = 400 <= status < 500 and json.loads(answer)["error"]["message"]
        return "bad and refused" if is_refused else f"FAILED: {str(bad)[:80]} got {status}"

    def _hang_up(self, rng: random.Random) -> str:
        body = _good(rng).body | {"ignore_eos": True, "max_tokens": 500}
        with self._server.sending(_CHAT if "messages" in body else _COMPLETIONS, body) as connection:
            if body["stream"] and rng.random() < 0.7:
                with connection.getresponse() as response:
                    response.readline()
            else:
                time.sleep(rng.random() * 0.2)
        return "hung up"


def _when_idle(server: ServerProcess) -> dict[str, float]:
    """The last clients' aborts may still be on their way."""
    for _ in range(100):
        metrics = server.metrics()
        if not metrics["num_requests_running"] + metrics["num_requests_waiting"]:
            break
        time.sleep(0.1)
    return metrics


def soak(server: ServerProcess, requests: int, clients: int) -> dict[str, bool]:
    """Each finding, and whether it is as it should be."""
    process, started, outcomes, memory = (
        psutil.Process(server.process.pid),
        time.perf_counter(),
        Counter[str](),
        list[float](),
    )
    with ThreadPoolExecutor(clients) as pool:
        for done, outcome in enumerate(pool.map(Soak(server).one, range(requests)), 1):
            outcomes[outcome] += 1
            if done * 10 // requests > len(memory):
                memory.append(process.memory_info().rss / 1e6)
    seconds, metrics = time.perf_counter() - started, _when_idle(server)
    growth, preemptions = memory[-1] / memory[4] - 1, metrics["num_preemptions_total"]
    return {
        f"{metrics['generation_tokens_total']:.0f} tokens in {seconds:.0f} s": True,
        **{f"{count} {outcome}": not outcome.startswith("FAILED") for outcome, count in sorted(outcomes.items())},
        f"{preemptions:.0f} preemptions": preemptions > 0,
        f"{metrics['request_success_total/abort']:.0f} replies aborted": metrics["request_success_total/abort"] > 0,
        f"{metrics['kv_cache_usage_perc']:.0%} of the blocks still in use": metrics["kv_cache_usage_perc"] == 0,
        f"MB resident at each tenth: {' '.join(f'{size:.0f}' for size in memory)}": True,
        f"{growth:+.1%} over the second half": growth < _MOST_GROWTH,
        "nothing went wrong in the log": "Traceback" not in server.log and "failed" not in server.log,
        "/health passes": server.call("/health")[0] == 200,
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    args, flags = parser.parse_known_args(argv)
    if args.requests < 10 or args.clients < 1:
        parser.error("give at least 10 requests and 1 client")
    with ServerProcess([args.model, *_SMALL_CACHE, *flags]) as server:
        findings = soak(server, args.requests, args.clients)
    for finding, is_good in findings.items():
        print("ok " if is_good else "BAD", finding)
    return 0 if all(findings.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
