"""Writes shapes as a context-free grammar, in terms that every back end shares.

It admits all that the shapes do. It admits more only where a shape is `guarded`.
"""

import functools

from surefoot.structured.backends.interface import ROOT, Rules
from surefoot.structured.json_schema.document import Schema
from surefoot.structured.json_schema.shapes import ArrayShape, Entry, ObjectShape, Scalar, Shapes
from surefoot.structured.regex.json_text import whitespace
from surefoot.structured.regex.regex import EMPTY, NOTHING, Regex, either, name, optional, repeat, seq, text


def json_rules(schema: Schema, shapes: Shapes, max_whitespace: int) -> Rules:
    has_patterns = not schema.mentions.isdisjoint(("pattern", "patternProperties"))
    return _Writer(shapes, max_whitespace).rules._replace(has_patterns=has_patterns)


class _Writer:
    def __init__(self, shapes: Shapes, max_whitespace: int) -> None:
        self.rules = Rules({}, {})
        self._shapes = shapes
        self._terminals: dict[Regex, Regex] = {}
        # Whitespace belongs to the punctuation beside it, so that each run of it is one lexeme's and stays bounded.
        self._space = whitespace(max_whitespace)
        self._mark = functools.cache(self._punctuation)
        self._reached = [0]
        self._names = {0: ROOT}
        for value in self._reached:  # grows as it goes
            alternatives = (
                self._terminal(shape.spelling)
                if isinstance(shape, Scalar)
                else self._array(shape)
                if isinstance(shape, ArrayShape)
                else self._object(shape)
                for shape in shapes.of_value[value]
            )
            self.rules.rules[self._names[value]] = either(*alternatives)

    def _value(self, value: int) -> Regex:
        if isinstance(shape := (own := self._shapes.of_value[value])[0], Scalar) and len(own) == 1:
            return self._terminal(shape.spelling)
        if value not in self._names:
            self._names[value] = f"value_{value}"
            self._reached.append(value)
        return name(self._names[value])

    def _terminal(self, regex: Regex) -> Regex:
        if regex not in self._terminals:
            label = f"T{len(self._terminals)}"
            self.rules.terminals[label], self._terminals[regex] = regex, name(label)
        return self._terminals[regex]

    def _rule(self, body: Regex) -> Regex:
        if body is EMPTY or body is NOTHING or body.op == "name":
            return body
        label = f"part_{len(self.rules.rules)}"
        self.rules.rules[label] = body
        return name(label)

    def _punctuation(self, char: str) -> Regex:
        before, after = (EMPTY if char in "[{" else self._space), (EMPTY if char in "]}" else self._space)
        return self._terminal(seq(before, text(char), after))

    def _enclosed(self, brackets: str, contents: Regex, may_be_empty: bool) -> Regex:
        full = NOTHING if contents is NOTHING else seq(contents, self._mark(brackets[1]))
        return seq(
            self._mark(brackets[0]), either(full, self._terminal(text(brackets[1])) if may_be_empty else NOTHING)
        )

    def _array(self, shape: ArrayShape) -> Regex:
        def item(index: int) -> Regex:
            return either(*(self._value(option.value) for option in shape.slot(index)))

        comma, fixed = self._mark(","), max(1, len(shape.slots) - 1)
        most = None if shape.most is None else max(0, shape.most - fixed)
        rest = repeat(seq(comma, item(fixed)), max(0, shape.least - fixed), most)
        for index in reversed(range(1, fixed)):
            rest = self._rule(either(seq(comma, item(index), rest), EMPTY if index >= shape.least else NOTHING))
        return self._enclosed("[]", seq(item(0), rest), shape.least == 0)

    def _object(self, shape: ObjectShape) -> Regex:
        def member(entry: Entry) -> Regex:
            return seq(self._terminal(entry.key), self._mark(":"), self._value(entry.value))

        comma, in_order = self._mark(","), shape.named if shape.ordered else ()
        other = self._rule(either(*map(member, shape.others if shape.ordered else (*shape.named, *shape.others))))
        run = repeat(seq(comma, other))
        at_end, between = (run, EMPTY) if shape.others_last else (EMPTY, self._rule(run))
        # `first` is the members from here on if none has come yet, and `later` if one has.
        later, first = at_end, seq(other, run) if shape.others_last else NOTHING
        for entry in reversed(in_order):
            own, rest = seq(member(entry), between), self._rule(later)
            first = either(seq(own, rest), NOTHING if entry.required else first)
            later = seq(seq(comma, own) if entry.required else optional(seq(comma, own)), rest)
        if not shape.others_last:
            first = either(first, seq(other, between, later))
        return self._enclosed("{}", first, not shape.least and not any(entry.required for entry in shape.named))
