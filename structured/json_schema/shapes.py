"""What is left of a schema once its logic is resolved: for each value, the shapes that it may take.

Values are numbered, 0 being the whole reply, and shapes refer to them by number.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.structured.regex.numbers import Multiples
from surefoot.structured.regex.regex import Regex


@dataclass(frozen=True)
class Scalar:
    spelling: Regex  # of its JSON text, quotes included
    multiples: Multiples | None = None

    @property
    def inner_values(self) -> list[int]:
        return []

    @property
    def guarded(self) -> str | None:
        """A keyword that the shape's grammar rule does not enforce."""
        return "multipleOf" if self.multiples else None


class Item(NamedTuple):
    value: int
    hits: tuple[int, ...]  # 1 for each quota that it counts towards


@dataclass(frozen=True, eq=False)
class ArrayShape:
    slots: tuple[tuple[Item, ...], ...]  # what each position may hold; the last stands for all later ones
    least: int
    most: int | None
    quotas: tuple[tuple[int, int | None], ...]  # least and most
    unique: bool

    def slot(self, index: int) -> tuple[Item, ...]:
        return self.slots[min(index, len(self.slots) - 1)] if self.most is None or index < self.most else ()

    @property
    def inner_values(self) -> list[int]:
        return [item.value for slot in self.slots for item in slot]

    @property
    def guarded(self) -> str | None:
        return "uniqueItems" if self.unique else "contains" if self.quotas else None


class Entry(NamedTuple):
    key: Regex  # of its JSON text
    value: int
    required: bool = False


@dataclass(frozen=True, eq=False)
class ObjectShape:
    named: tuple[Entry, ...]
    others: tuple[Entry, ...]  # for any number of keys each
    least: int
    most: int | None
    ordered: bool  # whether the named keys keep their order
    others_last: bool

    @property
    def inner_values(self) -> list[int]:
        return [entry.value for entry in (*self.named, *self.others)]

    @property
    def guarded(self) -> str | None:
        if self.least > max(1, sum(entry.required for entry in self.named)):
            return "minProperties"
        if self.most is not None and (self.others or self.most < len(self.named)):
            return "maxProperties"
        return None if self.ordered else "key_order"


Shape = Scalar | ArrayShape | ObjectShape


@dataclass
class Shapes:
    of_value: list[list[Shape]]
    samples: list[tuple[str, ...]] = field(default_factory=list)
    """Distinct instances of each value, a shortest first: one, or as many as an array of unique items needs."""
    watched: frozenset[int] = frozenset()
    """Values inside which the grammar admits too much, so that the guard must check its masks."""
