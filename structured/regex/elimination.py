"""Turns an automaton into regexes by eliminating its states, and keeps regexes to a size that backends take."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from surefoot.structured.regex.pattern_tree import UnsupportedPatternError
from surefoot.structured.regex.regex import EPSILON, NOTHING, Regex, concat, repeat, union

_MAX_SIZE = 200_000
_MAX_DEPTH = 120  # the regex parsers of llguidance and outlines-core allow 250 levels, and a group may take two


class _Extent(NamedTuple):
    size: int  # its nodes and ranges when it is written out, with a shared part counted at each use
    depth: int


_EXTENTS: WeakKeyDictionary[Regex, _Extent] = WeakKeyDictionary()


def too_complex_error() -> UnsupportedPatternError:
    return UnsupportedPatternError("anchors or look-aheads that combine in too many ways")


def checked(regex: Regex) -> Regex:
    """The regex, unless it is too large or too deep to write out."""
    size, depth = _extent(regex)
    if size > _MAX_SIZE or depth > _MAX_DEPTH:
        raise too_complex_error()
    return regex


def _extent(regex: Regex) -> _Extent:
    if regex not in _EXTENTS:
        inner = [_extent(part) for part in regex.parts]
        size = sum(extent.size for extent in inner) + (1 if inner else len(regex.args))
        _EXTENTS[regex] = _Extent(size, 1 + max((extent.depth for extent in inner), default=0))
    return _EXTENTS[regex]


class Automaton:
    """A graph whose edges are labelled with regexes."""

    def __init__(self) -> None:
        self.edges_from: defaultdict[Hashable, dict[Hashable, Regex]] = defaultdict(dict)
        self._edges_to: defaultdict[Hashable, dict[Hashable, Regex]] = defaultdict(dict)

    def add_edge(self, source: Hashable, label: Regex, target: Hashable) -> None:
        merged = checked(union(self.edges_from[source].get(target, NOTHING), label))
        self.edges_from[source][target] = self._edges_to[target][source] = merged

    def eliminate(self, states: Sequence[Hashable]) -> None:
        """Removes the states, and adds an edge for every path that led through them. The cheapest goes first."""
        indices = {state: index for index, state in enumerate(states)}
        remaining = {index: self._growth(state) for index, state in enumerate(states)}
        while remaining:
            index = min(remaining, key=remaining.__getitem__)
            del remaining[index]
            for neighbour in self._remove(states[index]):
                if indices.get(neighbour) in remaining:
                    remaining[indices[neighbour]] = self._growth(neighbour)

    def _growth(self, state: Hashable) -> int:
        """How much longer all labels together become if the state is removed."""
        loop = _extent(self.edges_from[state].get(state, NOTHING)).size
        incoming = [_extent(label).size for source, label in self._edges_to[state].items() if source != state]
        outgoing = [_extent(label).size for target, label in self.edges_from[state].items() if target != state]
        copies = sum(incoming) * (len(outgoing) - 1) + sum(outgoing) * (len(incoming) - 1)
        return copies + loop * (len(incoming) * len(outgoing) - 1)

    def _remove(self, state: Hashable) -> list[Hashable]:
        """Removes one state, and returns its neighbours."""
        outgoing = self.edges_from.pop(state, {})
        incoming = self._edges_to.pop(state, {})
        incoming.pop(state, None)
        loop = repeat(union(*(part for part in outgoing.pop(state, NOTHING).alternatives if part is not EPSILON)))
        for target in outgoing:
            del self._edges_to[target][state]
        for source, first in incoming.items():
            del self.edges_from[source][state]
            for target, second in outgoing.items():
                self.add_edge(source, concat(first, loop, second), target)
        return [*incoming, *outgoing]
