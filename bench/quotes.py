"""Times quotes: indexing a source, fitting a schema to it, and the masks inside a quote, for sources of two sizes.

The source is the workloads' messages, joined, and repeated as far as its size needs. Each reply quotes a few words from
a random place, in the model's own tokens. Ten replies share a request, as ten fields would. It needs only the
model's tokenizer.
"""

import argparse
import json
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from surefoot.bench.common.machine import describe_machine
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.constraint import Constraint
from surefoot.structured.grammar import compiler_for
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.quotes.source import Source
from surefoot.structured.tokens.bitmask import allows
from surefoot.workloads import read_workload

_HEADER = [
    *("Quote", "Source, kB", "Index, ms", "Fit, ms", "Peak of indexing, MB"),
    *("Mask in a quote, median µs", "99th percentile", "Other masks, mean µs"),
]
_RULES = {"any": {}, "pattern": {"pattern": "^[A-Za-z]", "maxLength": 200}}
_OPENING = '{"quote": "'
_MAX_WORDS = 8
_REPEATS = 3
_REPLIES_PER_REQUEST = 10
_SECONDS = 60


def _source_text(paths: Sequence[Path], num_bytes: int) -> str:
    rows = (row for path in paths for row in read_workload(path))
    texts = (message["content"] for row in rows for message in row.messages if message["role"] == "user")
    data = "\n".join(texts).encode()
    return (data * (num_bytes // len(data) + 1))[:num_bytes].decode(errors="ignore")


def _median_ms(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds)


def _index_megabytes(text: str) -> float:
    """The most memory that indexing takes at any moment."""
    tracemalloc.start()
    Source(text)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def _random_values(source: Source, count: int) -> list[str]:
    """Spans that meet all of `_RULES`."""
    rng = random.Random(0)
    starts = np.flatnonzero(source.may_start)
    ends = np.flatnonzero(source.may_end)
    values: list[str] = []
    while len(values) < count:
        start = starts[rng.randrange(len(starts))]
        end = ends[min(len(ends) - 1, ends.searchsorted(start + 1) + rng.randrange(_MAX_WORDS))]
        value = source.text[start:end]
        if value[0].isascii() and value[0].isalpha() and len(value) <= 200:
            values.append(value)
    return values


def _time_masks(grammar: CompiledGrammar, tokenizer: PreTrainedTokenizerBase, value: str) -> list[tuple[bool, float]]:
    """Writes one reply. Returns for each mask whether it was inside the quote, and its microseconds."""
    vocabulary = grammar.vocabulary
    matcher = grammar.matcher(MatcherOptions([], vocabulary.minimal_tokenizer()))
    reply = json.dumps({"quote": value}, ensure_ascii=False)
    closing_offset = len(reply.encode()) - len('"}')
    times = []
    offset = 0
    for token in tokenizer.encode(reply, add_special_tokens=False):
        started = time.perf_counter()
        mask = matcher.compute_mask().mask
        times.append((len(_OPENING) <= offset <= closing_offset, 1e6 * (time.perf_counter() - started)))
        if not allows(mask, token) or not matcher.consume_token(token):
            raise RuntimeError(f"{reply} was refused at byte {offset}")
        offset += len(vocabulary.token_bytes[token])
    return times


def _measure(grammar: CompiledGrammar, tokenizer: PreTrainedTokenizerBase, text: str, num_replies: int) -> list[str]:
    source = Source(text)
    bound = grammar
    times = []
    for index, value in enumerate(_random_values(source, num_replies)):
        if index % _REPLIES_PER_REQUEST == 0:
            bound = grammar.with_source(source, _SECONDS)
        times += _time_masks(bound, tokenizer, value)
    inside = [micros for is_inside, micros in times if is_inside]
    return [
        f"{_median_ms(lambda: Source(text)):.1f}",
        f"{_median_ms(lambda: grammar.with_source(source, _SECONDS)):.1f}",
        f"{_index_megabytes(text):.1f}",
        f"{statistics.median(inside):.0f}",
        f"{np.percentile(inside, 99):.0f}",
        f"{statistics.mean(micros for is_inside, micros in times if not is_inside):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A model or a tokenizer, as a hub name or a folder.")
    parser.add_argument("--workload", type=Path, action="append", required=True, help="May be repeated.")
    parser.add_argument("--kilobytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--replies", type=int, default=60)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    print(describe_machine())
    print_markdown_header(_HEADER)
    for name, rule in _RULES.items():
        quote = {"type": "string", "x-quote": True, **rule}
        schema = {"type": "object", "properties": {"quote": quote}, "required": ["quote"]}
        grammar = compiler_for(tokenizer).submit(Constraint(json=schema).job, _SECONDS).result()
        for kilobytes in args.kilobytes:
            text = _source_text(args.workload, 1000 * kilobytes)
            print_markdown_row([name, kilobytes, *_measure(grammar, tokenizer, text, args.replies)])


if __name__ == "__main__":
    main()
