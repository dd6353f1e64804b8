"""Measures how much the server adds to the library's time for each token.

The two take turns on each prompt, greedily and one request at a time. A request is timed from the call to the last
byte, so its time includes HTTP, the chat template and prefill. The client shares the machine, so it parses a stream
only after the timing has ended.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from surefoot import LLM, SamplingParams
from surefoot.bench.common.files import BUILT_IN_WORKLOAD
from surefoot.bench.common.http_client import parse_stream
from surefoot.bench.common.machine import describe_machine
from surefoot.bench.common.request_params import schema_constraint
from surefoot.bench.common.server_process import ServerProcess
from surefoot.workloads import Row, read_workload

_REST_SECONDS = 0.05  # for the other side's threads to stop spinning
_MAX_TOKENS = 128


@dataclass
class _Totals:
    """One side's work in one round."""

    seconds: float = 0.0
    tokens: int = 0

    @property
    def ms_per_token(self) -> float:
        return 1e3 * self.seconds / self.tokens


def _time_library(llm: LLM, row: Row, options: dict[str, Any], totals: _Totals) -> None:
    time.sleep(_REST_SECONDS)
    start = time.perf_counter()
    [result] = llm.chat(row.messages, SamplingParams(**options))
    totals.seconds += time.perf_counter() - start
    totals.tokens += len(result.outputs[0].token_ids)


def _time_server(server: ServerProcess, row: Row, options: dict[str, Any], totals: _Totals) -> None:
    body = {"messages": row.messages, "stream": True, "stream_options": {"include_usage": True}, **options}
    time.sleep(_REST_SECONDS)
    start = time.perf_counter()
    _, stream = server.call("/v1/chat/completions", body)
    totals.seconds += time.perf_counter() - start
    totals.tokens += parse_stream(stream)[-1]["usage"]["completion_tokens"]


def _run_round(
    llm: LLM, server: ServerProcess, rows: Sequence[Row], speculation: bool, round_idx: int
) -> tuple[float, float]:
    """Runs each row on both sides, and returns the milliseconds a token of the library and of the server."""
    library_totals = _Totals()
    server_totals = _Totals()
    for row_idx, row in enumerate(tqdm(rows, disable=None, leave=False)):
        options = {
            "temperature": 0,
            "max_tokens": _MAX_TOKENS,
            "structured_outputs": schema_constraint(row),
            "speculation": speculation,
            "cache_salt": f"{speculation} {round_idx}",
        }
        if (row_idx + round_idx) % 2:  # the sides take turns at going first
            _time_library(llm, row, options, library_totals)
            _time_server(server, row, options, server_totals)
        else:
            _time_server(server, row, options, server_totals)
            _time_library(llm, row, options, library_totals)
    return library_totals.ms_per_token, server_totals.ms_per_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--workload", type=Path, default=BUILT_IN_WORKLOAD)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = read_workload(args.workload)
    print(describe_machine())
    with ServerProcess([args.model]) as server, LLM(args.model) as llm:
        for speculation in (False, True):
            _run_round(llm, server, rows, speculation, round_idx=0)  # a warm-up
            rounds = [_run_round(llm, server, rows, speculation, round_idx) for round_idx in range(1, args.rounds + 1)]
            library_ms, server_ms = map(statistics.mean, zip(*rounds, strict=True))
            overheads = ", ".join(f"{served / direct - 1:+.1%}" for direct, served in rounds)
            print(
                f"speculation {'on' if speculation else 'off'}: library {library_ms:.2f} ms a token, "
                f"server {server_ms:.2f} ms, {server_ms / library_ms - 1:+.1%} (rounds: {overheads})"
            )


if __name__ == "__main__":
    main()
