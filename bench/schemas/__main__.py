"""Measures how many schemas are enforced exactly, and what compiling and masks cost, beside each library alone.

A corpus has one JSON object a line: `id`, `schema`, and `tests`, each with `valid` and `data`. A schema passes if,
within the time limit, it compiles, admits every valid instance and rejects every invalid one. Instances are fed token
by token, and the time of a mask is CPU time, and includes consuming the token. No schema is compiled twice.
"""

import argparse
import json
import multiprocessing
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm
from transformers import AutoTokenizer

from surefoot.bench.common.machine import describe_machine
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.bench.schemas.libraries import DEFAULT_LIBRARIES, LIBRARIES, LibraryMatcher, Limits, SchemaCompiler
from surefoot.errors import one_line
from surefoot.structured.tokens.bitmask import allows

CorpusRow = dict[str, Any]

_WARM_UP_ROW: CorpusRow = {
    "schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": True, "title": "warm-up"},
    "tests": [],
}
_EXCERPT_CHARS = 120


class SchemaStatus(StrEnum):
    PASS = "Pass"
    ADMITS_INVALID = "Admits invalid"
    REJECTS_VALID = "Rejects valid"
    REFUSED = "Refused"
    TIMED_OUT = "Timed out"


class SchemaResult(NamedTuple):
    status: SchemaStatus
    detail: str = ""  # the error, or the end of the text at which an instance went wrong
    compile_seconds: float | None = None
    mask_seconds: Sequence[float] = ()


def _feed_instance(matcher: LibraryMatcher, tokens: list[int], eos_token: int) -> tuple[bool, list[float]]:
    """Returns whether the matcher admits the whole instance, and the seconds for each token up to a rejection."""
    token_seconds = []
    for token in tokens:
        start = time.thread_time()
        is_allowed = allows(matcher.compute_mask(), token)
        if is_allowed:
            matcher.consume_token(token)
        token_seconds.append(time.thread_time() - start)
        if not is_allowed:
            return False, token_seconds
    return allows(matcher.compute_mask(), eos_token), token_seconds


def _check_schema(compile_schema: SchemaCompiler, tokenizer: Any, row: CorpusRow) -> SchemaResult:
    start = time.perf_counter()
    try:
        new_matcher = compile_schema(row["schema"])
    except Exception as error:
        return SchemaResult(SchemaStatus.REFUSED, one_line(error))
    compile_seconds = time.perf_counter() - start

    mask_seconds: list[float] = []
    excerpts: dict[SchemaStatus, str] = {}  # for each kind of mistake
    for test in row["tests"]:
        text = json.dumps(test["data"], ensure_ascii=False)
        tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        is_admitted, token_seconds = _feed_instance(new_matcher(), tokens, tokenizer.eos_token_id)
        mask_seconds += token_seconds
        if is_admitted != test["valid"]:
            status = SchemaStatus.ADMITS_INVALID if is_admitted else SchemaStatus.REJECTS_VALID
            excerpts[status] = tokenizer.decode(tokens[: len(token_seconds)])[-_EXCERPT_CHARS:]
    for status in (SchemaStatus.ADMITS_INVALID, SchemaStatus.REJECTS_VALID):  # the worse mistake first
        if status in excerpts:
            return SchemaResult(status, excerpts[status], compile_seconds, mask_seconds)
    return SchemaResult(SchemaStatus.PASS, "", compile_seconds, mask_seconds)


def _run_worker(library: str, tokenizer: Any, rows: list[CorpusRow], limits: Limits, sender: Connection) -> None:
    compile_schema = LIBRARIES[library](tokenizer, limits)
    for row in [_WARM_UP_ROW, *rows]:
        sender.send(_check_schema(compile_schema, tokenizer, row))


def _check_corpus(library: str, tokenizer: Any, rows: list[CorpusRow], limits: Limits) -> Iterator[SchemaResult]:
    """Yields each row's result. The work is done in a child process, which is replaced after a timeout or a crash."""
    context = multiprocessing.get_context("fork")
    next_row = 0
    while next_row < len(rows):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_run_worker, args=(library, tokenizer, rows[next_row:], limits, sender))
        worker.start()
        sender.close()
        receiver.recv()  # the warm-up's result, which has no time limit
        try:
            while next_row < len(rows):
                next_row += 1
                if not receiver.poll(limits.seconds):
                    yield SchemaResult(SchemaStatus.TIMED_OUT)
                    break
                yield receiver.recv()
        except EOFError:
            yield SchemaResult(SchemaStatus.REFUSED, "the library crashed")
        finally:
            worker.kill()
            worker.join()


def _format_percentiles(seconds: list[float], scale: float) -> str:
    values = np.percentile(seconds, [50, 99]) * scale if seconds else ()
    return " / ".join(f"{value:.1f}" if value < 10 else f"{value:.0f}" for value in values)


def _result_cells(results: Sequence[SchemaResult]) -> list[str]:
    counts = Counter(result.status for result in results)
    passed = counts[SchemaStatus.PASS]
    compile_seconds = [result.compile_seconds for result in results if result.compile_seconds is not None]
    mask_seconds = [seconds for result in results for seconds in result.mask_seconds]
    return [
        f"{passed} ({passed / len(results):.1%})",
        *(str(counts[status]) for status in SchemaStatus if status != SchemaStatus.PASS),
        _format_percentiles(compile_seconds, 1e3),
        _format_percentiles(mask_seconds, 1e6),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=DEFAULT_LIBRARIES)
    parser.add_argument("--seconds", type=float, default=5, help="the time limit for each schema")
    parser.add_argument("--budget", type=int, default=8192, help="max_tokens for surefoot-closing")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use only every Nth schema")
    parser.add_argument("--failures", action="store_true", help="list the schemas that do not pass")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    print(describe_machine())
    print_markdown_header(["Corpus", "Library", *SchemaStatus, "Compile ms, p50 / p99", "Mask µs, p50 / p99"])
    for corpus in args.corpora:
        rows = [json.loads(line) for line in corpus.read_bytes().splitlines() if line.strip()][:: args.every]
        for library in args.libraries:
            checks = _check_corpus(library, tokenizer, rows, Limits(args.seconds, args.budget))
            results = list(tqdm(checks, total=len(rows), leave=False, disable=None))
            print_markdown_row([f"{corpus.stem} ({len(rows)})", library, *_result_cells(results)])
            for row, result in zip(rows, results, strict=True):
                if args.failures and result.status != SchemaStatus.PASS:
                    print(f"  {row['id']}: {result.status}: {result.detail!r}")


if __name__ == "__main__":
    main()
