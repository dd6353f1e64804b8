"""Finds where each schema's value starts in a reply to a structural tag, so that its guard can run there.

The text around the values is described by a regex over bytes, in which each value is one further character. The regex
may admit more than the tag does. If it still leaves no doubt about where a value starts, then neither does the tag.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from surefoot.structured.backends.interface import Rules
from surefoot.structured.json_schema.shapes import ROOT_NODE, ScalarShape, ShapeGraph
from surefoot.structured.regex.regex import (
    EPSILON,
    Regex,
    char_class,
    complement,
    concat,
    intersection,
    literal,
    optional,
    repeat,
    union,
)

VALUE_START_BYTES = b'{["-0123456789tfn'
NUMBER_BYTES = b"-+.0123456789eE"
_MAX_STATES = 10_000
_FIRST_VALUE_CHAR = 256
_ANY_BYTE = char_class([(0, 255)])
_ANY_BYTES = repeat(_ANY_BYTE)


class LayoutState(NamedTuple):
    """A position outside any value."""

    steps: dict[int, int]  # the next state, by byte
    schema_idx: int | None  # the schema whose value may start here
    after_value: int  # the state after that value


class TagLayout(NamedTuple):
    states: list[LayoutState]  # a reply starts in the first
    shapes: list[ShapeGraph | None]  # for each schema that needs the guard


def find_layout(tag_format: Any, schemas: list[tuple[Rules, ShapeGraph]]) -> TagLayout | None:
    """Returns None if a text could leave doubt about where a value starts or ends, or about which schema it has.

    `tag_format` is one that xgrammar has accepted, with the `Rules` of `schemas` in it.
    """
    regex = _OutlineWriter([rules for rules, _ in schemas]).outline(tag_format)
    transitions = _live_transitions(regex)
    if transitions is None:
        return None
    states = []
    for steps in transitions:
        values = [char for char in steps if char >= _FIRST_VALUE_CHAR]
        if not values:
            states.append(LayoutState(steps, None, 0))
            continue
        if len(values) > 1 or not steps.keys().isdisjoint(VALUE_START_BYTES):
            return None
        schema_idx = values[0] - _FIRST_VALUE_CHAR
        after_value = steps[values[0]]
        may_be_number = any(isinstance(shape, ScalarShape) for shape in schemas[schema_idx][1].nodes[ROOT_NODE])
        if may_be_number and any(
            char >= _FIRST_VALUE_CHAR or char in NUMBER_BYTES for char in transitions[after_value]
        ):
            return None
        states.append(LayoutState(steps, schema_idx, after_value))
    return TagLayout(states, [shapes if shapes.guarded_nodes else None for _, shapes in schemas])


def _live_transitions(start: Regex) -> list[dict[int, int]] | None:
    """For each state of the regex's automaton, its transitions that can lead to a match. None if there are too many."""
    states = [start]
    index_of = {start: 0}
    sources = defaultdict(list)
    for state in states:  # the list grows during the loop
        for target in state.transitions:
            sources[target].append(state)
            if target not in index_of:
                index_of[target] = len(states)
                states.append(target)
        if len(states) > _MAX_STATES:
            return None
    stack = [state for state in states if state.is_nullable]
    live = set(stack)
    while stack:
        found = set(sources[stack.pop()]) - live
        live |= found
        stack += found
    return [
        {
            char: index_of[target]
            for target, ranges in state.transitions.items()
            if target in live
            for low, high in ranges
            for char in range(low, high + 1)
        }
        for state in states
    ]


def _text(text: str) -> Regex:
    return literal(text.encode().decode("latin-1"))


def _text_without(texts: Iterable[str]) -> Regex:
    excluded = union(*(_text(text) for text in texts if text))
    return intersection(_ANY_BYTES, complement(concat(_ANY_BYTES, excluded, _ANY_BYTES)))


def _text_up_to(trigger: str, triggers: list[str]) -> Regex:
    """The texts that end with `trigger`, and have no trigger before that."""
    return intersection(concat(_text_without(triggers), _ANY_BYTE), concat(_ANY_BYTES, _text(trigger)))


class _OutlineWriter:
    def __init__(self, schemas: list[Rules]) -> None:
        self._values = {id(rules): literal(chr(_FIRST_VALUE_CHAR + index)) for index, rules in enumerate(schemas)}

    def outline(self, node: Any) -> Regex:
        """A regex for at least the texts that a format admits."""
        if not isinstance(node, dict):
            return self._values.get(id(node), _ANY_BYTES)
        match node.get("type", "tag" if "begin" in node else None):
            case "const_string":
                return _text(node["value"])
            case "token" if isinstance(node["token"], str):
                return _text(node["token"])
            case "any_text":
                return _text_without(node.get("excludes", ()))
            case "sequence":
                return concat(*map(self.outline, node["elements"]))
            case "or":
                return union(*map(self.outline, node["elements"]))
            case "optional":
                return optional(self.outline(node["content"]))
            case "star" | "plus" | "repeat":
                return repeat(self.outline(node["content"]), 1 if node["type"] == "plus" else 0)
            case "tag":
                return concat(self._marker(node["begin"]), self._after_begin(node))
            case "tags_with_separator":
                tag = union(*map(self.outline, node["tags"]))
                tags = concat(tag, repeat(concat(_text(node["separator"]), tag)))
                return tags if node.get("at_least_one") else optional(tags)
            case "triggered_tags":
                return self._triggered_tags(node)
            case "dispatch":
                return self._dispatch([(trigger, self.outline(content)) for trigger, content in node["rules"]], node)
        # Nothing is known of this format: any of the values that it holds may stand anywhere in it.
        return repeat(union(_ANY_BYTE, *self._values_in(node)))

    def _values_in(self, node: Any) -> list[Regex]:
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            return [value for child in children for value in self._values_in(child)]
        return [self._values[id(node)]] if id(node) in self._values else []

    def _marker(self, marker: Any) -> Regex:
        """A tag's `begin` or `end`."""
        if isinstance(marker, list):
            return union(*map(_text, marker))
        return _text(marker) if isinstance(marker, str) else self.outline({**marker, "type": "token"})

    def _after_begin(self, tag: dict[str, Any]) -> Regex:
        content = tag["content"]
        end = tag["end"]
        if isinstance(content, dict) and content.get("type") == "any_text" and not isinstance(end, dict):
            return concat(_text_without([end] if isinstance(end, str) else end), self._marker(end))
        return concat(self.outline(content), self._marker(end))

    def _triggered_tags(self, node: dict[str, Any]) -> Regex:
        rules = []
        for trigger in node["triggers"]:
            tags = [tag for tag in node["tags"] if tag["begin"].startswith(trigger)]
            rests = (concat(_text(tag["begin"].removeprefix(trigger)), self._after_begin(tag)) for tag in tags)
            rules.append((trigger, union(*rests)))
        loop = not node.get("stop_after_first")
        if not node.get("at_least_one"):
            return self._dispatch(rules, {"loop": loop})
        first = union(*map(self.outline, node["tags"]))
        return concat(first, self._dispatch(rules, {}) if loop else EPSILON)

    def _dispatch(self, rules: list[tuple[str, Regex]], options: dict[str, Any]) -> Regex:
        """Free text in which each trigger is followed by its own regex."""
        triggers = [trigger for trigger, _ in rules]
        call = union(*(concat(_text_up_to(trigger, triggers), rest) for trigger, rest in rules))
        if options.get("loop", True):
            return concat(repeat(call), _text_without(triggers))
        return union(call, _text_without(triggers))
