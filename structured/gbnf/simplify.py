"""Rewrites rules so that their masks are cheap. What they admit never changes.

An Earley parser follows every way to read a text, so an ambiguous rule such as `(word " "?)+` gets slower with each
letter. An automaton has one state however many readings there are. So whatever is regular is made an automaton.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from surefoot.structured.regex.char_ranges import Ranges, merge, subtract
from surefoot.structured.regex.regex import EPSILON, NOTHING, Regex, char_class, concat, repeat, rule_ref, union
from surefoot.structured.rule_analysis import map_parts, nodes_of, reachable_rules

# Limits on a regex that is made by inlining rules, which can otherwise grow exponentially.
_MAX_REGEX_SIZE = 200_000
_MAX_REGEX_DEPTH = 100
# Limits on the repeats that are written out as automata. A backend prepares a mask for every state.
_MAX_AUTOMATON_SIZE = 300
_MAX_AUTOMATON_STATES = 64


def simplify(rules: Mapping[str, Regex], roots: list[str]) -> tuple[dict[str, Regex], Regex | None]:
    """Returns the rules that the roots need, and the first root as one regex if it is regular."""
    with_text = _rules_with_text(rules)
    rules = {name: body if name in with_text else EPSILON for name, body in rules.items()}
    rules = {name: _recursion_to_repeats(rule_ref(name), body) for name, body in rules.items()}
    order = reachable_rules(rules, roots)
    inliner = _Inliner()
    for name in order:
        inliner.add_rule(name, rules[name])
    writer = _AutomatonWriter(inliner)
    rewritten = {name: writer.rewrite(rules[name]) for name in order} | writer.state_rules
    needed = {name: rewritten[name] for name in reachable_rules(rewritten, roots)}
    root = inliner.inline(rule_ref(roots[0]))
    return needed, None if root is None else root.regex


def _rules_with_text(rules: Mapping[str, Regex]) -> set[str]:
    """The rules that admit more than the empty text. xgrammar crashes on some others, such as `a ::= a{0,2}`."""
    users = defaultdict(list)
    stack = []
    for name, body in rules.items():
        for node in nodes_of([body]):
            if node.kind == "rule_ref" and node.args[0] in rules:
                users[node.args[0]].append(name)
            elif not node.parts and node is not EPSILON:
                stack.append(name)
    with_text = set()
    while stack:
        name = stack.pop()
        with_text.add(name)
        stack += users.pop(name, ())
    return with_text


def _recursion_to_repeats(rule: Regex, body: Regex) -> Regex:
    """Turns a rule's references to itself, at either end of its body, into repeats.

    `e ::= e infix e | prefix e | e suffix | atom` admits the same as `operand (infix operand)*`, where `operand` is
    `prefix* atom suffix*`. That holds even if those parts refer to `e` as well.
    """
    if rule not in nodes_of([body]):
        return body
    before_rule, others = _split_end(body, rule, is_last=True)
    infix, prefix = _split_end(before_rule, rule, is_last=False)
    suffix, atom = _split_end(others, rule, is_last=False)
    operand = concat(repeat(prefix), atom, repeat(suffix))
    if infix is EPSILON:
        return repeat(operand, 1)
    return concat(operand, repeat(concat(infix, operand)))


def _split_end(node: Regex, rule: Regex, is_last: bool) -> tuple[Regex, Regex]:
    """Returns `(beside, others)` such that the node is `beside rule | others`, or `rule beside | others`."""
    if node is rule:
        return EPSILON, NOTHING
    if node.kind == "union":
        splits = [_split_end(part, rule, is_last) for part in node.parts]
        return union(*(beside for beside, _ in splits)), union(*(others for _, others in splits))
    if node.kind == "concat":
        beside, others = _split_end(node.parts[-1 if is_last else 0], rule, is_last)
        if is_last:
            return concat(*node.parts[:-1], beside), concat(*node.parts[:-1], others)
        return concat(beside, *node.parts[1:]), concat(others, *node.parts[1:])
    if node.kind == "repeat" and node.args[1:] == (0, 1):
        beside, others = _split_end(node.parts[0], rule, is_last)
        return beside, repeat(others, 0, 1)
    return NOTHING, node


class _Inlined(NamedTuple):
    regex: Regex
    size: int  # as it would be written out
    depth: int


class _Inliner:
    """Replaces references by their rules' bodies, wherever that ends in a regex of a modest size."""

    def __init__(self) -> None:
        self._results: dict[Regex, _Inlined | None] = {}

    def add_rule(self, name: str, body: Regex) -> None:
        """Rules must come after those that they refer to. Any other reference counts as recursive."""
        self._results[rule_ref(name)] = self.inline(body)

    def inline(self, node: Regex) -> _Inlined | None:
        if node not in self._results:
            self._results[node] = self._compute(node)
        return self._results[node]

    def _compute(self, node: Regex) -> _Inlined | None:
        if node.kind == "rule_ref":
            return None
        if not node.parts:
            return _Inlined(node, len(node.args[0] if node.kind == "literal" else node.args), 0)
        parts = {}
        for part in node.parts:
            inlined = self.inline(part)
            if inlined is None:
                return None
            parts[part] = inlined
        size = 1 + sum(parts[part].size for part in node.parts)
        depth = 1 + max(part.depth for part in parts.values())
        if size > _MAX_REGEX_SIZE or depth > _MAX_REGEX_DEPTH:
            return None
        return _Inlined(map_parts(node, lambda part: parts[part].regex), size, depth)


