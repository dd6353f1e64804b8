"""Measures how many schemas are enforced exactly, and what compiling and masks cost, beside each library alone.

A corpus has one JSON object a line: `id`, `schema`, and `tests`, each with `valid` and `data`. A schema passes if,
within the time limit, it compiles, admits every valid instance and rejects every invalid one. Instances go through
token by token, and the time of a mask includes moving past the token. No schema is compiled twice.
"""

import argparse
import json
import multiprocessing
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm
from transformers import AutoTokenizer

from surefoot.bench.common.machine import describe
from surefoot.bench.schemas.libraries import LIBRARIES, Compiler, Stepper
from surefoot.errors import one_line
from surefoot.structured.tokens.bitmask import allows

VERDICTS = ("Pass", "Admits invalid", "Rejects valid", "Refused", "Timed out")


class Trial(NamedTuple):
    verdict: str
    detail: str = ""
    compile_seconds: tuple[float, ...] = ()
    mask_seconds: tuple[float, ...] = ()


def admits(stepper: Stepper, tokens: list[int], end: int, seconds: list[float]) -> bool:
    for token in tokens:
        started = time.perf_counter()
        if is_allowed := allows(stepper.mask(), token):
            stepper.advance(token)
        seconds.append(time.perf_counter() - started)
        if not is_allowed:
            return False
    return allows(stepper.mask(), end)


def try_schema(compile_: Compiler, tokenizer: Any, row: dict[str, Any]) -> Trial:
    started = time.perf_counter()
    try:
        start = compile_(row["schema"])
    except Exception as error:
        return Trial("Refused", one_line(error))
    compiling, masks, wrong = time.perf_counter() - started, list[float](), {}
    for test in row["tests"]:
        text = json.dumps(test["data"], ensure_ascii=False)
        tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        before = len(masks)
        if admits(start(), tokens, tokenizer.eos_token_id, masks) != test["valid"]:
            wrong[VERDICTS[1 + test["valid"]]] = tokenizer.decode(tokens[: len(masks) - before])[-120:]
    verdict, detail = min(wrong.items(), default=("Pass", ""))
    return Trial(verdict, detail, (compiling,), tuple(masks))


def serve(library: str, tokenizer: Any, rows: list[dict[str, Any]], results: Connection) -> None:
    compile_ = LIBRARIES[library](tokenizer)
    warm_up = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": True, "title": "warm-up"}
    results.send(try_schema(compile_, tokenizer, {"schema": warm_up, "tests": []}))
    for row in rows:
        results.send(try_schema(compile_, tokenizer, row))


def trials(library: str, tokenizer: Any, rows: list[dict[str, Any]], limit: float) -> Iterator[Trial]:
    """In a child process, which is replaced when it overruns or crashes."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(rows):
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=serve, args=(library, tokenizer, rows[done:], theirs))
        child.start()
        theirs.close()
        ours.recv()
        try:
            while done < len(rows):
                done += 1
                if not ours.poll(limit):
                    yield Trial("Timed out")
                    break
                yield ours.recv()
        except EOFError:
            yield Trial("Refused", "it crashed")
        finally:
            child.kill()
            child.join()


def percentiles(seconds: list[float], scale: float) -> str:
    values = np.percentile(seconds, [50, 99]) * scale if seconds else ()
    return " / ".join(f"{value:.1f}" if value < 10 else f"{value:.0f}" for value in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES)[:4])
    parser.add_argument("--seconds", type=float, default=5, help="the time limit for each schema")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use only each Nth schema")
    parser.add_argument("--failures", action="store_true", help="list the schemas that do not pass")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    columns = ["Corpus", "Library", *VERDICTS, "Compile ms, p50 / p99", "Mask µs, p50 / p99"]
    print(describe(), "| " + " | ".join(columns) + " |", "|---" * len(columns) + "|", sep="\n", flush=True)
    for corpus in args.corpora:
        rows = [json.loads(line) for line in corpus.read_bytes().splitlines() if line.strip()][:: args.every]
        for library in args.libraries:
            done = list(
                tqdm(trials(library, tokenizer, rows, args.seconds), total=len(rows), leave=False, disable=None)
            )
            counts = Counter(trial.verdict for trial in done)
            cells = [f"{corpus.stem} ({len(rows)})", library, f"{counts['Pass']} ({counts['Pass'] / len(rows):.1%})"]
            cells += [str(counts[verdict]) for verdict in VERDICTS[1:]]
            cells.append(percentiles([took for trial in done for took in trial.compile_seconds], 1e3))
            cells.append(percentiles([took for trial in done for took in trial.mask_seconds], 1e6))
            print("| " + " | ".join(cells) + " |", flush=True)
            for row, trial in zip(rows, done, strict=True):
                if args.failures and trial.verdict != "Pass":
                    print(f"  {row['id']}: {trial.verdict}: {trial.detail!r}")


if __name__ == "__main__":
    main()
