"""Typed access to a head's config.json."""

import math
from typing import Any

from surefoot.errors import ModelError, one_line


class ConfigSection:
    """One JSON object of a config, with typed getters. A null counts as absent, and a wrong type is refused."""

    def __init__(self, head_name: str, values: dict[str, Any]) -> None:
        self.head_name = head_name
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def _get(self, key: str, default: Any, kind: type, expected: str) -> Any:
        if key in self.values and type(self.values[key]) is not kind:
            raise self.malformed_error(key, expected)
        return self.values.get(key, default)

    def malformed_error(self, key: str, expected: str) -> ModelError:
        found = one_line(repr(self.values.get(key)), 60)
        return ModelError(
            f"the config of {self.head_name!r} needs {expected} for {key}, not {found}; restore config.json"
        )

    def section(self, key: str) -> "ConfigSection":
        return ConfigSection(self.head_name, self._get(key, {}, dict, "an object"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, bool, "true or false"))

    def text(self, key: str, default: str = "") -> str:
        return str(self._get(key, default, str, "a string"))

    def size(self, key: str, default: int = 0) -> int:
        """A positive integer, which is required unless there is a default."""
        size = int(self._get(key, default, int, "a positive integer"))
        if size <= 0:
            raise self.malformed_error(key, "a positive integer")
        return size

    def count(self, key: str, default: int | None = None) -> int:
        """An integer that may be zero, which is required unless there is a default."""
        count = self._get(key, default, int, "a whole number")
        if count is None or count < 0:
            raise self.malformed_error(key, "a whole number")
        return int(count)

    def number(self, key: str, default: float) -> float:
        number = self.values.get(key, default)
        if type(number) not in (int, float) or not 0 <= number < math.inf:
            raise self.malformed_error(key, "a number from 0 up")
        return float(number)

    def integers(self, key: str) -> tuple[int, ...]:
        values = self._get(key, [], list, "a list of integers")
        if any(type(value) is not int for value in values):
            raise self.malformed_error(key, "a list of integers")
        return tuple(values)
