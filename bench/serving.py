"""Measures what the server adds to the library's time for each token.

The two take turns on each prompt, greedily and one request at a time. The time runs from the call to the last byte, so
it has HTTP, the chat template and the prompt's prefill in it. The client shares the machine, and so only reads.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from surefoot import LLM, SamplingParams
from surefoot.bench.common.machine import describe
from surefoot.bench.common.server_process import ServerProcess, chunks_of
from surefoot.workloads import Row, read_workload

_REST_SECONDS = 0.05  # for the other side's threads to stop spinning


def _library(llm: LLM, row: Row, options: dict[str, Any]) -> tuple[float, int]:
    started = time.perf_counter()
    [result] = llm.chat(row.messages, SamplingParams(**options))
    return time.perf_counter() - started, len(result.outputs[0].token_ids)


def _served(server: ServerProcess, row: Row, options: dict[str, Any]) -> tuple[float, int]:
    body = {"messages": row.messages, "stream": True, "stream_options": {"include_usage": True}, **options}
    started = time.perf_counter()
    _, stream = server.call("/v1/chat/completions", body)
    return time.perf_counter() - started, chunks_of(stream)[-1]["usage"]["completion_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--workload", type=Path, default=Path(__file__).parent / "common/workload.jsonl")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = read_workload(args.workload)
    print(describe())
    with ServerProcess([args.model]) as server, LLM(args.model) as llm:
        for speculation in (False, True):
            rounds = []
            for number in range(args.rounds + 1):  # the first is a warm-up
                seconds, tokens = [0.0, 0.0], [0, 0]
                for at, row in enumerate(tqdm(rows, disable=None, leave=False)):
                    constraint = None if row.schema is None else {"json": row.schema}
                    options: dict[str, Any] = {"temperature": 0, "max_tokens": 128, "structured_outputs": constraint}
                    options |= {"speculation": speculation, "cache_salt": f"{speculation} {number}"}
                    for side in (0, 1) if (at + number) % 2 else (1, 0):
                        time.sleep(_REST_SECONDS)
                        took, count = _served(server, row, options) if side else _library(llm, row, options)
                        seconds[side] += took
                        tokens[side] += count
                rounds.append([1e3 * took / count for took, count in zip(seconds, tokens, strict=True)])
            library, served = map(statistics.mean, zip(*rounds[1:], strict=True))
            each = ", ".join(f"{theirs / ours - 1:+.1%}" for ours, theirs in rounds[1:])
            print(
                f"speculation {'on' if speculation else 'off'}: library {library:.2f} ms a token, "
                f"server {served:.2f} ms, {served / library - 1:+.1%} (rounds: {each})"
            )


if __name__ == "__main__":
    main()
