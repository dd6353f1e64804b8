"""The types that a tool's schema allows for each argument. They say how to read a value that has no quotes."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from surefoot.structured.json_schema.shapes import ROOT_NODE, ArrayShape, ObjectShape, ShapeGraph
from surefoot.structured.regex.regex import NOTHING, Regex

_FIRST_CHARS = {"string": '"', "integer": "-0123456789", "boolean": "tf", "null": "n"}


class ValueType(NamedTuple):
    """What one argument may be."""

    types: frozenset[str]  # of string, integer, number (with a fraction), boolean, null, array and object
    listed_strings: frozenset[str] = frozenset()  # those of an enum, if other types are allowed too


ANY_TYPE = ValueType(frozenset([*_FIRST_CHARS, "number", "array", "object"]))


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
    for shape in (shape for node in nodes for shape in graph.nodes[node]):
        if isinstance(shape, ObjectShape):
            types.add("object")
        elif isinstance(shape, ArrayShape):
            types.add("array")
        else:
            for name, chars in _FIRST_CHARS.items():
                if any(shape.regex.derivative(char) is not NOTHING for char in chars):
                    types.add(name)
            if any(part.derivative('"') is NOTHING and _has_point(part) for part in shape.regex.alternatives):
                types.add("number")
            literals = (part.args[0] for part in shape.regex.alternatives if part.kind == "literal")
            strings.update(json.loads(text) for text in literals if text.startswith('"'))
    return ValueType(frozenset(types), frozenset(strings if len(types) > 1 else ()))


def _has_point(regex: Regex) -> bool:
    """Whether a decimal point is among the regex's characters."""
    if regex.kind == "literal":
        return "." in regex.args[0]
    return regex.matches(".") if regex.kind == "char_class" else any(map(_has_point, regex.parts))
