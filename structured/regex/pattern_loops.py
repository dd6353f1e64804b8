"""Translates a repeat of many turns whose body has an anchor or a look-ahead, such as `(?:(?!--)[a-z-])+`.

A look-ahead may reach into later turns of the repeat, so the body has no regex of its own. The repeat is explored as an
automaton whose states also hold what the look-aheads so far still demand, and that is turned back into a regex.
"""

import functools
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Protocol, cast

from surefoot.structured.regex.char_ranges import Ranges, intersect
from surefoot.structured.regex.edges import ending_with
from surefoot.structured.regex.elimination import Automaton, checked, too_complex_error
from surefoot.structured.regex.pattern_tree import Anchor, Choice, LookAhead, Node, Repeat, Series
from surefoot.structured.regex.regex import (
    ANY_STRING,
    EPSILON,
    NOTHING,
    Regex,
    char_class,
    concat,
    intersection,
    partition_alphabet,
    repeat,
    union,
)

Tails = dict[Ranges, Regex]
"""The regex for the rest of the text, in each context. A context says what came just before; see `pattern_reading`."""

_MAX_STATES = 1500
_MAX_STATES_BETWEEN_TURNS = 12


class NodeTranslator(Protocol):
    def plain(self, node: Node) -> Regex | None:
        """The node's own regex, or None if it has an anchor or a look-ahead."""

    def condition(self, node: Anchor | LookAhead) -> Tails:
        """What the rest of the text must match for the node to hold."""


class _Turns(NamedTuple):
    """The turns that a repeat has left. Unlike a `Repeat`, it compares by value."""

    body: Node
    min_count: int
    max_count: int | None


class _State(NamedTuple):
    todo: tuple[Node | _Turns | Regex, ...]  # what is left to match, in order
    context: Ranges
    demand: Regex  # on the rest of the text, from the anchors and look-aheads that were passed

    def __hash__(self) -> int:
        return hash((self.todo, self.context[:1], self.demand))  # a context may have hundreds of ranges


_Paths = dict[_State, Regex]
"""Each state in which a node can end, with the texts that lead there."""


def translate_loop(loop: Repeat, tails: Tails, translator: NodeTranslator, length: Regex = ANY_STRING) -> Tails:
    """The regexes for a repeat with no upper limit, followed by `tails`. The repeat's own text must match `length`."""
    starts = [_State((), context, ANY_STRING) for context in tails]
    result = {}
    for start, paths in _explore(loop, starts, tails, translator).items():
        limited = {end: intersection(path, length) for end, path in paths.items()}
        result[start.context] = checked(_followed_by(limited, tails))
    return result


def translate_counted(loop: Repeat, tails: Tails, translator: NodeTranslator) -> Tails | None:
    r"""The regexes for a repeat followed by `tails`, with its counts kept as counts. None if its turns are not alike.

    They are alike if the same texts can follow each turn that is not the last, as in `(?:\w+\b\W*){10,100}`.
    """
    starts = [_State((), context, ANY_STRING) for context in tails]
    first_turns = _explore(loop.body, starts, tails, translator)
    later_turns: dict[_State, _Paths] = {}
    newest = first_turns
    while ends := [end for end in dict.fromkeys(chain(*newest.values())) if end not in later_turns]:
        newest = _explore(loop.body, ends, tails, translator)
        later_turns |= newest
        if len(later_turns) > _MAX_STATES_BETWEEN_TURNS:
            return None
    next_turn = next(filter(None, later_turns.values()), {})
    if any(paths and paths != next_turn for paths in later_turns.values()):
        return None

    def going_on(paths: _Paths) -> Regex:
        return union(*(path for end, path in paths.items() if later_turns[end]))

    max_middle = None if loop.max_count is None else loop.max_count - 2
    middle = repeat(going_on(next_turn), max(0, loop.min_count - 2), max_middle)
    last = _followed_by(next_turn, tails)
    result = {}
    for start, first in first_turns.items():
        no_turn = tails[start.context] if loop.min_count == 0 else NOTHING
        one_turn = _followed_by(first, tails) if loop.min_count <= 1 else NOTHING
        result[start.context] = checked(union(no_turn, one_turn, concat(going_on(first), middle, last)))
    return result


