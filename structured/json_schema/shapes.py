"""The shape graph: what is left of a schema once its logic is resolved. The grammar and the guard both read it.

A node of the graph stands for a set of JSON values, and is identified by its index. It has a list of shapes, which are
alternatives. The shape of an array or an object refers to other nodes for its contents, so the graph may have cycles.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.structured.quotes.annotation import QUOTE_KEYWORD
from surefoot.structured.regex.multiples import Multiples
from surefoot.structured.regex.regex import Regex

ROOT_NODE = 0
"""The node for the whole reply."""


@dataclass(frozen=True)
class QuoteRule:
    """What a quote must meet, besides being a span of the source."""

    pattern: Regex | None  # for its contents, before JSON escaping
    min_length: int
    max_length: int | None
    pointer: str = field(compare=False)  # of its schema


@dataclass(frozen=True)
class ScalarShape:
    regex: Regex  # for its JSON text, quotes included
    multiples: Multiples | None = None
    has_pattern: bool = field(default=False, compare=False)  # whether more than a length limits a string's contents
    quote: QuoteRule | None = None

    @property
    def child_nodes(self) -> list[int]:
        return []

    @property
    def guarded_keyword(self) -> str | None:
        """A keyword that the shape's grammar rule does not enforce, so that the guard must. Every shape has this."""
        if self.quote is not None:
            return QUOTE_KEYWORD
        return "multipleOf" if self.multiples else None


class ItemOption(NamedTuple):
    """One thing that a position of an array may hold."""

    node: int
    contains_hits: tuple[int, ...]  # for each of the array's `contains_bounds`, 1 if this item counts towards it


@dataclass(frozen=True, eq=False)
class ArrayShape:
    positions: tuple[tuple[ItemOption, ...], ...]  # the options at each index; the last entry serves all later indices
    min_items: int
    max_items: int | None
    contains_bounds: tuple[tuple[int, int | None], ...]  # the minimum and maximum count of each `contains`
    unique_items: bool

    def options_at(self, index: int) -> tuple[ItemOption, ...]:
        if self.max_items is not None and index >= self.max_items:
            return ()
        return self.positions[min(index, len(self.positions) - 1)]

    @property
    def child_nodes(self) -> list[int]:
        return [option.node for options in self.positions for option in options]

    @property
    def guarded_keyword(self) -> str | None:
        if self.unique_items:
            return "uniqueItems"
        return "contains" if self.contains_bounds else None


class PropertyShape(NamedTuple):
    key: Regex  # for its JSON text, quotes included
    node: int
    required: bool = False


@dataclass(frozen=True, eq=False)
class ObjectShape:
    named: tuple[PropertyShape, ...]  # each is for one key
    additional: tuple[PropertyShape, ...]  # each is for any number of keys
    min_properties: int
    max_properties: int | None
    is_ordered: bool  # whether the named properties must keep their order
    additional_last: bool  # whether additional properties must follow all named ones

    @property
    def child_nodes(self) -> list[int]:
        return [prop.node for prop in (*self.named, *self.additional)]

    @property
    def guarded_keyword(self) -> str | None:
        num_required = sum(prop.required for prop in self.named)
        if self.min_properties > max(1, num_required):
            return "minProperties"
        if self.max_properties is not None and (self.additional or self.max_properties < len(self.named)):
            return "maxProperties"
        return None if self.is_ordered else "key_order"


Shape = ScalarShape | ArrayShape | ObjectShape


@dataclass
class ShapeGraph:
    """`ShapeBuilder` fills in `nodes`, and `prune` the other fields."""

    nodes: list[list[Shape]]
    instances: list[tuple[str, ...]] = field(default_factory=list)
    """Distinct instances of each node as JSON text, a shortest one first. There is one, or as many as an array of
    unique items needs, or none if the node is unsatisfiable."""
    guarded_nodes: frozenset[int] = frozenset()
    """The nodes inside which the grammar admits too much, so that the guard must check every mask."""
    quote_nodes: frozenset[int] = frozenset()
    """The nodes for which the grammar admits any string in place of a quote."""
    lacks_structure: bool = False
    """Whether the grammar admits containers or members that are not here, as a source has no span for them."""
