"""Chooses the doubtful values that can be replaced by null, so that the reply still fits its schema."""

import contextlib
import json
from collections.abc import Collection, Iterable, Sequence

from surefoot.engine.fields.json_layout import ValueSpan
from surefoot.structured.json_schema.check_budget import CheckBudget, UndecidedError
from surefoot.structured.json_schema.pointers import json_pointer
from surefoot.structured.json_schema.validator import BoundedValidators, SchemaValidator

_MAX_STEPS = 100_000  # about half a second


class _StepBudget(CheckBudget):
    """Counts steps and not seconds, so that the result does not depend on the machine's load."""

    def __init__(self) -> None:
        super().__init__()
        self._steps_left = _MAX_STEPS

    def step(self, count: int = 1) -> None:
        self._steps_left -= count
        if self._steps_left < 0:
            raise UndecidedError


def nullable_values(
    text: bytes, root: ValueSpan, doubtful: Sequence[ValueSpan], validator: SchemaValidator
) -> list[ValueSpan]:
    """Returns those of `doubtful` that may all be null at once. They are in the order of the text.

    Whether null is allowed can depend on other values, so the whole document is validated each time. If that takes
    too long, the values that have not been tried are kept.
    """
    validators = BoundedValidators(_StepBudget())

    def faults(nulled: Iterable[ValueSpan]) -> set[str]:
        document = json.loads(with_nulls(text, nulled, root.start, root.end))
        return {json_pointer("", *error.absolute_path) for error in validator.iter_errors(document, validators)}

    accepted: list[ValueSpan] = []
    with contextlib.suppress(UndecidedError, RecursionError, ValueError):  # the last, for a number with no int
        # Most are settled together: a fault at a value itself shows that it cannot be null.
        faulty = faults(doubtful)
        candidates = list(doubtful)
        while any(value.pointer in faulty for value in candidates):
            candidates = [value for value in candidates if value.pointer not in faulty]
            faulty = faults(candidates)
        if not faulty:
            return candidates
        for value in candidates:
            if not faults([*accepted, value]):
                accepted.append(value)
    return accepted


def with_nulls(text: bytes, values: Iterable[ValueSpan], start: int, end: int) -> bytes:
    """Returns `text[start:end]` with null for each of the values, which are in the order of the text."""
    pieces = []
    for value in values:
        if value.start >= start:  # or it lies within one that is null already
            pieces += [text[start : value.start], b"null"]
            start = value.end
    return b"".join([*pieces, text[start:end]])


def is_within(value: ValueSpan, containers: Collection[ValueSpan]) -> bool:
    parent = value.parent
    while parent is not None and parent not in containers:
        parent = parent.parent
    return parent is not None
