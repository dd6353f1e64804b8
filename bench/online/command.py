"""Defines the flags of `surefoot bench --url`, and runs it."""

import argparse
import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from tqdm import tqdm

from surefoot import GenerationError, OptionError, SamplingParams
from surefoot.bench.common.files import FORMAT_VERSION, Workload, output_paths, save_json
from surefoot.bench.common.request_params import derived_seed
from surefoot.bench.online.client import ChatClient, TimedResponse
from surefoot.bench.online.load import LoadLevel, request_body, send_all, warm_up
from surefoot.bench.online.results import LoadResult
from surefoot.bench.online.summary import LatencyLimits, summarise
from surefoot.bench.online.table import render
from surefoot.engine.config import EngineConfig
from surefoot.workloads import Row

FLAGS = ("api_key", "request_rate", "first_token_limit", "token_limit")  # those that mean nothing without --url


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("measuring a server")
    group.add_argument("--url", help="Measure this OpenAI-compatible server instead, such as http://127.0.0.1:8000/v1.")
    group.add_argument("--api-key", metavar="KEY", help="The server's key. The default is SUREFOOT_API_KEY, if set.")
    group.add_argument(
        "--request-rate",
        type=_positive_float,
        action="extend",
        nargs="+",
        metavar="N",
        help="Requests a second, arriving at random whether or not others have ended. Each value is a run of its own.",
    )
    group.add_argument(
        "--first-token-limit",
        type=_positive_float,
        metavar="SECONDS",
        help="For goodput: the longest acceptable time to the first token.",
    )
    group.add_argument(
        "--token-limit",
        type=_positive_float,
        metavar="SECONDS",
        help="For goodput: the longest acceptable mean time for each later token.",
    )


def _positive_float(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-6 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def run(args: argparse.Namespace, config: EngineConfig, params: SamplingParams, workloads: Sequence[Workload]) -> None:
    """Measures and reports. After Ctrl-C or an error, it still reports the requests that had finished."""
    _refuse_unsupported_options(args, config, params)
    client = ChatClient(args.url, args.api_key or os.environ.get("SUREFOOT_API_KEY"))
    json_path, _ = output_paths(args, workloads)
    rows = [row for workload in workloads for row in workload.rows]
    loads = _load_levels(args)
    limits = LatencyLimits(args.first_token_limit, args.token_limit)

    fields = params.model_dump(mode="json", exclude_unset=True)
    fields["model"] = args.model or client.first_model()
    if len(loads) * args.repeats > 1 and "cache_salt" not in fields:
        logging.getLogger("surefoot").warning(
            "repeated prompts may hit the server's prefix cache; add --cache-salt, if the server takes one"
        )
    response = warm_up(client, {name: value for name, value in fields.items() if name != "structured_outputs"})
    if response.error:
        raise GenerationError(f"the server failed the warm-up request ({response.error})")

    results: list[LoadResult] = []
    complete = False
    try:
        for load_idx, load in enumerate(loads):
            passes = range(load_idx * args.repeats, (load_idx + 1) * args.repeats)
            bodies = [body for pass_idx in passes for body in _request_bodies(rows, fields, pass_idx)]
            _measure(client, rows * args.repeats, bodies, load, limits, results)
        complete = True
    finally:
        if results:
            report = {
                "format_version": FORMAT_VERSION,
                "created": datetime.now(UTC).isoformat(timespec="seconds"),
                "complete": complete,
                "model": fields["model"],
                "url": client.base_url,
                "options": {"repeats": args.repeats, "fields": fields, "limits": limits._asdict()},
                "workloads": [dataclasses.asdict(workload.info()) for workload in workloads],
                "loads": [dataclasses.asdict(result) for result in results],
            }
            try:
                if json_path:
                    save_json(json_path, report)
            finally:
                title = f"{fields['model']} at {client.base_url}" + ("" if complete else "; stopped early")
                print(render(title, results), flush=True)
    if any(result.failed == len(result.requests) for result in results):
        raise GenerationError("every request of a run failed; the table gives the reasons")


def _refuse_unsupported_options(args: argparse.Namespace, config: EngineConfig, params: SamplingParams) -> None:
    engine_options = sorted(config.model_fields_set)
    if args.speculative_configs:
        engine_options.append("speculative_config")
    if engine_options:
        raise OptionError(f"{engine_options[0]} is set where the server starts, so --url cannot honour it; remove it")
    is_given = {"plot": args.plot is not None, "n": params.n > 1, "logprobs": params.logprobs is not None}
    unsupported = [name for name in is_given if is_given[name]]
    if unsupported:
        raise OptionError(f"{unsupported[0]} does not work with --url; remove it")


def _load_levels(args: argparse.Namespace) -> list[LoadLevel]:
    loads = [LoadLevel(concurrency=concurrency) for concurrency in args.concurrency or ()]
    loads += [LoadLevel(request_rate=rate) for rate in args.request_rate or ()]
    return list(dict.fromkeys(loads)) or [LoadLevel(concurrency=1)]


def _request_bodies(rows: Sequence[Row], fields: dict[str, Any], pass_idx: int) -> list[dict[str, Any]]:
    """The bodies for one pass over the rows. Each request gets a seed of its own, and each pass a cache salt."""
    bodies = [request_body(row, fields) for row in rows]
    for row_idx, body in enumerate(bodies):
        if "seed" in fields:  # in 31 bits, as some servers keep no more
            body["seed"] = derived_seed(fields["seed"], pass_idx * len(rows) + row_idx) % 2**31
        if "cache_salt" in fields:
            body["cache_salt"] += f" {pass_idx}"
    return bodies


def _measure(
    client: ChatClient,
    rows: Sequence[Row],
    bodies: Sequence[dict[str, Any]],
    load: LoadLevel,
    limits: LatencyLimits,
    results: list[LoadResult],
) -> None:
    """Runs one load level, and appends its result to `results` even if the run is interrupted."""
    responses: dict[int, TimedResponse] = {}
    start = time.perf_counter()
    with tqdm(total=len(bodies), unit="request", disable=None, leave=False) as bar:

        def record(index: int, response: TimedResponse) -> None:
            responses[index] = response
            bar.update()

        try:
            send_all(client, bodies, load, record)
        finally:
            finished = responses.copy()  # after an interruption, threads may still be adding to it
            if finished:
                in_order = [(rows[index], finished[index]) for index in sorted(finished)]
                results.append(summarise(load, in_order, time.perf_counter() - start, limits))
