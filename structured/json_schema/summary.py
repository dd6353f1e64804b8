"""A small summary of the shape graph, from which the JSON lookup drafter predicts a reply's keys and punctuation.

It is used only for drafts and to tell whether a value that repeats itself must end, so it may be approximate.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.structured.json_schema.shapes import ArrayShape, ObjectShape, ScalarShape, Shape, ShapeGraph
from surefoot.structured.regex.regex import Regex

_MAX_LITERALS = 64


class KeySummary(NamedTuple):
    text: bytes  # as JSON, quotes included
    node: int
    required: bool


class NodeSummary(NamedTuple):
    """What the values of one node look like. The defaults stand for a value of which nothing is known."""

    openers: bytes = b""  # how a value that is not in `literals` may start: {, [, " or, for any number, 0
    literals: tuple[bytes, ...] = ()  # the JSON text of enum values, booleans and null
    keys: tuple[KeySummary, ...] = ()
    additional_node: int | None = None  # for the value of a key that is not in `keys`; None if there can be no such key
    items: tuple[int, ...] = ()  # the node at each index of an array; the last entry serves all later indices
    min_items: int = 0
    max_items: int | None = None
    has_pattern: bool = False  # whether the grammar may force text inside a string
    is_quote: bool = False  # whether a string may be a quote
    endless_string_from: int | None = None  # if a string here has no greatest length, the least that it may have


SchemaSummary = Sequence[NodeSummary]
"""Indexed by node, as the shape graph is. Node 0 is the whole reply."""


def summarize(graph: ShapeGraph) -> SchemaSummary:
    return [_summarize_node(shapes) for shapes in graph.nodes]


def _summarize_node(shapes: Sequence[Shape]) -> NodeSummary:
    """Merges a node's alternatives. It takes the keys of all its objects, and the items of its first array."""
    objects = [shape for shape in shapes if isinstance(shape, ObjectShape)]
    arrays = [shape for shape in shapes if isinstance(shape, ArrayShape)]
    scalars = [shape for shape in shapes if isinstance(shape, ScalarShape)]
    scalar_openers, literals = _summarize_scalars(scalars)
    summary = NodeSummary(
        openers=(b"{" if objects else b"") + (b"[" if arrays else b"") + scalar_openers,
        literals=tuple(sorted(literals[:_MAX_LITERALS], reverse=True)),
        keys=_summarize_keys(objects),
        has_pattern=any(scalar.has_pattern for scalar in scalars),
        is_quote=any(scalar.quote for scalar in scalars),
        endless_string_from=max((each.regex.min_length for each in scalars if _is_endless(each.regex)), default=None),
        additional_node=next((prop.node for shape in objects for prop in shape.additional), None),
    )
    if not arrays:
        return summary
    array = arrays[0]
    items = tuple(options[0].node for options in array.positions if options)
    return summary._replace(items=items, min_items=array.min_items, max_items=array.max_items)


def _summarize_scalars(scalars: Sequence[ScalarShape]) -> tuple[bytes, list[bytes]]:
    """Their openers and their literals. A numeral that is only one piece of a range does not count as a literal."""
    openers = b""
    literals = []
    for scalar in scalars:
        for part in scalar.regex.alternatives:
            if part.kind == "literal" and (scalar.regex.is_literal_set or not part.args[0][-1:].isdigit()):
                literals.append(part.args[0].encode(errors="replace"))
                continue
            opener = b'"' if _starts_with_quote(part) else b"0"
            if opener not in openers:
                openers += opener
    return openers, literals


def _summarize_keys(objects: Sequence[ObjectShape]) -> tuple[KeySummary, ...]:
    keys: dict[str, KeySummary] = {}
    for shape in objects:
        for prop in shape.named:
            if prop.key.kind == "literal":
                text = prop.key.args[0]
                required = prop.required and len(objects) == 1
                keys.setdefault(text, KeySummary(text.encode(errors="replace"), prop.node, required))
    return tuple(keys.values())


@functools.lru_cache(4096)
def _is_endless(regex: Regex) -> bool:
    """Whether nothing in the regex's form bounds the length of a match."""
    if regex.kind == "complement" or (regex.kind == "repeat" and regex.args[2] is None):
        return True
    return (all if regex.kind == "intersection" else any)(map(_is_endless, regex.parts))


def _starts_with_quote(regex: Regex) -> bool:
    while regex.parts:
        regex = regex.parts[0]
    return regex.kind == "literal" and regex.args[0].startswith('"')
