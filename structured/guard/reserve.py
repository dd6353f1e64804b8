"""An upper bound, in bytes, on the completion that any one token can leave. A budget above it cannot change a mask.

The bound is read off the shapes, with no search. Where none is known it is infinite, and every mask is checked.
"""

import functools

from surefoot.structured.guard.completion import CompletionFinder
from surefoot.structured.guard.containers import NO_NODE, ArrayState, ContainerState, ObjectState
from surefoot.structured.guard.keys import AdditionalKeys, KeyTable, indices
from surefoot.structured.guard.lexeme_bounds import MAX_CHAR_BYTES, longest_ending, num_bytes
from surefoot.structured.guard.matches import is_free_text
from surefoot.structured.guard.state import StackLevel
from surefoot.structured.json_schema.shapes import ArrayShape, ObjectShape, ScalarShape, ShapeGraph
from surefoot.structured.work_limit import checkpoint

_NEW_KEY_CHARS = 6  # free text of this length has more values than a reply has keys
_PUNCTUATION = len(",:")


class Reserve:
    def __init__(self, graph: ShapeGraph, finder: CompletionFinder, max_brackets: int, max_value_bytes: int) -> None:
        """One token opens at most `max_brackets` containers, and ends a key or an item within `max_value_bytes`."""
        self._graph = graph
        self._finder = finder
        self._max_brackets = max_brackets
        self._max_value_bytes = max_value_bytes
        # These have a few entries for each node or shape of the graph.
        self._in_value = functools.cache(self._compute_in_value)
        self._in_children = functools.cache(self._compute_in_children)
        self._longest_instance = functools.cache(self._compute_longest_instance)
        self._member_bytes = functools.cache(self._compute_member_bytes)

    def after_any_token(self, top: StackLevel) -> float:
        """The bound for any state with this level on top. It is kept on the level, so each is worked out once."""
        if top.reserve is not None:
            return top.reserve[1]
        unknown = []
        level: StackLevel | None = top
        while level is not None and level.reserve is None:
            unknown.append(level)
            level = level.parent
        closing, total = (level and level.reserve) or (0.0, 0.0)
        for level in reversed(unknown):
            closing += max(self._closing(container, self._max_brackets) for container in level.containers)
            inside = max(self._inside(container, self._max_brackets) for container in level.containers)
            total = max(total, closing + inside + MAX_CHAR_BYTES)  # the token may end inside a character
            level.reserve = closing, total
        return total

    def _closing(self, container: ContainerState, depth: int) -> float:
        """For closing the container from the end of a value, now or after any more values."""
        if isinstance(container, ObjectState):
            return self._closing_object(container)
        shape = container.shape
        num_items = max(0, shape.min_items - container.num_started)
        if shape.contains_bounds:
            num_items += len(shape.positions) + sum(minimum for minimum, _ in shape.contains_bounds)
        closing = 1 + (num_items * (1 + self._longest_instance(shape)) if num_items else 0)
        if shape.unique_items:
            # An item differs from all earlier ones once it is longer, and may have begun a longer value by then.
            longest_item = container.longest_item + self._max_value_bytes
            closing += MAX_CHAR_BYTES * longest_item + self._in_children(shape, depth)
        return closing

    def _closing_object(self, container: ObjectState) -> float:
        keys = container.keys
        member_bytes = self._member_bytes(keys)
        closing = 1 + sum([member_bytes[index] for index in indices(container.missing_bits)])
        num_members = keys.shape.min_properties - container.num_started
        if num_members > 0:
            longest = max(member_bytes, default=0)
            for each in keys.additional:
                value = num_bytes(self._graph.instances[each.node][0])
                longest = max(longest, self._new_key(container, each, 1 + num_members) + _PUNCTUATION + value)
            closing += num_members * longest
        return closing

    def _inside(self, container: ContainerState, depth: int) -> float:
        """For ending any member or item of the container, in which up to `depth` brackets are open."""
        if isinstance(container, ArrayState):
            return self._in_children(container.shape, depth)
        key = max([self._new_key(container, each, 1) for each in container.keys.additional], default=0)
        return key + self._in_children(container.keys.shape, depth)

    def _new_key(self, container: ObjectState, keys: AdditionalKeys, count: int) -> float:
        """For ending an additional key, if it is the last of `count` that differ from all earlier ones."""
        ending = 1 + longest_ending(keys.rest)
        if is_free_text(keys.rest):
            return ending + _NEW_KEY_CHARS
        longest_taken = max(map(len, keys.excluded | container.additional_keys), default=0) + self._max_value_bytes
        return MAX_CHAR_BYTES * (longest_taken + count * (1 + ending))

    def _compute_in_children(self, shape: ArrayShape | ObjectShape, depth: int) -> float:
        if isinstance(shape, ArrayShape):
            return max((self._in_value(node, depth) for node in shape.child_nodes), default=0)
        keys = self._finder.parser.key_table(shape)
        named = zip(keys.texts, shape.named, strict=True)
        bounds = [num_bytes(key) + self._in_value(prop.node, depth) for key, prop in named]
        bounds += (self._in_value(prop.node, depth) for prop in shape.additional)
        return _PUNCTUATION + max(bounds, default=0)

    def _compute_in_value(self, node: int, depth: int) -> float:
        """For ending an instance of the node that is due, or in which up to `depth` brackets are open."""
        checkpoint()
        bound = max(map(num_bytes, self._graph.instances[node][:1]), default=0)
        for shape in self._graph.nodes[node]:
            if isinstance(shape, ScalarShape):
                multiples = shape.multiples
                longest_multiple = 0 if multiples is None else len("-.") + multiples.max_digits + multiples.max_places
                bound = max(bound, longest_ending(shape.regex), longest_multiple)
            elif depth > 0:
                container = self._finder.parser.open_container(NO_NODE, shape)
                bound = max(bound, self._closing(container, depth - 1) + self._inside(container, depth - 1))
        return bound

    def _compute_longest_instance(self, shape: ArrayShape) -> float:
        return max((num_bytes(text) for node in shape.child_nodes for text in self._graph.instances[node]), default=0)

    def _compute_member_bytes(self, keys: KeyTable) -> list[float]:
        """For each named key, the bytes of its shortest member with a comma."""
        members = self._finder.closer.members(keys)
        return [1 + num_bytes(members[index]) for index in range(len(keys.texts))]
