"""Writes a shortest text that closes one array or object, with the graph's `instances` as its remaining values."""

import functools
import heapq
from collections.abc import Hashable, Iterator
from itertools import count, islice

from surefoot.structured.guard.containers import ArrayState, ContainerState, ObjectState, equality_key
from surefoot.structured.guard.keys import AdditionalKeys, KeyTable, indices
from surefoot.structured.json_schema.shapes import ShapeGraph
from surefoot.structured.work_limit import checkpoint

_CACHED_TEXTS = 512


class ContainerCloser:
    def __init__(self, graph: ShapeGraph) -> None:
        self._instances = graph.instances
        self._cached_text = functools.lru_cache(_CACHED_TEXTS)(self._compute_text)
        # These have at most one entry for each shape of the graph.
        self.members = functools.cache(self._compute_members)
        self._fillers = functools.cache(self._compute_fillers)

    def clear_cache(self) -> None:
        self._cached_text.cache_clear()
        self.members.cache_clear()
        self._fillers.cache_clear()

    def closing_text(self, container: ContainerState) -> str | None:
        """A shortest text from the end of a container's latest value up to and including its closing bracket."""
        is_large = container.seen_items if isinstance(container, ArrayState) else container.additional_keys
        return self._compute_text(container) if is_large else self._cached_text(container)

    def _compute_text(self, container: ContainerState) -> str | None:
        checkpoint()
        if isinstance(container, ArrayState):
            parts = self._remaining_items(container)
            bracket = "]"
        else:
            parts = self._remaining_members(container)
            bracket = "}"
        if parts is None:
            return None
        comma = "," if parts and container.num_started else ""
        return comma + ",".join(parts) + bracket

    def _remaining_items(self, start: ArrayState) -> list[str] | None:
        """The shortest items after which the array may close, by Dijkstra's search over its counts."""
        tiebreak = count()
        visited = set()
        queue: list[tuple[int, int, ArrayState | None, list[str]]] = [(0, next(tiebreak), start, [])]
        while queue:
            checkpoint()
            length, _, array, items = heapq.heappop(queue)
            if array is None or array.may_close:
                return items
            counts = array.num_started, array.contains_counts
            if counts in visited:
                continue
            visited.add(counts)
            next_items = list(array.next_items())
            if array.num_started >= len(array.shape.positions) - 1:
                # From here on the order is free. So the items that a `contains` needs come first, then those that one
                # limits, and then all the padding in one step.
                lacking, limited = _unsettled_counts(array)
                padding = None if lacking else self._padding(array, next_items, limited)
                if padding is not None:
                    padded_length = length + sum(map(len, padding)) + len(padding)
                    heapq.heappush(queue, (padded_length, next(tiebreak), None, items + padding))
                next_items = [each for each in next_items if _adds_to(lacking or limited, array, each)]
            for in_item in next_items:
                item = next(self._unseen((in_item.child_node,), array), None)
                if item is not None:
                    after_item = in_item.after_item(item)
                    heapq.heappush(queue, (length + len(item) + 1, next(tiebreak), after_item, [*items, item]))
        return None

    def _padding(self, array: ArrayState, next_items: list[ArrayState], limited: list[int]) -> list[str] | None:
        """The items that take the array to `min_items`, and add to none of the `limited` counts."""
        shape = array.shape
        if shape.max_items is not None and shape.max_items < shape.min_items:
            return None
        num_needed = shape.min_items - array.num_started
        nodes = tuple(each.child_node for each in next_items if not _adds_to(limited, array, each))
        unseen = self._unseen(nodes, array)
        items = list(islice(unseen, num_needed)) if shape.unique_items else list(islice(unseen, 1)) * num_needed
        return items if len(items) == num_needed else None

    def _unseen(self, nodes: tuple[int, ...], array: ArrayState) -> Iterator[str]:
        """The instances of the nodes that would be no duplicates in the array, shortest first."""
        if not array.shape.unique_items:
            return iter(sorted((text for node in nodes for text in self._instances[node][:1]), key=len))
        seen = array.seen_items
        return (text for key, text in self._fillers(nodes).items() if key not in seen)

    def _compute_fillers(self, nodes: tuple[int, ...]) -> dict[Hashable, str]:
        fillers: dict[Hashable, str] = {}
        for text in sorted((text for node in nodes for text in self._instances[node]), key=len):
            fillers.setdefault(equality_key(text), text)
        return fillers

    def _remaining_members(self, state: ObjectState) -> list[str] | None:
        """The required members that are missing, and then the shortest others until there are `min_properties`."""
        shape = state.keys.shape
        members = self.members(state.keys)
        missing = list(indices(state.missing_bits))
        if not all(index in members for index in missing):
            return None
        # With their places in the order. Additional ones come after all named ones.
        chosen = [(index, members[index]) for index in missing]

        num_optional = shape.min_properties - state.num_started - len(missing)
        if num_optional > 0:
            taken = state.used_bits | state.keys.required_bits
            named = ((index, member) for index, member in members.items() if not taken >> index & 1)
            additional = (self._additional_members(state, keys) for keys in state.keys.additional)
            chosen += islice(heapq.merge(named, *additional, key=lambda option: len(option[1])), num_optional)
            if len(chosen) < len(missing) + num_optional:
                return None
            chosen.sort(key=lambda option: option[0])

        if shape.max_properties is not None and state.num_started + len(chosen) > shape.max_properties:
            return None
        return [member for _, member in chosen]

    def _additional_members(self, state: ObjectState, keys: AdditionalKeys) -> Iterator[tuple[int, str]]:
        for value in self._instances[keys.node][:1]:
            for key in keys.unused('"', keys.rest, state.additional_keys):
                yield len(state.keys.texts), f"{key}:{value}"

    def _compute_members(self, keys: KeyTable) -> dict[int, str]:
        """A shortest `"key":value` for each named key that has one, by its index. The shortest come first."""
        members = [
            (index, f"{key}:{self._instances[prop.node][0]}")
            for index, (key, prop) in enumerate(zip(keys.texts, keys.shape.named, strict=True))
            if key and self._instances[prop.node]
        ]
        return dict(sorted(members, key=lambda member: len(member[1])))


def _unsettled_counts(array: ArrayState) -> tuple[list[int], list[int]]:
    """The indices of the `contains` that are below their minimum, and of those that have a maximum."""
    bounds = list(enumerate(array.shape.contains_bounds))
    lacking = [index for index, (minimum, _) in bounds if array.contains_counts[index] < minimum]
    return lacking, [index for index, (_, maximum) in bounds if maximum is not None]


def _adds_to(counts: list[int], before: ArrayState, after: ArrayState) -> bool:
    return any(after.contains_counts[index] > before.contains_counts[index] for index in counts)
