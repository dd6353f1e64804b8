"""Where a reply stands inside one array or object, and what may come next there."""

import functools
import json
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from surefoot.structured.json_schema.shapes import ArrayShape, ObjectShape
from surefoot.structured.regex.regex import Regex, both, either, negation, text


@functools.lru_cache(4096)
def identity(item: str) -> Hashable:
    """Equal for JSON texts that `uniqueItems` calls equal: 1 and 1.0 are, and 1 and true are not."""
    return _hashable(json.loads(item))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


class InArray(NamedTuple):
    owner: int  # the value that this array is
    shape: ArrayShape
    hits: tuple[int, ...]
    begun: int = 0  # items, counted only as far as it matters
    seen: frozenset[Hashable] = frozenset()  # finished items, if they must be unique
    awaits: int = -1  # the value that the latest item is

    @property
    def may_close(self) -> bool:
        quotas = zip(self.hits, self.shape.quotas, strict=True)
        return self.begun >= self.shape.least and all(hits >= least for hits, (least, _) in quotas)

    def next_items(self) -> Iterator["InArray"]:
        shape = self.shape
        begun = min(self.begun + 1, max(len(shape.slots), shape.least, shape.most or 0))
        for item in shape.slot(self.begun):
            totals = [(old + new, *quota) for old, new, quota in zip(self.hits, item.hits, shape.quotas, strict=True)]
            if all(most is None or total <= most for total, _, most in totals):
                hits = tuple(min(total, least) if most is None else total for total, least, most in totals)
                yield self._replace(begun=begun, hits=hits, awaits=item.value)

    def with_item(self, item: str) -> "InArray | None":
        """None if it is one too many of its kind."""
        if not self.shape.unique:
            return self
        return None if (value := identity(item)) in self.seen else self._replace(seen=self.seen | {value})


class InObject(NamedTuple):
    owner: int
    shape: ObjectShape
    begun: int = 0  # members
    past: int = 0  # a bit for each named entry that has come, or whose turn has gone by
    other_keys: frozenset[str] = frozenset()  # kept only if the shape is guarded
    awaits: int = -1
    in_other: bool = False

    @property
    def missing(self) -> list[int]:
        return [at for at, entry in enumerate(self.shape.named) if entry.required and not self.past >> at & 1]

    @property
    def may_close(self) -> bool:
        return self.begun >= self.shape.least and not self.missing

    def next_keys(self) -> Iterator[tuple["InObject", Regex]]:
        shape = self.shape
        if shape.most is not None and self.begun >= shape.most:
            return
        for at, entry in enumerate(shape.named):
            if not self.past >> at & 1:
                past = (2 << at) - 1 if shape.ordered else self.past | 1 << at
                yield InObject(self.owner, shape, self.begun + 1, past, self.other_keys, entry.value), entry.key
                if entry.required and shape.ordered:
                    if shape.others_last:
                        return
                    break
        past = (1 << len(shape.named)) - 1 if shape.others_last else self.past
        for entry in shape.others:
            entered = InObject(self.owner, shape, self.begun + 1, past, self.other_keys, entry.value, in_other=True)
            yield entered, both(entry.key, negation(either(*map(text, sorted(self.other_keys)))))

    def with_key(self, key: str) -> "InObject":
        return self._replace(other_keys=self.other_keys | {key}) if self.in_other and self.shape.guarded else self


Frame = InArray | InObject


def opened(owner: int, shape: ArrayShape | ObjectShape) -> Frame:
    return InArray(owner, shape, (0,) * len(shape.quotas)) if isinstance(shape, ArrayShape) else InObject(owner, shape)
