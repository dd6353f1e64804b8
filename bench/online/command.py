"""The flags of `surefoot bench --url`, and its run."""

import argparse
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
from surefoot.bench.common.files import Workloads, describe_workload, output_paths, save_json
from surefoot.bench.offline.plan import derived_seed
from surefoot.bench.offline.results import FORMAT_VERSION
from surefoot.bench.online.client import Endpoint, Exchange
from surefoot.bench.online.load import Body, Load, body_of, send_all, warm_up
from surefoot.bench.online.results import Limits, LoadResult, summarise
from surefoot.bench.online.table import render
from surefoot.engine.config import EngineConfig
from surefoot.workloads import Row

FLAGS = ("api_key", "request_rate", "first_token_limit", "token_limit")


def _positive(text: str) -> float:
    try:
        if 1e-6 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("measuring a server")
    group.add_argument("--url", help="Drive this OpenAI-compatible server instead, such as http://127.0.0.1:8000/v1.")
    group.add_argument("--api-key", metavar="KEY", help="Its key. The default is SUREFOOT_API_KEY, if that is set.")
    about = "Requests a second, arriving at random whether or not others have ended. Each value is a run of its own."
    group.add_argument("--request-rate", type=_positive, action="extend", nargs="+", metavar="N", help=about)
    for flag, what in (("--first-token-limit", "the first token"), ("--token-limit", "each later token")):
        group.add_argument(flag, type=_positive, metavar="SECONDS", help=f"For goodput: the most time for {what}.")


def _refuse_idle_options(args: argparse.Namespace, config: EngineConfig, params: SamplingParams) -> None:
    for name in sorted(config.model_fields_set) + ["speculative_config"] * bool(args.speculative_configs):
        raise OptionError(f"{name} is set where the server starts, so --url cannot honour it; remove it")
    unsent = {"plot": args.plot, "n": params.n > 1, "logprobs": params.logprobs is not None}
    for name in (name for name in unsent if unsent[name]):
        raise OptionError(f"{name} does not work with --url; remove it")


def _bodies(rows: Sequence[Row], fields: dict[str, Any], turn: int) -> list[Body]:
    bodies = [body_of(row, fields) for row in rows]
    for index, body in enumerate(bodies):
        if "seed" in fields:  # in 31 bits, as some servers keep no more
            body["seed"] = derived_seed(fields["seed"], turn * len(rows) + index) % 2**31
        if "cache_salt" in fields:
            body["cache_salt"] += f" {turn}"
    return bodies


def _measure(
    endpoint: Endpoint, rows: list[Row], bodies: list[Body], load: Load, limits: Limits, results: list[LoadResult]
) -> None:
    """Adds its result even if it is interrupted."""
    done, started = dict[int, Exchange](), time.perf_counter()
    with tqdm(total=len(bodies), unit="request", disable=None, leave=False) as bar:
        try:
            send_all(endpoint, bodies, load, lambda index, exchange: (done.update({index: exchange}), bar.update()))
        finally:
            if pairs := [(rows[index], exchange) for index, exchange in sorted(done.copy().items())]:
                results.append(summarise(load, pairs, time.perf_counter() - started, limits))


def run(args: argparse.Namespace, config: EngineConfig, params: SamplingParams, files: Workloads) -> None:
    _refuse_idle_options(args, config, params)
    endpoint = Endpoint(args.url, args.api_key or os.environ.get("SUREFOOT_API_KEY"))
    loads = [Load(concurrency=n) for n in args.concurrency or ()] + [Load(None, n) for n in args.request_rate or ()]
    loads, rows = list(dict.fromkeys(loads or [Load(1)])), [row for _, own in files for row in own]
    output, _ = output_paths(args, files)
    fields = params.model_dump(mode="json", exclude_unset=True) | {"model": args.model or endpoint.first_model()}
    if len(loads) * args.repeats > 1 and "cache_salt" not in fields:
        logging.getLogger("surefoot").warning("prompts will meet the server's cache; add --cache-salt, if it takes one")
    if error := warm_up(endpoint, {name: fields[name] for name in fields.keys() - {"structured_outputs"}}).error:
        raise GenerationError(f"the server failed a first request ({error})")

    limits, results, complete = Limits(args.first_token_limit, args.token_limit), list[LoadResult](), False
    try:
        for number, load in enumerate(loads):
            turns = range(number * args.repeats, (number + 1) * args.repeats)
            bodies = [body for turn in turns for body in _bodies(rows, fields, turn)]
            _measure(endpoint, rows * args.repeats, bodies, load, limits, results)
        complete = True
    finally:
        if results:
            report = {
                "format_version": FORMAT_VERSION,
                "created": datetime.now(UTC).isoformat(timespec="seconds"),
                "complete": complete,
                "model": fields["model"],
                "url": endpoint.url,
                "options": {"repeats": args.repeats, "fields": fields, "limits": limits._asdict()},
                "workloads": [dataclasses.asdict(describe_workload(*each)) for each in files],
                "loads": [dataclasses.asdict(result) for result in results],
            }
            try:
                save_json(output, report)
            finally:
                title = f"{fields['model']} at {endpoint.url}" + ("" if complete else "; stopped early")
                print(render(title, results), flush=True)
    if any(result.failed == len(result.requests) for result in results):
        raise GenerationError("every request of a run failed; the table gives the reasons")
