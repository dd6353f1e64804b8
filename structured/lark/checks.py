"""Finds the parts of a Lark grammar that can never finish.

llguidance's lexer is greedy and never goes back: a terminal ends only at a character that it cannot take. So in
`BODY "</note>"` with `BODY: /.+/`, the closing tag is always read as more of `BODY`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import ROOT
from surefoot.structured.lark.parser import ParsedLark, parse_lark
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex.char_ranges import ALPHABET, Ranges, merge, subtract
from surefoot.structured.regex.regex import EPSILON, NOTHING, Regex
from surefoot.structured.rule_analysis import finishing_nodes, listed, reachable_rules

# The states that are searched in one terminal and in all. Past these, a grammar may get no note, or only a note.
_MAX_STATES = 200
_MAX_TOTAL_STATES = 5000
_END = "the end"
_ADVICE = "exclude what follows from the terminal, or make the two one rule with [lazy] or [suffix=...]"


def check_lark(outline: str, notes: list[SchemaNote]) -> None:
    """Raises `GrammarError` if the grammar can never finish. Notes the terminals that cut off only some texts."""
    grammars = parse_lark(outline)
    if grammars is None:
        reason = "it has syntax that only llguidance reads, so it was not checked for parts that never finish"
        notes.append(SchemaNote("annotation", ROOT, "line 1", reason))
    for grammar in grammars or ():
        for name in grammar.with_temperature:
            reason = "a rule's temperature has no effect; the request's is used"
            notes.append(SchemaNote("annotation", name, f"line {grammar.lines[name]}", reason))
        if ROOT in grammar.rules:
            grammar.rules = {name: grammar.rules[name] for name in reachable_rules(grammar.rules, [ROOT])}
            _check_rules(grammar, notes)
            _check_terminals(grammar, notes)


def _check_rules(grammar: ParsedLark, notes: list[SchemaNote]) -> None:
    finishing = finishing_nodes(grammar.rules, lambda leaf: True)
    endless = [name for name, body in grammar.rules.items() if body not in finishing]
    if ROOT in endless:
        raise GrammarError(
            f"the grammar can never finish, as no text completes {listed(endless)}; "
            "give each rule an alternative that ends"
        )
    for name in endless:
        reason = "no text completes this rule, so a reply that enters it cannot finish"
        notes.append(SchemaNote("narrowed", name, f"line {grammar.lines[name]}", reason))


def _check_terminals(grammar: ParsedLark, notes: list[SchemaNote]) -> None:
    followers = _Followers(grammar)
    first_chars = {name: _next_chars(regex) for name, regex in grammar.terminals.items() if regex is not None}
    separators = merge(chars for regex in grammar.ignored for chars in (_next_chars(regex) if regex else ALPHABET))
    endless: dict[str, list[str]] = {}  # the terminals that never end, with what each swallows
    states_left = _MAX_TOTAL_STATES
    for name, regex in grammar.terminals.items():
        if regex is None or regex.kind == "literal":
            continue
        extension = _extension(regex, min(_MAX_STATES, states_left))
        states_left -= extension.num_states
        if not extension.sometimes or subtract(separators, extension.sometimes):
            continue  # it cannot go on, or ignored text can end it
        following = followers.of(name)
        swallowed = [other for other in following if _overlap(first_chars.get(other, ()), extension.sometimes)]
        if not swallowed:
            continue
        ways_out = merge([*separators, *(chars for other in swallowed for chars in first_chars[other])])
        if swallowed == following and not subtract(ways_out, extension.always):
            endless[name] = swallowed
            effect = "a reply that enters it cannot finish"
        else:
            effect = "some texts cannot be generated"
        reason = f"it swallows the start of {listed(swallowed)}, which follows it, so {effect}; {_ADVICE}"
        notes.append(SchemaNote("narrowed", name, f"line {grammar.lines[name]}", reason))

    def may_use(leaf: Regex) -> bool:
        return leaf.args[0] not in endless or followers.is_nullable(leaf)

    if endless and grammar.rules[ROOT] not in finishing_nodes(grammar.rules, may_use):
        name, swallowed = next(iter(endless.items()))
        raise GrammarError(
            f"the grammar can never finish, as the terminal {listed([name])} swallows {listed(swallowed)}, "
            f"which follows it; {_ADVICE}"
        )


def _next_chars(state: Regex) -> Ranges:
    return merge(chars for ranges in state.transitions.values() for chars in ranges)


def _overlap(first: Ranges, second: Ranges) -> bool:
    return subtract(first, second) != first


class _Extension(NamedTuple):
    """The characters that a terminal takes when it could have ended."""

    sometimes: Ranges
    always: Ranges
    num_states: int  # that were searched


def _extension(terminal: Regex, max_states: int) -> _Extension:
    taken: list[tuple[int, int]] = []
    refused: list[tuple[int, int]] = []
    stack = [terminal]
    seen = {terminal}
    num_states = 0
    while stack and num_states < max_states:
        num_states += 1
        state = stack.pop()
        # The state nearest to a match is searched first.
        for target in sorted(state.transitions, key=lambda target: -target.min_length):
            if target not in seen:
                seen.add(target)
                stack.append(target)
        if state.is_nullable:
            taken += _next_chars(state)
            refused += subtract(ALPHABET, _next_chars(state))
    # With an intersection, a state may have transitions that lead to no match.
    is_certain = not stack and terminal.is_classical
    return _Extension(merge(taken), subtract(ALPHABET, refused) if is_certain else (), num_states)


class _Followers:
    """The terminals that may come straight after each terminal, as paths in a graph of places in the rules."""

    def __init__(self, grammar: ParsedLark) -> None:
        self._grammar = grammar
        self._nullable = finishing_nodes(grammar.rules, self._is_empty_leaf)
        self._edges: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        self._edges["after", ROOT].append(_END)
        for name, body in grammar.rules.items():
            self._edges["start of", name].append(self._start_of(body))
            self._link(body, ("after", name))

    def is_nullable(self, node: Regex) -> bool:
        return node in self._nullable

    def of(self, terminal: str) -> list[str]:
        """The names of its followers, with `_END` among them if the text may end after it."""
        places: list[Hashable] = [("after", terminal)]
        seen = set(places)
        for place in places:  # the list grows during the loop
            for target in self._edges.get(place, ()):
                if target not in seen:
                    seen.add(target)
                    places.append(target)
        return [place for place in places if isinstance(place, str)]

    def _is_empty_leaf(self, leaf: Regex) -> bool:
        return leaf is EPSILON or (self._grammar.terminals.get(leaf.args[0]) or NOTHING).is_nullable

    def _start_of(self, node: Regex) -> Hashable:
        """The place that leads to the node's first terminals."""
        if node.kind == "rule_ref":
            name: str = node.args[0]
            if name in self._grammar.rules:
                return "start of", name
            return None if self._grammar.terminals.get(name) is EPSILON else name
        if node not in self._edges:
            self._edges[node] = [self._start_of(part) for part in self._leading_parts(node)]
        return node

    def _leading_parts(self, node: Regex) -> Iterable[Regex]:
        for part in node.parts:
            yield part
            if node.kind == "concat" and not self.is_nullable(part):
                return

    def _link(self, node: Regex, after: Hashable) -> None:
        """Records that what the place `after` leads to may follow the node."""
        if node.kind == "rule_ref":
            self._edges["after", node.args[0]].append(after)
        elif node.kind == "repeat" and node.args[2] != 1:
            after = self._place(self._start_of(node), after)
        for part in reversed(node.parts):
            self._link(part, after)
            if node.kind == "concat":
                after = self._place(self._start_of(part), after if self.is_nullable(part) else None)

    def _place(self, *targets: Hashable) -> Hashable:
        """A new place that leads to the targets."""
        place = object()
        self._edges[place] = list(targets)
        return place