def _followed_by(paths: _Paths, tails: Tails) -> Regex:
    paths_by_rest: dict[Regex, list[Regex]] = {}
    for end, path in paths.items():
        paths_by_rest.setdefault(intersection(tails[end.context], end.demand), []).append(path)
    return union(*(concat(union(*leading), rest) for rest, leading in paths_by_rest.items()))


def _explore(
    node: Node, starts: list[_State], contexts: Iterable[Ranges], translator: NodeTranslator
) -> dict[_State, _Paths]:
    """The paths through the node, from each of some states that have nothing else to match."""
    automaton = Automaton()
    char_contexts = [context for context in contexts if context]
    states = [start._replace(todo=(node,)) for start in starts]
    for index, state in enumerate(states):
        automaton.add_edge(index, EPSILON, state)
    known = set(states)
    for state in states:  # the list grows during the loop
        for label, target in _moves(state, char_contexts, translator):
            if label is NOTHING or target.demand is NOTHING:
                continue
            automaton.add_edge(state, label, target)
            if target.todo and target not in known:
                known.add(target)
                states.append(target)
        if len(states) > _MAX_STATES:
            raise too_complex_error()
    automaton.eliminate(states)
    return {start: cast(_Paths, automaton.edges_from[index]) for index, start in enumerate(starts)}


def _moves(state: _State, char_contexts: list[Ranges], translator: NodeTranslator) -> Iterator[tuple[Regex, _State]]:
    """The edges that leave a state, each as the text that it takes and the state that it leads to."""
    head, *rest = state.todo

    def go_on_with(*todo: Node | _Turns | Regex, demand: Regex = state.demand) -> tuple[Regex, _State]:
        return EPSILON, _State((*todo, *rest), state.context, demand)

    if isinstance(head, Regex) and not head.is_nullable and state.context != char_contexts[0]:
        yield EPSILON, state._replace(context=char_contexts[0])  # before more text, one context serves for all
    elif isinstance(head, Regex):
        yield from _moves_over_text(state, head, char_contexts)
    elif not isinstance(head, _Turns) and (plain := translator.plain(head)) is not None:
        yield go_on_with(plain)
    elif isinstance(head, Series):
        yield go_on_with(*head.parts)
    elif isinstance(head, Choice):
        yield from map(go_on_with, head.parts)
    elif isinstance(head, Anchor | LookAhead):
        yield go_on_with(demand=intersection(state.demand, translator.condition(head)[state.context]))
    elif isinstance(head, Repeat | _Turns):
        if head.min_count == 0:
            yield go_on_with()
        if head.max_count != 0:
            max_left = None if head.max_count is None else head.max_count - 1
            yield go_on_with(head.body, _Turns(head.body, max(0, head.min_count - 1), max_left))


def _moves_over_text(state: _State, regex: Regex, char_contexts: list[Ranges]) -> Iterator[tuple[Regex, _State]]:
    """The edges of a state that has `regex` to match next."""
    rest = state.todo[1:]
    if regex.is_nullable:
        yield EPSILON, state._replace(todo=rest)
    if state.demand is ANY_STRING:  # one edge takes the whole match, so a count such as {1,255} needs no states
        for context in char_contexts:
            yield ending_with(regex, context), _State(rest, context, ANY_STRING)
        return
    for ranges in partition_alphabet(regex.first_classes | state.demand.first_classes):
        char = chr(ranges[0][0])
        left = regex.derivative(char)
        if left is not NOTHING:
            todo = rest if left is EPSILON else (left, *rest)
            for context in char_contexts:
                next_context = context if left.is_nullable else char_contexts[0]
                yield _class_within(ranges, context), _State(todo, next_context, state.demand.derivative(char))


@functools.lru_cache(1024)
def _class_within(ranges: Ranges, context: Ranges) -> Regex:
    return char_class(intersect(ranges, context))
