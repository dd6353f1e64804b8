"""Finds a shortest instance of each node of the shape graph, and removes every shape that has none.

A reply that entered such a shape could never be finished. The search is the guard's own, for a shortest completion.
"""

import dataclasses
import heapq
from collections.abc import Hashable

from surefoot.structured.guard.completion import CompletionFinder
from surefoot.structured.guard.containers import equality_key
from surefoot.structured.json_schema.shapes import ArrayShape, PropertyShape, ScalarShape, Shape, ShapeGraph


def prune(graph: ShapeGraph) -> None:
    """Removes the shapes that have no instance, in place, and fills in the graph's other fields."""
    parents: list[set[int]] = [set() for _ in graph.nodes]
    for node, shapes in enumerate(graph.nodes):
        for shape in shapes:
            for child in shape.child_nodes:
                parents[child].add(node)

    satisfiable = _find_instances(graph, parents)
    graph.nodes = [[_without_dead_ends(shape, graph) for shape in shapes] for shapes in satisfiable]
    graph.guarded_nodes = _find_guarded_nodes(graph, parents)
    graph.quote_nodes = frozenset(
        node
        for node, shapes in enumerate(graph.nodes)
        if any(isinstance(shape, ScalarShape) and shape.quote for shape in shapes)
    )


def _find_instances(graph: ShapeGraph, parents: list[set[int]]) -> list[list[Shape]]:
    """Fills in `graph.instances`, and returns each node's shapes that have an instance.

    It iterates to a fixed point: whenever a node's instances improve, its parents are visited again. The highest node
    goes first, as children are numbered after their parents. So a schema with no recursion takes one visit for each.
    """
    num_nodes = len(graph.nodes)
    num_needed = _num_instances_needed(graph)
    graph.instances = [()] * num_nodes
    satisfiable: list[list[Shape]] = [[] for _ in graph.nodes]
    finder = CompletionFinder(graph)
    queued = set(range(num_nodes))
    heap = sorted(-node for node in queued)
    while heap:
        node = -heapq.heappop(heap)
        queued.remove(node)
        shortest = [finder.shortest_instance(shape) for shape in graph.nodes[node]]
        satisfiable[node] = [shape for shape, text in zip(graph.nodes[node], shortest, strict=True) if text]

        # The search for several instances starts from a first one, so such a node is visited again once it has that.
        needs_several = num_needed[node] > 1
        if needs_several and graph.instances[node]:
            instances = _distinct_instances(finder, node, num_needed[node])
        else:
            instances = tuple(sorted(filter(None, shortest), key=len)[:1])

        if _quality(instances) > _quality(graph.instances[node]):
            graph.instances[node] = instances
            finder.clear_cache()
            affected = parents[node] | {node} if needs_several else parents[node]
            for other in affected - queued:
                queued.add(other)
                heapq.heappush(heap, -other)
    return satisfiable


def _num_instances_needed(graph: ShapeGraph) -> list[int]:
    """For each node, how many distinct instances it may take to fill an array of unique items."""
    num_needed = [1] * len(graph.nodes)
    for shapes in graph.nodes:
        for shape in shapes:
            if isinstance(shape, ArrayShape) and shape.unique_items:
                num_items = max(shape.min_items, sum(minimum for minimum, _ in shape.contains_bounds))
                for child in shape.child_nodes:
                    num_needed[child] = max(num_needed[child], num_items)
    return num_needed


def _quality(instances: tuple[str, ...]) -> tuple[int, int]:
    """More instances are better, and then shorter ones."""
    return len(instances), -sum(map(len, instances))


def _distinct_instances(finder: CompletionFinder, node: int, count: int) -> tuple[str, ...]:
    """Up to `count` short instances of the node, no two of which `uniqueItems` calls equal."""
    found: dict[Hashable, str] = {}
    for instance in finder.completions(finder.parser.start(node)):
        found.setdefault(equality_key(instance), instance)
        if len(found) == count:
            break
    return tuple(found.values())


def _without_dead_ends(shape: Shape, graph: ShapeGraph) -> Shape:
    """The shape without the items and properties that have no instance."""
    if isinstance(shape, ScalarShape):
        return shape
    if isinstance(shape, ArrayShape):
        positions = tuple(
            tuple(option for option in options if graph.instances[option.node]) for options in shape.positions
        )
        limits = [index for index, options in enumerate(positions) if not options]
        if shape.max_items is not None:
            limits.append(shape.max_items)
        return dataclasses.replace(shape, positions=positions, max_items=min(limits, default=None))

    def satisfiable(properties: tuple[PropertyShape, ...]) -> tuple[PropertyShape, ...]:
        return tuple(prop for prop in properties if graph.instances[prop.node] and prop.key.shortest_match)

    return dataclasses.replace(shape, named=satisfiable(shape.named), additional=satisfiable(shape.additional))


def _find_guarded_nodes(graph: ShapeGraph, parents: list[set[int]]) -> frozenset[int]:
    """The nodes inside which the guard must check every mask. There are three sorts:

    - A node with a shape that the grammar does not fully enforce.
    - The parent of a quote or a number with `multipleOf`, since the guard switches on only at a bracket.
    - An ancestor of the first sort that has several array shapes or several object shapes. The grammar might go on with
      one of them after the guard has ruled it out.
    """
    unenforced = {node for node, shapes in enumerate(graph.nodes) if any(shape.guarded_keyword for shape in shapes)}
    guarded = set(unenforced)
    for node in unenforced:
        if any(isinstance(shape, ScalarShape) and shape.guarded_keyword for shape in graph.nodes[node]):
            guarded |= parents[node]

    reached = set(unenforced)
    queue = list(unenforced)
    for node in queue:  # the list grows during the loop
        queue += parents[node] - reached
        reached |= parents[node]
        container_classes = [type(shape) for shape in graph.nodes[node] if not isinstance(shape, ScalarShape)]
        if len(set(container_classes)) < len(container_classes):
            guarded.add(node)
    return frozenset(guarded)
