"""Grades a reply against its row's schema and answer."""

import json
from typing import Any, NamedTuple

import jsonschema
import referencing

from surefoot.workloads import Row


class Grade(NamedTuple):
    valid: bool | None  # None without a schema that jsonschema can apply
    right: bool | None  # None also if the row has no answer


def grade(row: Row, text: str) -> Grade:
    if row.schema is None:
        return Grade(valid=None, right=None)
    has_answer = row.expected is not None or row.accepted is not None
    try:
        value = json.loads(text, parse_constant=_reject_constant)
    except (ValueError, RecursionError):
        return Grade(valid=False, right=False if has_answer else None)
    try:
        validator_class = jsonschema.validators.validator_for(row.schema, jsonschema.Draft202012Validator)
        # With an empty registry, the validator fetches no remote reference.
        is_valid = validator_class(row.schema, registry=referencing.Registry()).is_valid(value)
    except Exception:  # a faulty schema fails in many ways, and none of them is the reply's fault
        return Grade(valid=None, right=None)
    if not has_answer:
        return Grade(is_valid, right=None)
    return Grade(is_valid, right=is_valid and _is_answer(row, value))


def _reject_constant(constant: str) -> None:
    """Python's parser would accept NaN and Infinity, which are not JSON."""
    raise ValueError(constant)


def _is_answer(row: Row, value: Any) -> bool:
    if row.accepted is None:
        return bool(value == row.expected)
    return isinstance(value, dict) and all(value.get(key, "") in choices for key, choices in row.accepted.items())
