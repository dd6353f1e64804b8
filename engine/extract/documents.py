"""Reads the texts of `surefoot extract`, with their ids, from a table, JSON rows or a folder."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from surefoot.engine.extract.table_rows import read_table_rows, same_name
from surefoot.engine.jobs.input_file import NOT_TEXT_ADVICE, Entry, InputFile, is_decoded
from surefoot.engine.jobs.json_rows import read_json_rows, starts_as_json
from surefoot.engine.jobs.runner import Row, plain_id
from surefoot.errors import OptionError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Columns:
    """The names of the columns or keys that the user gave. A default one may be absent, but for the text."""

    text: str | None = None
    id: str | None = None
    expected: str | None = None


class Documents:
    """The rows of one input. Files in `without` are not read from a folder."""

    def __init__(self, source: InputFile, columns: Columns, without: Collection[Path] = ()) -> None:
        self._source = source
        self._given = columns
        self._text_column = columns.text or "text"
        self._id_column = columns.id or "id"
        self._expected_column = columns.expected or "expected"
        self._without = without
        if source.path.is_dir() and columns != Columns():
            raise source.error("is a folder, which has no columns; leave out the flags that name them")

    def __iter__(self) -> Iterator[Row]:
        has_ids = self._has_ids
        for number, entry in enumerate(self._entries(), 1):
            text = _value_of(entry, self._text_column)
            problem = entry.problem or self._problem_with(text)
            yield Row(
                id=self._id_of(entry) if has_ids else number,
                content=text,
                problem=problem and f"{entry.place}: {problem}",
                expected=self._expected_of(entry),
            )

    @cached_property
    def _has_ids(self) -> bool:
        """Whether any row has an id. It also checks that the columns which were asked for are there."""
        required = {"--text-column": self._text_column, "--id-column": self._given.id}
        required["--expected-column"] = self._given.expected
        unseen = {flag: column for flag, column in required.items() if column is not None}
        has_ids = False
        names: list[str] = []
        for entry in self._entries():
            names = names or list(entry.values)
            has_ids = has_ids or _key_of(entry, self._id_column) is not None
            unseen = {flag: column for flag, column in unseen.items() if _key_of(entry, column) is None}
            if has_ids and not unseen:
                break
        if names and unseen and not self._source.path.is_dir():
            flag, column = next(iter(unseen.items()))
            raise self._source.error(f"has no column or key {column!r}; it has {names[:30]}, so name one with {flag}")
        return has_ids

    def _entries(self) -> Iterator[Entry]:
        source = self._source
        if source.path.is_dir():
            return self._file_entries()
        if source.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES) or starts_as_json(source):
            return read_json_rows(source, key_for_strings=self._text_column)
        return read_table_rows(source, self._text_column, self._id_column)

    def _file_entries(self) -> Iterator[Entry]:
        """An entry for each file in the folder or below it, but for hidden ones. Its id is its path from there."""

        def refuse(error: OSError) -> NoReturn:
            raise self._source.error(f"has the folder {error.filename!r}, which cannot be read ({error.strerror})")

        for folder, subfolders, names in os.walk(self._source.path, onerror=refuse):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            for name in sorted(names):
                path = Path(folder, name)
                is_hidden = name.startswith(".") or name.lower() in _SYSTEM_FILES
                if not is_hidden and path.is_file() and path.resolve() not in self._without:
                    yield self._file_entry(path, path.relative_to(self._source.path).as_posix())

    def _file_entry(self, path: Path, name: str) -> Entry:
        try:
            with InputFile(path, name, self._source.encoding).open() as file:
                text = file.read()
        except OptionError as error:
            return Entry(name, {"id": name}, str(error).removeprefix(f"the input {name!r} "))
        if "\0" in text:
            return Entry(name, {"id": name}, "it is not a text file; convert it, or move it out of the folder")
        return Entry(name, {"id": name, "text": text})

    def _problem_with(self, text: Any) -> str | None:
        if text is None:
            return f"it has no {self._text_column!r}; give it one"
        if not isinstance(text, str):
            return f"its {self._text_column!r} is not a string; put it in quotes"
        if not text.strip():
            return "its text is empty; give something to extract from"
        if not is_decoded(text):
            return f"its text is not valid Unicode; {NOT_TEXT_ADVICE}"
        return None

    def _id_of(self, entry: Entry) -> Any:
        return plain_id(_value_of(entry, self._id_column))

    def _expected_of(self, entry: Entry) -> Any:
        """The expected value. A cell holds it as JSON text; one that does not stays a string."""
        expected = _value_of(entry, self._expected_column)
        if not isinstance(expected, str):
            return expected
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(expected)
        return expected.strip() or None


def _key_of(entry: Entry, column: str) -> str | None:
    return column if column in entry.values else next((key for key in entry.values if same_name(key, column)), None)


def _value_of(entry: Entry, column: str) -> Any:
    key = _key_of(entry, column)
    return None if key is None else entry.values[key]
