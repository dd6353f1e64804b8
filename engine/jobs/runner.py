"""Runs a job: reads its input through, skips the rows that are done, and writes the rest as they finish."""

import asyncio
import contextlib
import hashlib
import json
import logging
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterator
from dataclasses import dataclass
from itertools import chain, tee
from typing import Any, TypeVar

from surefoot.engine.jobs.input_file import InputFile
from surefoot.engine.jobs.output_file import OutputFile, open_output, output_path
from surefoot.errors import GenerationError, OptionError, one_line
from surefoot.progress import ProgressBar

Json = dict[str, Any]
Result = TypeVar("Result")

logger = logging.getLogger("surefoot")


@dataclass(frozen=True)
class Row:
    """One row of a job's input."""

    id: Any  # any JSON value; it need not be unique
    content: Any  # what is to be run
    problem: str | None = None  # why it cannot be run
    expected: Any = None  # the right answer, if the input has it


class Job(ABC):
    """What one command does with its rows."""

    command: str
    id_key: str  # under which a result has its row's id
    source: InputFile

    @abstractmethod
    def settings(self) -> Json:
        """Everything but the input that decides the results. A job is resumed only under the same settings."""

    @abstractmethod
    def read_rows(self) -> Iterator[Row]:
        """Reads the input from its start."""

    @abstractmethod
    def run(self, rows: Iterator[Row]) -> Generator[Json]:
        """Yields a result for each row, in the rows' order. It is not called if no row is left."""

    @abstractmethod
    def error_of(self, result: Json) -> str | None:
        """The message of a result that is a failure."""

    def observe(self, row: Row, result: Json) -> None:  # noqa: B027
        """Called with each result, those of earlier runs included."""


class _Tally:
    """Counts a job's results, for its progress bar and its summary."""

    def __init__(self, job: Job, num_rows: int) -> None:
        self.num_rows = num_rows
        self.num_done = 0
        self.num_failed = 0
        self.num_resumed = 0
        self._job = job
        self._first_failure = ""
        self._started_at = time.monotonic()

    def add(self, row: Row, result: Json) -> None:
        self.num_done += 1
        self._job.observe(row, result)
        error = self._job.error_of(result)
        if error is not None:
            self.num_failed += 1
            self._first_failure = self._first_failure or f"result {self.num_done}, for {row.id!r}: {one_line(error)}"

    @property
    def fraction_done(self) -> float:
        return self.num_done / self.num_rows

    def progress(self) -> str:
        return f"{self.num_done:,} of {self.num_rows:,} rows, {self.num_failed:,} failed"

    def summary(self) -> str:
        line = f"{self.num_done:,} rows: {self.num_done - self.num_failed:,} succeeded"
        line += f", {self.num_failed:,} failed"
        if self.num_resumed:
            line += f"; {self.num_resumed:,} were done before"
        if num_new := self.num_done - self.num_resumed:
            seconds = time.monotonic() - self._started_at
            line += f"; {num_new:,} ran in {seconds:.1f} s ({num_new / seconds:.1f} rows/s)"
        return f"{line}\nThe first failure is {self._first_failure}" if self.num_failed else line


def run_job(job: Job, output_name: str, overwrite: bool) -> None:
    """Runs or resumes the job, with a progress bar and a summary on standard error. Raises if every row failed."""
    path = output_path(output_name)
    if path is not None and path.exists() and job.source.path.exists() and path.samefile(job.source.path):
        raise OptionError(f"the output {output_name!r} is the input; give another output")
    num_rows, input_digest = _survey(job)
    with open_output(output_name) as output:
        output.claim({"command": job.command, **job.settings(), "input": input_digest}, overwrite)
        tally = _Tally(job, num_rows)
        rows = job.read_rows()
        _skip_finished(job, rows, output, tally)
        try:
            _run_rest(job, rows, output, tally)
        except BaseException:
            if tally.num_done and output.path is not None:
                logger.warning("stopped after %s; run the same command to resume", tally.progress())
            raise
    print(tally.summary(), file=sys.stderr)
    if tally.num_failed == num_rows:
        raise GenerationError("every row failed; mend the cause, and run the job again with --overwrite")


def _survey(job: Job) -> tuple[int, str]:
    """Reads the input through, to report a bad file before a model loads. Returns the rows' count and hash."""
    digest = hashlib.sha256()
    num_rows = 0
    num_unreadable = 0
    first_problem = None
    for row in job.read_rows():
        digest.update(json.dumps([row.id, row.content]).encode())
        num_rows += 1
        num_unreadable += row.problem is not None
        first_problem = first_problem or row.problem
    if not num_rows:
        raise job.source.error("has no rows; give one that has")
    if num_unreadable == num_rows:
        raise job.source.error(f"has no row that can be run; {first_problem}")
    if num_unreadable:
        logger.warning("%d of %d rows cannot be run, and get an error; %s", num_unreadable, num_rows, first_problem)
    return num_rows, f"sha256:{digest.hexdigest()}"


def _skip_finished(job: Job, rows: Iterator[Row], output: OutputFile, tally: _Tally) -> None:
    for line_number, result in enumerate(output.read_finished(), 1):
        row = next(rows, None)
        if row is None or job.id_key not in result or result[job.id_key] != row.id:
            raise output.changed_error(line_number)
        tally.add(row, result)
    tally.num_resumed = tally.num_done


def _run_rest(job: Job, rows: Iterator[Row], output: OutputFile, tally: _Tally) -> None:
    first = next(rows, None)
    if first is not None:
        to_run, to_write = tee(chain([first], rows))
        with contextlib.closing(job.run(to_run)) as results, ProgressBar(job.command, tally.fraction_done) as bar:
            for result in results:
                output.write(result)
                tally.add(next(to_write), result)
                bar.show(tally.fraction_done, tally.progress())
    if tally.num_done != tally.num_rows:
        raise job.source.error("changed while the job ran; run the job again with --overwrite")


def run_on_new_loop(results: AsyncGenerator[Result]) -> Generator[Result]:
    """Iterates an async generator on an event loop of its own."""

    async def take_next() -> list[Result]:
        async for result in results:
            return [result]
        return []

    with asyncio.Runner() as runner:
        try:
            while taken := runner.run(take_next()):
                yield from taken
        finally:
            runner.get_loop().run_until_complete(results.aclose())


def plain_id(value: Any) -> Any:
    """An id that can be written back. NaN, which Python writes for an id that is missing, becomes null."""
    if isinstance(value, str | int | None):
        return value
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