class _AutomatonWriter:
    """Writes the costly repeats out as automata, for a grammar that is not regular as a whole."""

    def __init__(self, inliner: _Inliner) -> None:
        self.state_rules: dict[str, Regex] = {}
        self._inliner = inliner
        self._automata: dict[Regex, Regex | None] = {}
        self.rewrite = functools.cache(self._rewrite)

    def _rewrite(self, node: Regex) -> Regex:
        if node.kind == "repeat" and node.args[2] is None:
            item, min_count, _ = node.args
            if item.kind == "char_class" and min_count <= _MAX_AUTOMATON_STATES:
                # xgrammar makes `[a-z]+` a rule, after which its masks can allow too much, but keeps `[a-z]*` in place.
                return concat(*[item] * min_count, repeat(item))
            inlined = self._inliner.inline(node)
            if inlined is not None and inlined.size <= _MAX_AUTOMATON_SIZE and _may_split_anywhere(inlined.regex):
                automaton = self._add_automaton(inlined.regex)
                if automaton is not None:
                    return automaton
            node = repeat(union(*map(self._without_own_repeat, node.parts[0].alternatives)), node.args[1])
        if node.kind == "concat":
            node = concat(*self._with_closed_repeats(node.parts))
        return map_parts(node, self.rewrite)

    def _with_closed_repeats(self, parts: tuple[Regex, ...]) -> list[Regex]:
        """Makes one automaton of a repeat of alternatives and the text that closes it, as in `(char | escape)* "'"`.

        As a rule of its own the repeat could end after any character, so xgrammar would try most tokens at each step.
        """
        result = [parts[0]]
        for part in parts[1:]:
            last = result[-1]
            automaton = None
            if last.kind == "repeat" and last.args[2] is None and part.kind == "literal":
                inlined = self._inliner.inline(last)
                if inlined is not None and inlined.size <= _MAX_AUTOMATON_SIZE and _repeats_a_choice(inlined.regex):
                    automaton = self._add_automaton(concat(inlined.regex, part))
            if automaton is None:
                result.append(part)
            else:
                result[-1] = automaton
        return result

    def _without_own_repeat(self, alternative: Regex) -> Regex:
        """`(x+ | y)+` admits the same as `(x | y)+`, which reads a run of `x` in only one way."""
        inlined = self._inliner.inline(alternative)
        regex = alternative if inlined is None or inlined.size > _MAX_AUTOMATON_SIZE else inlined.regex
        if regex.kind == "repeat" and regex.args[1] <= 1 and regex.args[2] is None:
            return repeat(regex.parts[0], regex.args[1], 1)
        return alternative

    def _add_automaton(self, start: Regex) -> Regex | None:
        """Adds a rule for each state, and returns a reference to the first. None if there are too many."""
        if start in self._automata:
            return self._automata[start]
        self._automata[start] = None
        states = [start]
        for state in states:  # the list grows during the loop
            states += [target for target in state.transitions if target not in states]
            if len(states) > _MAX_AUTOMATON_STATES:
                return None
        names = {state: f"<state {len(self.state_rules) + index}>" for index, state in enumerate(states)}
        for state, name in names.items():
            steps = (concat(char_class(chars), rule_ref(names[target])) for target, chars in state.transitions.items())
            self.state_rules[name] = union(*steps, EPSILON if state.is_nullable else NOTHING)
        self._automata[start] = rule_ref(names[start])
        return self._automata[start]


def _repeats_a_choice(regex: Regex) -> bool:
    return regex.kind == "repeat" and regex.parts[0].kind == "union"


def _may_split_anywhere(repeated: Regex) -> bool:
    """Whether some character can both continue one item of the repeat and start the next."""
    item = repeated.parts[0] if repeated.parts else repeated
    first = _first_chars(item)
    return subtract(first, _continuing_chars(item)) != first


def _first_chars(regex: Regex) -> Ranges:
    return merge(chars for ranges in regex.transitions.values() for chars in ranges)


def _continuing_chars(regex: Regex) -> Ranges:
    """The characters by which the repeats at the end of a regex may make a match longer."""
    chars = list(_first_chars(regex)) if regex.is_nullable else []
    if regex.kind == "repeat" and regex.args[1] != regex.args[2]:
        chars += _first_chars(regex)
    for part in reversed(regex.parts):
        chars += _continuing_chars(part)
        if regex.kind == "concat" and not part.is_nullable:
            break
    return merge(chars)
