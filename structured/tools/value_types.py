"""The types that a tool's schema allows for each argument. They say how to read a value that has no quotes."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from surefoot.structured.json_schema.shapes import ROOT_NODE, ArrayShape, ObjectShape, ScalarShape, ShapeGraph
from surefoot.structured.regex.regex import NOTHING

_FIRST_CHARS = {"string": '"', "number": "-0123456789", "boolean": "tf", "null": "n"}


class ValueType(NamedTuple):
    """What one argument may be."""

    types: frozenset[str]  # of string, number, boolean, null, array and object
    # The rest is known only where a value may be a string or something else.
    listed_strings: frozenset[str] = frozenset()  # those of an enum
    scalars: tuple[ScalarShape, ...] | None = None

    def allows_scalar(self, text: str) -> bool:
        """Whether the schema allows this JSON text, which is of one of `types`."""
        return self.scalars is None or any(
            shape.regex.matches(text) and (shape.multiples is None or shape.multiples.accepts(text))
            for shape in self.scalars
        )


ANY_TYPE = ValueType(frozenset([*_FIRST_CHARS, "array", "object"]))


class ArgumentTypes(NamedTuple):
    """What each of a tool's arguments may be."""

    by_key: tuple[tuple[str, ValueType], ...] = ()
    other: ValueType | None = ANY_TYPE  # for a key that the schema does not name; None if it allows none


def argument_types(graph: ShapeGraph) -> ArgumentTypes:
    """Merges the alternatives of the schema's outermost object."""
    nodes_by_key = defaultdict(list)
    other_nodes = []
    for shape in graph.nodes[ROOT_NODE]:
        if isinstance(shape, ObjectShape):
            for prop in shape.named:
                if prop.key.kind == "literal":
                    nodes_by_key[json.loads(prop.key.args[0])].append(prop.node)
            other_nodes += [prop.node for prop in shape.additional]
    by_key = tuple((key, _value_type(graph, nodes)) for key, nodes in nodes_by_key.items())
    return ArgumentTypes(by_key, _value_type(graph, other_nodes) if other_nodes else None)


def _value_type(graph: ShapeGraph, nodes: Iterable[int]) -> ValueType:
    types = set()
    strings: set[str] = set()
    scalars = []
    for shape in (shape for node in nodes for shape in graph.nodes[node]):
        if isinstance(shape, ObjectShape):
            types.add("object")
        elif isinstance(shape, ArrayShape):
            types.add("array")
        else:
            for name, chars in _FIRST_CHARS.items():
                if any(shape.regex.derivative(char) is not NOTHING for char in chars):
                    types.add(name)
            scalars.append(shape)
            literals = (part.args[0] for part in shape.regex.alternatives if part.kind == "literal")
            strings.update(json.loads(text) for text in literals if text.startswith('"'))
    if "string" not in types or len(types) == 1:
        return ValueType(frozenset(types))
    return ValueType(frozenset(types), frozenset(strings), tuple(scalars))
