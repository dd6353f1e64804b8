"""Prepares shapes for decoding: finds their shortest instances, and removes every branch that has none, since a reply
that entered one could never end."""

import dataclasses
import heapq
from collections.abc import Hashable

from surefoot.structured.guard.completion import Closer
from surefoot.structured.guard.containers import identity
from surefoot.structured.json_schema.shapes import ArrayShape, Entry, Scalar, Shape, Shapes


def settle(shapes: Shapes) -> None:
    holders: list[set[int]] = [set() for _ in shapes.of_value]
    wanted = [1] * len(holders)
    for value, own in enumerate(shapes.of_value):
        for shape in own:
            for inner in shape.inner_values:
                holders[inner].add(value)
                if isinstance(shape, ArrayShape) and shape.unique:
                    wanted[inner] = max(wanted[inner], shape.least, sum(least for least, _ in shape.quotas))

    # Inner values have higher numbers, so without recursion each is visited once.
    shapes.samples = [()] * len(holders)
    instances: list[list[str | None]] = [[] for _ in holders]
    queue = list(range(1 - len(holders), 1))
    waiting = set(range(len(holders)))
    closer = Closer(shapes)
    while queue:
        waiting.remove(value := -heapq.heappop(queue))
        instances[value] = list(map(closer.instance, shapes.of_value[value]))
        samples = tuple(sorted(filter(None, instances[value]), key=len)[:1])
        if shapes.samples[value] and wanted[value] > 1:  # the search for more starts from the first
            samples = _distinct(closer, value, wanted[value])
        if _worth(samples) > _worth(shapes.samples[value]):
            shapes.samples[value] = samples
            closer.forget()
            for holder in (holders[value] | {value} if wanted[value] > 1 else holders[value]) - waiting:
                waiting.add(holder)
                heapq.heappush(queue, -holder)

    for own, found in zip(shapes.of_value, instances, strict=True):
        own[:] = [_pruned(shape, shapes) for shape, instance in zip(own, found, strict=True) if instance]
    shapes.watched = _watched(shapes, holders)


def _worth(samples: tuple[str, ...]) -> tuple[int, int]:
    return len(samples), -sum(map(len, samples))


def _distinct(closer: Closer, value: int, count: int) -> tuple[str, ...]:
    found: dict[Hashable, str] = {}
    for instance in closer.endings(closer.reader.start(value)):
        found.setdefault(identity(instance), instance)
        if len(found) == count:
            break
    return tuple(found.values())


def _pruned(shape: Shape, shapes: Shapes) -> Shape:
    if isinstance(shape, Scalar):
        return shape
    if isinstance(shape, ArrayShape):
        slots = tuple(tuple(item for item in slot if shapes.samples[item.value]) for slot in shape.slots)
        limits = [at for at, slot in enumerate(slots) if not slot] + ([] if shape.most is None else [shape.most])
        return dataclasses.replace(shape, slots=slots, most=min(limits, default=None))

    def possible(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
        return tuple(entry for entry in entries if shapes.samples[entry.value] and entry.key.shortest)

    return dataclasses.replace(shape, named=possible(shape.named), others=possible(shape.others))


def _watched(shapes: Shapes, holders: list[set[int]]) -> frozenset[int]:
    """A guarded number is watched through its container. So is a value with rival shapes around anything guarded:
    the grammar may go on with a shape that the guard has ruled out."""
    guarded = {value for value, own in enumerate(shapes.of_value) if any(shape.guarded for shape in own)}
    numbers = [v for v in guarded if any(isinstance(s, Scalar) and s.multiples for s in shapes.of_value[v])]
    around, queue = set(guarded), list(guarded)
    for value in queue:  # grows as it goes
        queue += holders[value] - around
        around |= holders[value]
    kinds = {value: [type(s) for s in shapes.of_value[value] if not isinstance(s, Scalar)] for value in around}
    rivals = {value for value in around if len(set(kinds[value])) < len(kinds[value])}
    return frozenset(guarded.union(rivals, *(holders[value] for value in numbers)))
