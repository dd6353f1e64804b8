"""Checks `on_length: "close"` on a workload: every reply must be valid, and only a budget that is too small refused.

It runs the rows that have a schema, of any workload that `surefoot bench` reads. A refusal is measured against the
model's own tokenisation of a small instance that is built naively, apart from the engine.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jsonschema

from surefoot import LLM, GrammarError, SamplingParams
from surefoot.bench.common.machine import describe
from surefoot.workloads import read_workload

_FORMATTED = {"date": "2000-01-01", "date-time": "2000-01-01T00:00:00Z", "time": "00:00:00Z", "email": "a@a.a"}


def small_instance(schema: Any) -> Any:
    """Required keys only, each with the least that its type allows. It may be too small to be valid, which can only
    make a refusal look worse."""
    if "enum" in schema:
        return min(schema["enum"], key=lambda value: len(json.dumps(value)))
    kind = schema.get("type", "object")
    if kind == "object":
        return {key: small_instance(schema.get("properties", {}).get(key, {})) for key in schema.get("required", ())}
    if kind == "array":
        return [small_instance(schema.get("items", {}))] * schema.get("minItems", 0)
    return _FORMATTED.get(schema.get("format", ""), "") if kind == "string" else True if kind == "boolean" else 0


def is_valid(text: str, schema: Any) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budgets", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--temperature", type=float, default=1.5)
    args = parser.parse_args()
    rows = [row for row in read_workload(args.workload) if isinstance(row.schema, dict)]
    if not rows:
        parser.error("no row of the workload has a schema")
    print(describe())
    print("| Budget | Valid | Of those, cut short | Invalid or failed | Refused | Most budget refused / shortest |")
    print("|---" * 6 + "|")
    with LLM(args.model, speculative_config={"method": "draft_model", "model": args.drafter}) as llm:
        smallest = (json.dumps(small_instance(row.schema), separators=(",", ":")) for row in rows)
        lengths = [len(llm.get_tokenizer().encode(text, add_special_tokens=False)) for text in smallest]
        for budget in args.budgets:
            constraints = ({"json": row.schema, "on_length": "close"} for row in rows)
            params = [
                SamplingParams(temperature=args.temperature, max_tokens=budget, structured_outputs=c)
                for c in constraints
            ]
            results = llm.chat([row.messages for row in rows], params)
            refused = [
                budget / n for n, result in zip(lengths, results, strict=True) if isinstance(result.error, GrammarError)
            ]
            replies = ((result.outputs[0], row) for result, row in zip(results, rows, strict=True) if not result.error)
            valid = [output for output, row in replies if is_valid(output.text, row.schema)]
            counts = (
                len(valid),
                sum(output.cut_short for output in valid),
                len(rows) - len(valid) - len(refused),
                len(refused),
            )
            print(f"| {budget}", *counts, f"{max(refused):.2f} |" if refused else "|", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
