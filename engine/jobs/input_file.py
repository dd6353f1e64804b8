"""Opens a job's input as a stream of text: in any Unicode encoding, with any line ending, gzipped or from a pipe."""

import codecs
import contextlib
import gzip
import io
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from surefoot.errors import OptionError, one_line

STANDARD_STREAM = "-"
MARKDOWN_FENCE = "```"  # round rows that were pasted from a chat
NOT_TEXT_ADVICE = "save it as UTF-8, or name its encoding, as in --encoding cp1252"

_GZIP_START = b"\x1f\x8b"
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip file, such as a workbook",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"PAR1": "Parquet",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
}


@dataclass(frozen=True)
class Entry:
    """One row of an input file. If it cannot be read, `problem` says why, and `values` has what could be."""

    place: str  # such as "line 4"
    values: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class InputFile:
    """A file that can be read more than once. `name` is what the user called it."""

    path: Path
    name: str
    encoding: str | None = None  # None for UTF-8, UTF-16 or UTF-32

    def error(self, problem: str) -> OptionError:
        return OptionError(f"the input {self.name!r} {problem}")

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Opens it with every line ending as a newline. A byte that cannot be decoded becomes a lone surrogate."""
        try:
            with self._open_bytes() as raw:
                start = raw.read(4)
                raw.seek(0)
                if start in _BINARY_FORMATS:
                    raise self.error(f"is {_BINARY_FORMATS[start]}; save it as text, such as CSV or JSON Lines")
                with io.TextIOWrapper(raw, self.encoding or json.detect_encoding(start), "surrogateescape") as text:
                    yield text
        except UnicodeError as error:
            raise self.error(f"cannot be decoded ({one_line(error)}); {NOT_TEXT_ADVICE}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self.error(f"is a damaged gzip file ({one_line(error)}); copy it again") from None
        except OSError as error:
            raise self.error(f"cannot be read ({error.strerror}); check the path") from None

    def _open_bytes(self) -> Any:
        with self.path.open("rb") as raw:
            is_gzip = raw.read(2) == _GZIP_START
        return gzip.open(self.path) if is_gzip else self.path.open("rb")


@contextlib.contextmanager
def open_input(name: str, encoding: str | None) -> Iterator[InputFile]:
    """The input called `name`. A job reads it twice, so standard input or a pipe is copied to a temporary file."""
    if encoding is not None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise OptionError(f"{encoding!r} is not an encoding; give one like cp1252 or shift_jis") from None
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    if "://" in name:
        raise OptionError(f"the input {name!r} is a URL; download it, and give the file")
    path = Path(name).expanduser()
    if name != STANDARD_STREAM and not (path.is_fifo() or path.is_char_device()):
        yield InputFile(path, name, encoding)
        return
    with tempfile.NamedTemporaryFile(prefix="surefoot-input-") as copy:
        with contextlib.nullcontext(sys.stdin.buffer) if name == STANDARD_STREAM else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield InputFile(Path(copy.name), name, encoding)


def is_decoded(text: str) -> bool:
    """Whether the text is free of bytes that could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def stripped(line: str) -> str:
    """The line without spaces round it, the BOM of a file that was appended, or DOS's mark for the end of a file."""
    return line.strip().strip("\ufeff\x1a")
