"""The last check of a finished reply, by `jsonschema`. It runs in the engine's loop, so it is given little time."""

import functools
import json
import time
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing
import regex
from jsonschema.exceptions import best_match

from surefoot.errors import one_line
from surefoot.structured.json_schema.document import DRAFTS, pointer
from surefoot.structured.regex import patterns
from surefoot.structured.regex.formats import STANDARD, format_regex

SECONDS = 0.2


@functools.cache
def _format_checker() -> jsonschema.FormatChecker:
    """jsonschema passes any value for a format that it has no package for, so that a `oneOf` of two would fail."""
    checker = jsonschema.FormatChecker(STANDARD & jsonschema.FormatChecker.checkers.keys())
    for name in STANDARD - checker.checkers.keys():
        checker.checks(name)(functools.partial(_may_be_in_format, name))
    return checker


def _may_be_in_format(name: str, value: object) -> bool:
    return not isinstance(value, str) or format_regex(name, wide=True).matches(value)


class SchemaValidator:
    def __init__(self, document: Any, draft: str) -> None:
        # With its `$schema`, a reference to the root would go back to jsonschema's own class.
        self._document = (
            {k: v for k, v in document.items() if k != "$schema"} if isinstance(document, dict) else document
        )
        self._draft = draft
        self._deadline = 0.0

    @functools.cached_property
    def _validator(self) -> Any:
        standard = DRAFTS[self._draft]

        def reference(*arguments: Any) -> Any:
            self._seconds_left()  # recursion through a oneOf takes exponential time
            return standard.VALIDATORS["$ref"](*arguments)

        def pattern(_: Any, source: str, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
            if isinstance(value, str) and not regex.search(
                patterns.compiled(source).pattern, value, timeout=self._seconds_left()
            ):
                yield jsonschema.ValidationError(f"{value!r} does not match {source!r}")

        # In 2019-09 it does not see that additionalProperties has evaluated a key.
        skipped = {"unevaluatedProperties": _cannot_judge} if self._draft == "2019-09" else {}
        extended = jsonschema.validators.extend(standard, {"$ref": reference, "pattern": pattern, **skipped})  # type: ignore[no-untyped-call]
        return extended(self._document, registry=referencing.Registry(), format_checker=_format_checker())

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def validate(self, text: str) -> str | None:
        """Why `text` does not fit the schema, if it does not."""
        self._deadline = time.monotonic() + SECONDS
        try:
            error = best_match(self._validator.iter_errors(json.loads(text)))
        except json.JSONDecodeError as error:
            return one_line(error)
        except Exception:
            return None  # it cannot judge, or not in time: the grammar's word stands
        return None if error is None else f"{one_line(error.message)} at {pointer('#', *error.absolute_path)}"


def _cannot_judge(*_: Any) -> None:
    raise LookupError
