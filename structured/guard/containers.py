"""The parser's state inside one array or object of a given shape, and what may come next there."""

import functools
import json
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from surefoot.structured.guard.keys import AdditionalKeys, KeyTable
from surefoot.structured.json_schema.shapes import ArrayShape

NO_NODE = -1
_MAX_CACHED_CHARS = 256


def equality_key(json_text: str) -> Hashable:
    """A key that is equal for JSON texts that `uniqueItems` calls equal: 1 and 1.0 are, and 1 and true are not."""
    return _cached_key(json_text) if len(json_text) <= _MAX_CACHED_CHARS else _hashable(json.loads(json_text))


@functools.lru_cache(4096)
def _cached_key(json_text: str) -> Hashable:
    return _hashable(json.loads(json_text))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


class ArrayState(NamedTuple):
    """The counts stop growing once a higher one would change nothing, which keeps the number of states finite."""

    node: int  # that the array is an instance of
    shape: ArrayShape
    contains_counts: tuple[int, ...]  # for each of the shape's `contains_bounds`
    num_started: int = 0  # items
    seen_items: frozenset[Hashable] = frozenset()  # the finished items' equality keys, if they must be unique
    child_node: int = NO_NODE  # that the latest item is an instance of
    longest_item: int = 0  # the length of the longest text among `seen_items`

    @property
    def may_close(self) -> bool:
        if self.num_started < self.shape.min_items:
            return False
        counts = zip(self.contains_counts, self.shape.contains_bounds, strict=True)
        return all(count >= minimum for count, (minimum, _) in counts)

    def next_items(self) -> Iterator["ArrayState"]:
        """The state at the start of the next item, for each option that the item has."""
        shape = self.shape
        num_started = min(self.num_started + 1, max(len(shape.positions), shape.min_items, shape.max_items or 0))
        for option in shape.options_at(self.num_started):
            counts = self._counts_after(option.contains_hits) if shape.contains_bounds else ()
            if counts is not None:
                yield ArrayState(self.node, shape, counts, num_started, self.seen_items, option.node, self.longest_item)

    def _counts_after(self, hits: tuple[int, ...]) -> tuple[int, ...] | None:
        """`contains_counts` after one more item, or None if one would pass its maximum."""
        counts = []
        for count, hit, (minimum, maximum) in zip(self.contains_counts, hits, self.shape.contains_bounds, strict=True):
            if maximum is not None and count + hit > maximum:
                return None
            counts.append(min(count + hit, minimum) if maximum is None else count + hit)
        return tuple(counts)

    def after_item(self, item_text: str) -> "ArrayState | None":
        """The state once the latest item has ended, or None if the item is a forbidden duplicate."""
        if not self.shape.unique_items:
            return self
        key = equality_key(item_text)
        if key in self.seen_items:
            return None
        return self._replace(seen_items=self.seen_items | {key}, longest_item=max(self.longest_item, len(item_text)))


class ObjectState(NamedTuple):
    """Sets of named keys are ints, as in `keys`."""

    node: int  # that the object is an instance of
    keys: KeyTable
    num_started: int = 0  # properties, up to `keys.max_count`
    used_bits: int = 0  # the named keys that have come, or were skipped in an ordered shape
    additional_keys: frozenset[str] = frozenset()  # those that have come; kept only if the shape needs the guard
    child_node: int = NO_NODE  # that the latest property's value is an instance of

    @property
    def missing_bits(self) -> int:
        """The named keys that must still come."""
        return self.keys.required_bits & ~self.used_bits

    @property
    def may_close(self) -> bool:
        return self.num_started >= self.keys.shape.min_properties and not self.missing_bits

    @property
    def next_named(self) -> int:
        """The named keys that may come next, without putting the limits on the count out of reach."""
        shape = self.keys.shape
        missing = self.missing_bits
        bits = self.keys.all_bits & ~self.used_bits if self._has_room_for_optional() else missing
        if shape.is_ordered:
            if missing:  # nothing may skip the first of them
                bits &= missing ^ (missing - 1)
            num_needed = shape.min_properties - self.num_started
            if num_needed > 1 and not shape.additional:
                bits &= self.keys.all_bits >> (num_needed - 1)
        return bits

    @property
    def next_additional(self) -> tuple[AdditionalKeys, ...]:
        """The classes of additional keys that may come next."""
        is_too_early = self.keys.shape.additional_last and self.missing_bits
        return self.keys.additional if self._has_room_for_optional() and not is_too_early else ()

    def _has_room_for_optional(self) -> bool:
        maximum = self.keys.shape.max_properties
        return maximum is None or self.num_started + self.missing_bits.bit_count() < maximum

    def after_named(self, index: int) -> "ObjectState":
        keys = self.keys
        # In an ordered shape, a property uses up all those before it.
        used_bits = (2 << index) - 1 if keys.shape.is_ordered else self.used_bits | 1 << index
        num_started = min(self.num_started + 1, keys.max_count)
        return ObjectState(self.node, keys, num_started, used_bits, self.additional_keys, keys.shape.named[index].node)

    def after_additional(self, key: str, child_node: int) -> "ObjectState":
        keys = self.keys
        used_bits = keys.all_bits if keys.shape.additional_last else self.used_bits
        additional_keys = self.additional_keys | {key} if keys.is_guarded else self.additional_keys
        num_started = min(self.num_started + 1, keys.max_count)
        return ObjectState(self.node, keys, num_started, used_bits, additional_keys, child_node)


ContainerState = ArrayState | ObjectState
