"""The last check of a reply to a structural tag: each of its JSON values is validated against its own schema."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from surefoot.structured.json_schema.validator import SchemaValidator, first_problem
from surefoot.structured.tags.layout import VALUE_START_BYTES, TagLayout


class TagValidator:
    def __init__(self, layout: TagLayout, schemas: Iterable[tuple[Any, str]]) -> None:
        self._states = layout.states
        self._validators = [SchemaValidator(*schema) for schema in schemas]

    def validate(self, text: str) -> str | None:
        """Why a value in `text` does not fit its schema. None if all fit, or if that cannot be decided in time."""
        return first_problem(self._values(text))

    def _values(self, text: str) -> Iterator[tuple[SchemaValidator, Any]]:
        """Each value with its validator, for as long as the text follows the layout."""
        decoder = json.JSONDecoder()
        state = 0
        position = 0
        while position < len(text):
            _, schema_idx, after_value = self._states[state]
            char_bytes = text[position].encode()
            if schema_idx is not None and char_bytes[0] in VALUE_START_BYTES:
                value, position = decoder.raw_decode(text, position)
                yield self._validators[schema_idx], value
                state = after_value
                continue
            for byte in char_bytes:
                if byte not in self._states[state].steps:
                    return
                state = self._states[state].steps[byte]
            position += 1
