"""A job's output: a line of JSON for each row of the input, in the input's order, and a record of the job beside it.

The order is what makes a job resumable. The whole lines in the file are the rows that are done, whatever their ids.
"""

import contextlib
import fcntl
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from surefoot.engine.jobs.input_file import STANDARD_STREAM
from surefoot.errors import GenerationError, OptionError

RECORD_VERSION = 1
_RECORD_SUFFIX = ".job"
_SECONDS_BETWEEN_SYNCS = 5
_START_AGAIN = "give another output, or add --overwrite to start again"
# JSON allows these in a string, but some readers of lines break at them.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def output_path(name: str) -> Path | None:
    """The file that holds the output. None for standard output, a pipe or a device, which cannot be resumed."""
    path = Path(name).expanduser()
    return None if name == STANDARD_STREAM or path.is_fifo() or path.is_char_device() else path.resolve()


def record_path(output: Path) -> Path:
    return output.with_name(output.name + _RECORD_SUFFIX)


class OutputFile:
    """An open output, which no other job can have. `path` is None if it is a stream."""

    def __init__(self, name: str, path: Path | None, file: IO[bytes]) -> None:
        self.name = name
        self.path = path
        self._file = file
        self._synced_at = time.monotonic()

    def claim(self, job: Mapping[str, Any], overwrite: bool) -> None:
        """Checks that any rows in the file are this job's, or else records the job. `job` must be JSON."""
        if self.path is None:
            return
        with self._reporting_errors():
            if overwrite:
                self._file.truncate(0)
            if os.fstat(self._file.fileno()).st_size:
                self._check_record(record_path(self.path), json.loads(json.dumps(job)))
                return
            # It is on the disk before any row, so a kill cannot leave rows with half a record.
            with record_path(self.path).open("w", encoding="utf-8") as record:
                print(json.dumps({"version": RECORD_VERSION, "job": job}, indent=2), file=record, flush=True)
                os.fsync(record.fileno())

    def read_finished(self) -> Iterator[dict[str, Any]]:
        """Yields the rows that earlier runs wrote. At their end, it removes a line that a kill left unfinished."""
        if self.path is None:
            return
        num_bytes = 0
        with self._reporting_errors(), self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    self._file.truncate(num_bytes)
                    return
                try:
                    row = json.loads(line)
                except ValueError:
                    row = None
                if not isinstance(row, dict):
                    raise self.changed_error(number)
                num_bytes += len(line)
                yield row

    def write(self, row: Mapping[str, Any]) -> None:
        line = json.dumps(row, ensure_ascii=False, allow_nan=False).translate(_LINE_SEPARATORS) + "\n"
        unwritten = memoryview(line.encode(errors="backslashreplace"))  # which is also JSON's escape of a surrogate
        with self._reporting_errors():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            self._file.flush()
            if self.path is not None and time.monotonic() - self._synced_at > _SECONDS_BETWEEN_SYNCS:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()

    def changed_error(self, line_number: int) -> OptionError:
        return OptionError(
            f"line {line_number} of {self.name!r} is not what this job wrote there; "
            f"delete the lines from there on, {_START_AGAIN}"
        )

    def _check_record(self, path: Path, job: dict[str, Any]) -> None:
        try:
            record = json.loads(path.read_bytes())
            version = record["version"]
            recorded = dict(record["job"]) if version == RECORD_VERSION else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise OptionError(
                f"{self.name!r} is not empty, and {path.name!r} is not beside it to say which job wrote it; "
                + _START_AGAIN
            ) from None
        if recorded is None:
            raise OptionError(
                f"{path.name!r} has version {version!r}, and this release reads {RECORD_VERSION}; "
                f"resume with the release that began the job, {_START_AGAIN}"
            )
        changed = [name for name in {**job, **recorded} if job.get(name) != recorded.get(name)]
        if changed:
            what = "command" if "command" in changed else " and ".join(changed)
            raise OptionError(
                f"{self.name!r} was begun with a different {what}, as {path.name!r} records; "
                f"go back to that, {_START_AGAIN}"
            )

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise GenerationError(
                f"cannot write {error.filename or self.name!r} ({error.strerror}); mend that, and run the job again"
            ) from None


@contextlib.contextmanager
def open_output(name: str) -> Iterator[OutputFile]:
    """Opens the output and locks it. The lock goes with the process, however that ends."""
    if name == STANDARD_STREAM:
        yield OutputFile(name, None, sys.stdout.buffer)
        return
    path = output_path(name)
    if name.endswith(".gz"):
        raise OptionError(f"the output {name!r} would not be compressed; name it .jsonl, and compress it afterwards")
    try:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
        file = (path or Path(name)).open("ab", buffering=0)
    except OSError as error:
        raise OptionError(f"cannot write the output {name!r} ({error.strerror}); check the path") from None
    with file:
        try:
            if path is not None:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"another job is writing {name!r}; wait for it, or give another output") from None
        except OSError as error:
            raise OptionError(f"cannot lock {name!r} ({error.strerror}); put the output on another disk") from None
        yield OutputFile(name, path, file)
