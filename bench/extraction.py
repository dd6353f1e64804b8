"""Measures how well quotes and confidence tell right values from wrong ones, or what asking for fields costs.

Rows need a schema for a flat object, and `expected` or `accepted` answers, as `surefoot bench` reads them. The first,
third, fifth row and so on choose the threshold; every figure is from the others. Decoding is greedy.

A row with `expected`, whose chat is instructions and then a text, is also run as `LLM.extract` runs it, with each
string a quote.
"""

import argparse
import json
import statistics
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from surefoot import LLM, CompletionOutput, SamplingParams
from surefoot.bench.common.machine import describe_machine
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.engine.extract.prompt import extraction_request
from surefoot.structured.json_schema.pointers import json_pointer
from surefoot.structured.quotes.annotation import QUOTE_KEYWORD
from surefoot.workloads import Row, read_workload

_HEADER = ["Values", "Rows", "Written", "Right", "Not in the text", "F1", "AUROC", "Threshold", "F1 at the threshold"]
_MAX_TOKENS = 300

Request = tuple[list[dict[str, Any]], SamplingParams]


class Written(NamedTuple):
    """One value other than null that the model wrote."""

    confidence: float
    is_right: bool
    is_wanted: bool  # whether it is right, and leaving it out would have been wrong
    is_missing: bool  # a string that is not in the text


class Graded(NamedTuple):
    """The values that were written for some rows."""

    values: list[Written]
    num_wanted: int

    def f1(self, threshold: float = 0.0) -> float:
        kept = [value for value in self.values if value.confidence >= threshold]
        precision = sum(value.is_right for value in kept) / max(1, len(kept))
        recall = sum(value.is_wanted for value in kept) / max(1, self.num_wanted)
        return statistics.harmonic_mean([precision, recall])

    def best_threshold(self) -> float:
        return max(sorted(value.confidence for value in self.values), key=self.f1, default=0.0)

    def auroc(self) -> float:
        """The chance that a right value has a higher confidence than a wrong one. A tie counts as half."""
        right = [value.confidence for value in self.values if value.is_right]
        wrong = [value.confidence for value in self.values if not value.is_right]
        wins = [(one > other) + (one == other) / 2 for one in right for other in wrong]
        return statistics.fmean(wins) if wins else float("nan")


def grade(rows: Sequence[Row], outputs: Sequence[CompletionOutput]) -> Graded:
    values = [value for row, output in zip(rows, outputs, strict=True) for value in _written(row, output)]
    return Graded(values, sum("" not in answers for row in rows for answers in _answers(row).values()))


def _answers(row: Row) -> dict[str, list[Any]]:
    """Each key's right values, where "" lets it be null or left out."""
    if row.accepted is not None:
        return row.accepted
    return {key: ["" if value is None else value] for key, value in (row.expected or {}).items()}


def _written(row: Row, output: CompletionOutput) -> Iterator[Written]:
    if output.fields is None:  # the request failed
        return
    for key, value in json.loads(output.text).items():
        if value is None or value == "":
            continue
        answers = _answers(row).get(key, [])
        is_right = _folded(value) in map(_folded, answers)
        pointer = json_pointer("", key)
        within = [field for other, field in output.fields.items() if f"{other}/".startswith(f"{pointer}/")]
        yield Written(
            confidence=min(field.confidence for field in within),
            is_right=is_right,
            is_wanted=is_right and "" not in answers,
            is_missing=isinstance(value, str) and value not in row.messages[-1]["content"],
        )


def _folded(value: Any) -> Any:
    return value.strip().casefold() if isinstance(value, str) else value


def _params(**constraint: Any) -> SamplingParams:
    return SamplingParams(
        temperature=0, max_tokens=_MAX_TOKENS, structured_outputs={"on_length": "close", **constraint}
    )


def plain_request(row: Row, return_fields: bool = True) -> Request:
    return row.messages, _params(json=row.schema, return_fields=return_fields)


def quoting_request(row: Row) -> Request:
    assert isinstance(row.schema, dict)
    properties = {
        key: {**schema, QUOTE_KEYWORD: True} if "string" in schema.get("type", ()) else schema
        for key, schema in row.schema["properties"].items()
    }
    instructions, text = (message["content"] for message in row.messages)
    return extraction_request(text, row.schema | {"properties": properties}, instructions, None, _params())


def _can_quote(row: Row) -> bool:
    return row.expected is not None and [message["role"] for message in row.messages] == ["system", "user"]


def table_row(label: str, rows: Sequence[Row], outputs: Sequence[CompletionOutput]) -> list[object]:
    threshold = grade(rows[::2], outputs[::2]).best_threshold()
    graded = grade(rows[1::2], outputs[1::2])
    return [
        label,
        len(rows[1::2]),
        len(graded.values),
        sum(value.is_right for value in graded.values),
        sum(value.is_missing for value in graded.values),
        *(f"{figure:.3f}" for figure in (graded.f1(), graded.auroc(), threshold, graded.f1(threshold))),
    ]


def _print_accuracy(llm: LLM, rows: Sequence[Row]) -> None:
    print_markdown_header(_HEADER)
    requests = {"free": [plain_request(row) for row in rows]}
    if all(map(_can_quote, rows)):
        requests["quotes"] = [quoting_request(row) for row in rows]
    for label, pairs in requests.items():
        results = llm.chat([messages for messages, _ in pairs], [params for _, params in pairs])
        print_markdown_row(table_row(label, rows, [result.outputs[0] for result in results]))


def _print_cost(llm: LLM, rows: Sequence[Row], repeats: int, speculation: bool) -> None:
    """Times one request at a time from its first token to its last, by turns with fields and without."""
    fastest = {(index, asks): float("inf") for index in range(len(rows)) for asks in (False, True)}
    num_tokens = {}
    for _ in range(repeats):
        for index, asks in fastest:
            chat, params = plain_request(rows[index], return_fields=asks)
            # With a new salt, or a repeated request would be drafted whole from its last reply.
            [result] = llm.chat(
                chat, params.model_copy(update={"speculation": speculation, "cache_salt": uuid.uuid4().hex})
            )
            seconds = (result.metrics.last_token_time or 0) - (result.metrics.first_token_time or 0)
            fastest[index, asks] = min(fastest[index, asks], seconds)
            num_tokens[index] = len(result.outputs[0].token_ids) - 1
    without, with_fields = (sum(fastest[index, asks] for index in num_tokens) for asks in (False, True))
    total = sum(num_tokens.values())
    print(f"speculation {'on' if speculation else 'off'}: ", end="")
    print(f"{total / without:.1f} tokens/s without fields, {total / with_fields:.1f} with them: ", end="")
    print(f"decoding takes {with_fields / without - 1:+.1%} longer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workload", type=Path)
    parser.add_argument("--num-prompts", type=int, help="use only the first rows")
    parser.add_argument("--cost", action="store_true", help="time decoding with and without fields")
    parser.add_argument("--repeats", type=int, default=3, help="with --cost, each request's fastest run counts")
    args = parser.parse_args()
    rows = read_workload(args.workload)[: args.num_prompts]
    if not all(isinstance(row.schema, dict) and isinstance(row.accepted or row.expected, dict) for row in rows):
        parser.error("every row needs a schema, and an object as its expected or accepted answer")
    print(describe_machine())
    with LLM(args.model) as llm:
        if args.cost:
            for speculation in (True, False):
                _print_cost(llm, rows, args.repeats, speculation)
        else:
            _print_accuracy(llm, rows)


if __name__ == "__main__":
    main()
