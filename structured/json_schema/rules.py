"""Writes the shape graph as a context-free grammar, in the form that every backend takes.

The grammar admits all that the shapes do. It admits more only where a shape has a `guarded_keyword`, which is
left to the guard. Where no guard runs, the rules enforce what `unguarded` has let through.
"""

import functools

from surefoot.structured.backends.interface import ROOT, Rules
from surefoot.structured.constraint import JsonStyle
from surefoot.structured.json_schema.document import SchemaDocument
from surefoot.structured.json_schema.number_automaton import NumberAutomaton, number_automaton
from surefoot.structured.json_schema.shapes import (
    ROOT_NODE,
    ArrayShape,
    ObjectShape,
    PropertyShape,
    ScalarShape,
    Shape,
    ShapeGraph,
)
from surefoot.structured.json_schema.unguarded import ExactNumbers
from surefoot.structured.regex.json_text import json_string, whitespace
from surefoot.structured.regex.patterns import fullmatch_regex
from surefoot.structured.regex.regex import (
    ANY_STRING,
    EPSILON,
    NOTHING,
    Regex,
    concat,
    literal,
    one_of,
    optional,
    repeat,
    rule_ref,
    union,
)


def grammar_rules(
    document: SchemaDocument, graph: ShapeGraph, style: JsonStyle, exact_numbers: ExactNumbers | None = None
) -> Rules:
    """`exact_numbers` is given if no guard will run."""
    writer = _RuleWriter(graph, style, exact_numbers)
    return Rules(writer.rules, writer.terminals, has_patterns=document.may_use("pattern", "patternProperties"))


class _RuleWriter:
    """Writes `rules` and `terminals` on construction, for the nodes that the root reaches."""

    def __init__(self, graph: ShapeGraph, style: JsonStyle, exact_numbers: ExactNumbers | None) -> None:
        self.rules: dict[str, Regex] = {}
        self.terminals: dict[str, Regex] = {}
        self._graph = graph
        self._has_guard = exact_numbers is None
        self._exact_numbers = exact_numbers or {}
        self._has_automata = any(not isinstance(numbers, Regex) for numbers in self._exact_numbers.values())
        self._separators = {",": style.item_separator, ":": style.key_separator}
        self._whitespace = whitespace(style.max_whitespace)
        if style.whitespace_pattern is not None:
            self._whitespace = optional(fullmatch_regex(style.whitespace_pattern))
        self._scalar = functools.cache(self._make_scalar)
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
            return self._scalar(shapes[0])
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
        mark = fullmatch_regex(self._separators[char]) if char in self._separators else literal(char)
        return self._terminal(concat(before, mark, after))

    def _make_scalar(self, shape: ScalarShape) -> Regex:
        if shape.quote is not None:  # the guard enforces all of it, and a library's mask is quickest for any string
            return self._terminal(json_string(ANY_STRING, canonical=True))
        allowed = self._exact_numbers.get(shape, shape.regex)
        if not isinstance(allowed, Regex):
            return self._automaton(allowed)
        if self._has_automata and allowed.derivative('"') is NOTHING:
            # A greedy lexer would give this terminal the digits that an automaton beside it needs one by one.
            automaton = number_automaton(allowed, None)
            if automaton is not None:
                return self._automaton(automaton)
        return self._terminal(allowed)

    def _automaton(self, automaton: NumberAutomaton) -> Regex:
        """Adds a rule for each state, and returns a reference to the first."""
        prefix = f"number_{len(self.rules)}_"
        for index, (is_final, chars_by_target) in automaton.items():
            steps = (
                concat(self._terminal(one_of(chars)), rule_ref(f"{prefix}{target}"))
                for target, chars in chars_by_target.items()
            )
            self.rules[f"{prefix}{index}"] = union(*steps, EPSILON if is_final else NOTHING)
        return rule_ref(f"{prefix}0")

    def _shape(self, shape: Shape) -> Regex:
        if isinstance(shape, ScalarShape):
            return self._scalar(shape)
        if isinstance(shape, ArrayShape):
            return self._array(shape)
        return self._object(shape) if self._has_guard or not shape.guarded_keyword else self._counted_object(shape)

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

    def _member(self, prop: PropertyShape) -> Regex:
        return concat(self._terminal(prop.key), self._punctuation(":"), self._node(prop.node))

    def _object(self, shape: ObjectShape) -> Regex:
        comma = self._punctuation(",")
        # Free members may come in any order and any number of times. If named ones are free, the guard counts them.
        ordered = shape.named if shape.is_ordered else ()
        free = shape.additional if shape.is_ordered else (*shape.named, *shape.additional)
        free_member = self._helper_rule(union(*map(self._member, free)))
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
            this = concat(self._member(prop), between)
            rest = self._helper_rule(as_later)
            as_first = union(concat(this, rest), NOTHING if prop.required else as_first)
            as_later = concat(concat(comma, this) if prop.required else optional(concat(comma, this)), rest)
        if not shape.additional_last:
            as_first = union(as_first, concat(free_member, between, as_later))

        may_be_empty = shape.min_properties == 0 and not any(prop.required for prop in shape.named)
        return self._bracketed("{", as_first, "}", may_be_empty)

    def _counted_object(self, shape: ObjectShape) -> Regex:
        """An object whose rules count its members. The additional ones come last."""
        comma = self._punctuation(",")
        limit = shape.max_properties
        highest = max(1, shape.min_properties) if limit is None else limit + 1  # higher counts are all alike
        counts = [range(1)]  # of the members that may have come before each named one, and after the last
        for prop in shape.named:
            counts.append(range(min(counts[-1][0] + prop.required, highest), min(counts[-1][-1] + 1, highest) + 1))

        additional = self._helper_rule(union(*map(self._member, shape.additional)))

        def last_members(count: int) -> Regex:
            first = EPSILON if count else additional
            count = max(1, count)
            max_left = None if limit is None else limit - count
            return concat(first, repeat(concat(comma, additional), max(0, shape.min_properties - count), max_left))

        # `rest` is the members from here on, by the count so far. It is built from the last member back.
        rest = {count: self._helper_rule(last_members(count)) for count in counts.pop()}
        for prop in reversed(shape.named):
            member = self._member(prop)
            later = rest
            rest = {}
            for count in counts.pop():
                present = concat(comma if count else EPSILON, member, later[min(count + 1, highest)])
                rest[count] = self._helper_rule(union(present, NOTHING if prop.required else later[count]))
        may_be_empty = shape.min_properties == 0 and not any(prop.required for prop in shape.named)
        return self._bracketed("{", rest[0], "}", may_be_empty)
