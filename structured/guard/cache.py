"""A bounded cache for results whose key is not all of their arguments."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """Keeps the recent entries in two generations, and drops the older when the newer is full. It needs no lock."""

    def __init__(self, max_entries: int) -> None:
        self._generation_size = max_entries // 2
        self._newer: dict[Hashable, Value] = {}
        self._older: dict[Hashable, Value] = {}

    def get(self, key: Hashable) -> Value | None:
        value = self._newer.get(key)
        if value is None:
            value = self._older.get(key)
            if value is not None:
                self.put(key, value)
        return value

    def put(self, key: Hashable, value: Value) -> None:
        if len(self._newer) >= self._generation_size:
            self._older = self._newer
            self._newer = {}
        self._newer[key] = value
