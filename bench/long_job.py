"""Runs `surefoot extract` over many rows on a tiny model, kills it three times, and checks its output and memory.

The kills come early, so that the last run is long enough to show any growth.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import psutil

from surefoot.bench.common.machine import describe_machine
from surefoot.engine.models.generated import tiny_models

_KILL_AT = (0.1, 0.2, 0.3)  # shares of the rows
_POLL_SECONDS = 0.2
_NUM_READINGS = 6
_SCHEMA = {"enum": [0, 1]}  # two tokens a row, so that the job itself is most of the work


class _Reading(NamedTuple):
    num_rows: int  # in the output
    resident_bytes: int
    seconds: float


def _ids(num_rows: int) -> Iterator[str]:
    """Each id is there twice, so that the job cannot resume by ids."""
    return (f"r{number // 2}" for number in range(num_rows))


def _prepare(folder: Path, num_rows: int) -> list[str]:
    """Writes the model and the input, and returns the job's command."""
    tokenizer = tiny_models.byte_tokenizer()
    model = tiny_models.save(folder / "model", tiny_models.random_model(len(tokenizer)), tokenizer)
    with (folder / "in.csv").open("w") as table:
        table.write("id,text\n")
        table.writelines(f"{row_id},cat {number}\n" for number, row_id in enumerate(_ids(num_rows)))
    return [
        *(sys.executable, "-m", "surefoot", "extract", model, "--schema", json.dumps(_SCHEMA)),
        *("--input", str(folder / "in.csv"), "--output", str(folder / "out.jsonl"), "--instructions", "Count."),
        *("--structured-outputs", '{"max_whitespace": 0, "show_schema": false}', "--num-threads", "1"),
    ]


def _run(command: list[str], output: Path, kill_at: int | None) -> list[_Reading]:
    """Runs the job to its end, or until the output has `kill_at` rows. Returns readings from its first new row on."""
    output.touch()
    readings = []
    with output.open("rb") as written, subprocess.Popen(command) as job:
        num_rows = num_earlier_rows = sum(line.endswith(b"\n") for line in written)
        process = psutil.Process(job.pid)
        while job.poll() is None:
            resident_bytes = process.memory_info().rss
            if (num_new := written.read().count(b"\n")) and resident_bytes:
                num_rows += num_new
                readings.append(_Reading(num_rows, resident_bytes, time.monotonic()))
            if kill_at is not None and num_rows >= kill_at:
                job.kill()
            time.sleep(_POLL_SECONDS)
    if job.returncode > 0:
        sys.exit(f"error: the job ended with status {job.returncode}")
    print(f"rows {num_earlier_rows:,} to {num_rows:,}: {'killed' if job.returncode else 'finished'}", flush=True)
    return readings


def _count_wrong_rows(output: Path, num_rows: int) -> int:
    """Rows that are missing, extra, out of place or failed."""
    with output.open("rb") as lines:
        pairs = zip_longest(map(json.loads, lines), _ids(num_rows))
        return sum(row is None or row["id"] != row_id or row["error"] is not None for row, row_id in pairs)


def _report(readings: list[_Reading]) -> None:
    for step in range(_NUM_READINGS):
        reading = readings[step * (len(readings) - 1) // (_NUM_READINGS - 1)]
        print(f"{reading.num_rows:>9,} rows  {reading.resident_bytes / 1e6:6.1f} MB resident")
    first, last = readings[0], readings[-1]
    if last.seconds > first.seconds:
        print(f"{(last.num_rows - first.num_rows) / (last.seconds - first.seconds):.0f} rows/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="how many rows the job has")
    num_rows = parser.parse_args().rows
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        command = _prepare(Path(folder), num_rows)
        output = Path(folder, "out.jsonl")
        for share in _KILL_AT:
            _run(command, output, kill_at=round(share * num_rows))
        if readings := _run(command, output, kill_at=None):
            _report(readings)
        num_wrong = _count_wrong_rows(output, num_rows)
    print(f"{num_wrong} of {num_rows:,} rows are lost, repeated, out of place or failed")
    sys.exit(1 if num_wrong else 0)


if __name__ == "__main__":
    main()
