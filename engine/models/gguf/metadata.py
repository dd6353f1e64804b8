"""A GGUF file's metadata, with each value's type checked as it is read."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from surefoot.errors import ModelError

T = TypeVar("T")


class Metadata:
    """Values by key. It records which keys were asked for, so that the others can be refused."""

    def __init__(self, file_name: str, values: Mapping[str, Any]) -> None:
        self.file_name = file_name
        self.values = values
        self._read_keys: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def section(self, prefix: str) -> "Metadata":
        """The keys under `prefix` and a dot, without those."""
        start = f"{prefix}."
        values = {key.removeprefix(start): value for key, value in self.values.items() if key.startswith(start)}
        return Metadata(self.file_name, values)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A value of the type `kind`. Without a default, the file must have it."""
        self._read_keys.add(key)
        value = self.values.get(key, default)
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind):
            raise self.bad_value_error(key)
        return value

    def positive(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A finite number above 0."""
        value: Any = self.get(key, kind, default)
        if not 0 < value < math.inf:
            raise self.bad_value_error(key)
        return value  # type: ignore[no-any-return]

    def array(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        items = self.get(key, list, default)
        if items and not isinstance(items[0], kind):  # an array's items all have one type
            raise self.bad_value_error(key)
        return items

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self._read_keys}

    def bad_value_error(self, key: str) -> ModelError:
        cause = f"its {key} is {reprlib.repr(self.values[key])}" if key in self else f"it has no {key}"
        return self.damaged_error(cause)

    def damaged_error(self, cause: str) -> ModelError:
        return ModelError(f"{self.file_name!r} is damaged ({cause}); download it again")

    def unsupported_error(self, what: str) -> ModelError:
        return ModelError(
            f"{self.file_name!r} has {what}, which is not supported in a GGUF file; use the model's safetensors"
        )
