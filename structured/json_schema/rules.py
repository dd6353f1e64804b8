"""Writes the shape graph as a context-free grammar, in the form that every backend takes.

The grammar admits all that the shapes do. It admits more only where a shape has a `guarded_keyword`.
"""

import functools

from surefoot.structured.backends.interface import ROOT, Rules
from surefoot.structured.json_schema.document import SchemaDocument
from surefoot.structured.json_schema.shapes import (
    ROOT_NODE,
    ArrayShape,
    ObjectShape,
    PropertyShape,
    ScalarShape,
    Shape,
    ShapeGraph,
)
from surefoot.structured.regex.json_text import whitespace
from surefoot.structured.regex.regex import EPSILON, NOTHING, Regex, concat, literal, optional, repeat, rule_ref, union


def grammar_rules(document: SchemaDocument, graph: ShapeGraph, max_whitespace: int) -> Rules:
    writer = _RuleWriter(graph, max_whitespace)
    return Rules(writer.rules, writer.terminals, has_patterns=document.may_use("pattern", "patternProperties"))


class _RuleWriter:
    """Writes `rules` and `terminals` on construction, for the nodes that the root reaches."""

    def __init__(self, graph: ShapeGraph, max_whitespace: int) -> None:
        self.rules: dict[str, Regex] = {}
        self.terminals: dict[str, Regex] = {}
        self._graph = graph
        self._whitespace = whitespace(max_whitespace)
        self._terminal_refs: dict[Regex, Regex] = {}
        self._punctuation = functools.cache(self._make_punctuation)
        self._rule_names = {ROOT_NODE: ROOT}
        self._reached_nodes = [ROOT_NODE]
        for node in self._reached_nodes:  # the list grows during the loop
            self.rules[self._rule_names[node]] = union(*map(self._shape, graph.nodes[node]))

    def _node(self, node: int) -> Regex:
        """A reference to the node's rule, or to a terminal if the node is a single scalar."""
        shapes = self._graph.nodes[node]
        if len(shapes) == 1 and isinstance(shapes[0], ScalarShape):
            return self._terminal(shapes[0].regex)
        if node not in self._rule_names:
            self._rule_names[node] = f"value_{node}"
            self._reached_nodes.append(node)
        return rule_ref(self._rule_names[node])

    def _terminal(self, regex: Regex) -> Regex:
        """A reference to the terminal for this regex."""
        if regex not in self._terminal_refs:
            name = f"T{len(self.terminals)}"
            self.terminals[name] = regex
            self._terminal_refs[regex] = rule_ref(name)
        return self._terminal_refs[regex]

    def _helper_rule(self, body: Regex) -> Regex:
        """A reference to a new rule, so that `body` is written once however often it is used."""
        if body is EPSILON or body is NOTHING or body.kind == "rule_ref":
            return body
        name = f"part_{len(self.rules)}"
        self.rules[name] = body
        return rule_ref(name)

    def _make_punctuation(self, char: str) -> Regex:
        """A terminal for `char` with the whitespace beside it, so that each run is in one lexeme and stays bounded."""
        before = EPSILON if char in "[{" else self._whitespace
        after = EPSILON if char in "]}" else self._whitespace
        return self._terminal(concat(before, literal(char), after))

    def _shape(self, shape: Shape) -> Regex:
        if isinstance(shape, ScalarShape):
            return self._terminal(shape.regex)
        return self._array(shape) if isinstance(shape, ArrayShape) else self._object(shape)

    def _bracketed(self, opener: str, contents: Regex, closer: str, may_be_empty: bool) -> Regex:
        non_empty = NOTHING if contents is NOTHING else concat(contents, self._punctuation(closer))
        start = self._punctuation(opener)
        empty = self._terminal(literal(closer)) if may_be_empty else NOTHING  # the opener has taken the whitespace
        return concat(start, union(non_empty, empty))

    def _array(self, shape: ArrayShape) -> Regex:
        def item(index: int) -> Regex:
            return union(*(self._node(option.node) for option in shape.options_at(index)))

        comma = self._punctuation(",")
        # The leading items are written out one by one, and all later ones as a repeat. The first has no comma.
        num_leading = max(1, len(shape.positions) - 1)
        min_repeats = max(0, shape.min_items - num_leading)
        max_repeats = None if shape.max_items is None else max(0, shape.max_items - num_leading)
        rest = repeat(concat(comma, item(num_leading)), min_repeats, max_repeats)
        for index in reversed(range(1, num_leading)):
            early_end = EPSILON if index >= shape.min_items else NOTHING
            rest = self._helper_rule(union(concat(comma, item(index), rest), early_end))
        return self._bracketed("[", concat(item(0), rest), "]", may_be_empty=shape.min_items == 0)

    def _object(self, shape: ObjectShape) -> Regex:
        def member(prop: PropertyShape) -> Regex:
            return concat(self._terminal(prop.key), self._punctuation(":"), self._node(prop.node))

        comma = self._punctuation(",")
        # Free members may come in any order and any number of times. If named ones are free, the guard counts them.
        ordered = shape.named if shape.is_ordered else ()
        free = shape.additional if shape.is_ordered else (*shape.named, *shape.additional)
        free_member = self._helper_rule(union(*map(member, free)))
        free_members = repeat(concat(comma, free_member))

        # The grammar is built from the last member back. `as_first` is the members from here on if none has come yet,
        # and `as_later` is the same with a leading comma, for when one has.
        if shape.additional_last:
            between = EPSILON
            as_first = concat(free_member, free_members)
            as_later = free_members
        else:
            between = self._helper_rule(free_members)
            as_first = NOTHING
            as_later = EPSILON
        for prop in reversed(ordered):
            this = concat(member(prop), between)
            rest = self._helper_rule(as_later)
            as_first = union(concat(this, rest), NOTHING if prop.required else as_first)
            as_later = concat(concat(comma, this) if prop.required else optional(concat(comma, this)), rest)
        if not shape.additional_last:
            as_first = union(as_first, concat(free_member, between, as_later))

        may_be_empty = shape.min_properties == 0 and not any(prop.required for prop in shape.named)
        return self._bracketed("{", as_first, "}", may_be_empty)
