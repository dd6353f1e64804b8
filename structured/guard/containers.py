"""The parser's state inside one array or object of a given shape, and what may come next there."""

import functools
import json
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from surefoot.structured.json_schema.shapes import ArrayShape, ObjectShape
from surefoot.structured.regex.regex import Regex, complement, intersection, literal, union

NO_NODE = -1


@functools.lru_cache(4096)
def equality_key(json_text: str) -> Hashable:
    """A key that is equal for JSON texts that `uniqueItems` calls equal: 1 and 1.0 are, and 1 and true are not."""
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
            counts = self._counts_after(option.contains_hits)
            if counts is not None:
                yield self._replace(num_started=num_started, contains_counts=counts, child_node=option.node)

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
        return None if key in self.seen_items else self._replace(seen_items=self.seen_items | {key})


class ObjectState(NamedTuple):
    node: int  # that the object is an instance of
    shape: ObjectShape
    num_started: int = 0  # properties
    used_bits: int = 0  # bit i is set if named property i has come, or was skipped in an ordered shape
    additional_keys: frozenset[str] = frozenset()  # their JSON text so far; kept only if the shape needs the guard
    child_node: int = NO_NODE  # that the latest property's value is an instance of
    in_additional: bool = False  # whether the latest property is an additional one

    @property
    def unused_named(self) -> list[int]:
        """The indices of the named properties that may still come."""
        return [index for index in range(len(self.shape.named)) if not self.used_bits >> index & 1]

    @property
    def missing_required(self) -> list[int]:
        """The indices of the named properties that must still come."""
        named = enumerate(self.shape.named)
        return [index for index, prop in named if prop.required and not self.used_bits >> index & 1]

    @property
    def may_close(self) -> bool:
        return self.num_started >= self.shape.min_properties and not self.missing_required

    def next_keys(self) -> Iterator[tuple["ObjectState", Regex]]:
        """For each property that may come next, the state at its start and the regex for its key."""
        shape = self.shape
        if shape.max_properties is not None and self.num_started >= shape.max_properties:
            return
        num_started = self.num_started + 1
        keys = self.additional_keys
        for index, prop in enumerate(shape.named):
            if self.used_bits >> index & 1:
                continue
            # In an ordered shape, a property uses up all those before it.
            used_bits = (1 << (index + 1)) - 1 if shape.is_ordered else self.used_bits | 1 << index
            yield ObjectState(self.node, shape, num_started, used_bits, keys, prop.node), prop.key
            if prop.required and shape.is_ordered:  # nothing that comes after it may skip it
                if shape.additional_last:
                    return
                break

        used_bits = (1 << len(shape.named)) - 1 if shape.additional_last else self.used_bits
        for prop in shape.additional:
            new_keys = intersection(prop.key, complement(union(*map(literal, sorted(keys)))))
            yield ObjectState(self.node, shape, num_started, used_bits, keys, prop.node, in_additional=True), new_keys

    def after_key(self, key_text: str) -> "ObjectState":
        """The state once the latest property's key has ended."""
        if self.in_additional and self.shape.guarded_keyword:
            return self._replace(additional_keys=self.additional_keys | {key_text})
        return self


ContainerState = ArrayState | ObjectState


def open_container(node: int, shape: ArrayShape | ObjectShape) -> ContainerState:
    """The state just after the opening bracket."""
    if isinstance(shape, ArrayShape):
        return ArrayState(node, shape, contains_counts=(0,) * len(shape.contains_bounds))
    return ObjectState(node, shape)
