"""Validates a finished reply with `jsonschema`, as a last check that is independent of the grammar."""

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
from surefoot.structured.json_schema.document import json_pointer
from surefoot.structured.json_schema.drafts import DRAFTS
from surefoot.structured.regex import patterns
from surefoot.structured.regex.formats import STANDARD_FORMATS, format_regex

_TIME_LIMIT_SECONDS = 0.2  # it runs in the engine's loop


class SchemaValidator:
    def __init__(self, schema: Any, draft: str) -> None:
        if isinstance(schema, dict):
            # With `$schema`, a reference to the root would switch back to jsonschema's own class, with no time limit.
            schema = {keyword: argument for keyword, argument in schema.items() if keyword != "$schema"}
        self._schema = schema
        self._draft = draft
        self._deadline = 0.0

    def validate(self, text: str) -> str | None:
        """Why `text` does not fit the schema. None if it fits, or if jsonschema cannot decide within the time limit."""
        self._deadline = time.monotonic() + _TIME_LIMIT_SECONDS
        try:
            error = best_match(self._validator.iter_errors(json.loads(text)))
        except json.JSONDecodeError as error:
            return one_line(error)
        except Exception:
            return None  # the grammar has accepted the text, and that stands
        return None if error is None else f"{one_line(error.message)} at {json_pointer('#', *error.absolute_path)}"

    @functools.cached_property
    def _validator(self) -> Any:
        """The draft's validator, with a deadline in the keywords that can take long."""
        standard = DRAFTS[self._draft]

        def timed_ref(*arguments: Any) -> Any:
            self._check_deadline()  # recursion through a oneOf takes exponential time
            return standard.VALIDATORS["$ref"](*arguments)

        def timed_pattern(_validator: Any, pattern: str, instance: Any, _schema: Any) -> Iterator[Exception]:
            if isinstance(instance, str):
                python_syntax = patterns.python_pattern(pattern).pattern
                seconds_left = self._check_deadline()
                if not regex.search(python_syntax, instance, timeout=seconds_left):
                    yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")

        overrides: dict[str, Any] = {"$ref": timed_ref, "pattern": timed_pattern}
        if self._draft == "2019-09":  # there, jsonschema does not see that additionalProperties has evaluated a key
            overrides["unevaluatedProperties"] = _give_up
        extended = jsonschema.validators.extend(standard, overrides)  # type: ignore[no-untyped-call]
        return extended(self._schema, registry=referencing.Registry(), format_checker=_format_checker())

    def _check_deadline(self) -> float:
        """Returns the seconds that are left, or raises `TimeoutError`."""
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            raise TimeoutError
        return seconds_left


def _give_up(*_: Any) -> None:
    """Stands in for a keyword that jsonschema gets wrong, so that `validate` does not decide."""
    raise LookupError


@functools.cache
def _format_checker() -> jsonschema.FormatChecker:
    """jsonschema's checks of the standard formats, with our wide patterns for those that it has no package for.

    By itself it would pass any string for such a format, so that a `oneOf` of two of them would always fail.
    """
    checker = jsonschema.FormatChecker(STANDARD_FORMATS & jsonschema.FormatChecker.checkers.keys())
    for name in STANDARD_FORMATS - checker.checkers.keys():
        checker.checks(name)(functools.partial(_may_be_in_format, name))
    return checker


def _may_be_in_format(name: str, instance: object) -> bool:
    return not isinstance(instance, str) or format_regex(name, wide=True).matches(instance)
