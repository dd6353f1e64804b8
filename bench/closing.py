"""Checks `on_length: "close"` on a workload: every reply must be valid, and a budget refused only if it is too small.

It runs the rows that have a schema, from any workload that `surefoot bench` reads. A refused budget is compared with
the number of tokens in a small instance of the schema, which is built naively and without the engine.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jsonschema

from surefoot import LLM, GrammarError, SamplingParams
from surefoot.bench.common.machine import describe_machine
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.workloads import Row, read_workload

_HEADER = ["Budget", "Valid", "Of those, cut short", "Invalid or failed", "Refused", "Most budget refused / shortest"]
_SHORTEST_BY_FORMAT = {"date": "2000-01-01", "date-time": "2000-01-01T00:00:00Z", "time": "00:00:00Z", "email": "a@a.a"}


def _small_instance(schema: Any) -> Any:
    """Returns an instance with only the required keys, each with the shortest value of its type.

    The instance may be too small to be valid, which can only make a refusal look worse.
    """
    if "enum" in schema:
        return min(schema["enum"], key=lambda value: len(json.dumps(value)))
    match schema.get("type", "object"):
        case "object":
            properties = schema.get("properties", {})
            return {key: _small_instance(properties.get(key, {})) for key in schema.get("required", ())}
        case "array":
            return [_small_instance(schema.get("items", {}))] * schema.get("minItems", 0)
        case "string":
            return _SHORTEST_BY_FORMAT.get(schema.get("format", ""), "")
        case "boolean":
            return True
        case _:
            return 0


def _small_instance_tokens(llm: LLM, schema: Any) -> int:
    text = json.dumps(_small_instance(schema), separators=(",", ":"))
    return len(llm.get_tokenizer().encode(text, add_special_tokens=False))


def _is_valid(text: str, schema: Any) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def _try_budget(llm: LLM, rows: Sequence[Row], budget: int, temperature: float) -> list[object]:
    """Runs every row with `budget` tokens, and returns a row of the table."""
    params = [
        SamplingParams(
            temperature=temperature, max_tokens=budget, structured_outputs={"json": row.schema, "on_length": "close"}
        )
        for row in rows
    ]
    valid_outputs = []
    refused_ratios = []  # the budget over the tokens of a small instance
    for row, result in zip(rows, llm.chat([row.messages for row in rows], params), strict=True):
        if isinstance(result.error, GrammarError):
            refused_ratios.append(budget / _small_instance_tokens(llm, row.schema))
        elif result.error is None and _is_valid(result.outputs[0].text, row.schema):
            valid_outputs.append(result.outputs[0])
    return [
        budget,
        len(valid_outputs),
        sum(output.cut_short for output in valid_outputs),
        len(rows) - len(valid_outputs) - len(refused_ratios),
        len(refused_ratios),
        f"{max(refused_ratios):.2f}" if refused_ratios else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budgets", type=int, nargs="+", default=[32, 64, 128], help="values of max_tokens")
    parser.add_argument("--temperature", type=float, default=1.5)
    args = parser.parse_args()
    rows = [row for row in read_workload(args.workload) if isinstance(row.schema, dict)]
    if not rows:
        parser.error("no row of the workload has a schema")
    print(describe_machine())
    print_markdown_header(_HEADER)
    with LLM(args.model, speculative_config={"method": "draft_model", "model": args.drafter}) as llm:
        for budget in args.budgets:
            print_markdown_row(_try_budget(llm, rows, budget, args.temperature))


if __name__ == "__main__":
    main()
