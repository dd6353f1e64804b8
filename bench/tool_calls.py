"""Sends a workload of function calls to a model as tools, and reports the calls and what speculation gains on them.

It reads the rows that `surefoot bench` makes from BFCL's files, whose prompts name a function and a request.
"""

import argparse
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from surefoot import LLM, CompletionOutput, RequestOutput, SamplingParams
from surefoot.bench.common.machine import describe_machine
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.bench.online.grading import grade
from surefoot.engine.outputs import SpeculationStats
from surefoot.workloads import Row, read_workload

_HEADER = ["tool_choice", "Replies", "With a call", "Valid", "Right", "Repeat a call", "Of those, by a mask"]
_HEADER += ["Tokens a pass", "Speed-up"]
_PROMPT = re.compile(r"Function (\S+): (.*?)\nArguments schema: .*\n\nRequest: (.*)\nReply with", re.DOTALL)
_MAX_TOKENS = 256


def _as_tool_request(row: Row) -> tuple[list[dict[str, Any]], list[dict[str, Any]]] | None:
    """The row's request as a chat, and its function as the one tool."""
    match = _PROMPT.match(row.messages[-1]["content"])
    if match is None or row.schema is None:
        return None
    name, description, request = match.groups()
    function = {"name": name, "description": description, "parameters": row.schema}
    return [{"role": "user", "content": request}], [{"type": "function", "function": function}]


def _repeats_a_call(output: CompletionOutput) -> bool:
    return len({(call.name, call.arguments) for call in output.tool_calls}) < len(output.tool_calls)


def _was_overridden_after_first_call(llm: LLM, row: Row, tool_choice: str) -> bool:
    """Whether a mask kept the model from its likeliest token anywhere after the first call."""
    chat, tools = _as_tool_request(row) or ([], [])
    params = SamplingParams(temperature=0, max_tokens=_MAX_TOKENS, logprobs=0)
    [whole], [single] = (
        llm.chat(chat, params, tools=tools, tool_choice=tool_choice, parallel_tool_calls=is_parallel)[0].outputs
        for is_parallel in (True, False)
    )
    start = len(single.token_ids) - 1  # without its stop token
    later = zip(whole.token_ids[start:], (whole.logprobs or [])[start:], strict=True)
    return any(logprobs[token].rank > 1 for token, logprobs in later)


def _measure(llm: LLM, rows: Sequence[Row], tool_choice: str) -> list[object]:
    """Runs each row alone, with speculation on and off by turns, and returns a row of the table."""
    seconds = {True: 0.0, False: 0.0}
    results: list[RequestOutput] = []
    for row in rows:
        chat, tools = _as_tool_request(row) or ([], [])
        by_speculation = {}
        for speculates in (True, False):
            params = SamplingParams(temperature=0, max_tokens=_MAX_TOKENS, speculation=speculates)
            [result] = llm.chat(chat, params, tools=tools, tool_choice=tool_choice)
            seconds[speculates] += time.perf_counter() - (result.metrics.first_token_time or 0)
            by_speculation[speculates] = result
        if by_speculation[True].outputs != by_speculation[False].outputs:
            raise SystemExit(f"speculation changed the reply to {row.id}")
        results.append(by_speculation[True])

    stats = SpeculationStats()
    for result in results:
        stats.add(result.speculation)
    outputs = [(row, result.outputs[0]) for row, result in zip(rows, results, strict=True)]
    grades = [grade(row, output.tool_calls[0].arguments) for row, output in outputs if output.tool_calls]
    repeating = [row for row, output in outputs if _repeats_a_call(output)]
    return [
        tool_choice,
        len(rows),
        len(grades),
        sum(bool(each.valid) for each in grades),
        sum(bool(each.right) for each in grades),
        len(repeating),
        sum(_was_overridden_after_first_call(llm, row, tool_choice) for row in repeating),
        f"{stats.mean_acceptance_length:.2f}",
        f"{seconds[False] / seconds[True]:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tool-choices", nargs="+", choices=["auto", "required"], default=["auto", "required"])
    parser.add_argument("--limit", type=int, help="use only so many rows")
    args = parser.parse_args()
    rows = [row for row in read_workload(args.workload) if _as_tool_request(row)][: args.limit]
    if not rows:
        parser.error("no row of the workload is a function call; give one of BFCL's files")
    print(describe_machine())
    print_markdown_header(_HEADER)
    for tool_choice in args.tool_choices:
        with LLM(args.model) as llm:  # a new one, which has no earlier replies to copy from
            print_markdown_row(_measure(llm, rows, tool_choice))


if __name__ == "__main__":
    main()
