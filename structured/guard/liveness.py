"""Decides whether a parser state has a completion, mostly without looking for one.

Pruning leaves no shape without an instance, and the parser starts no property that would put a count out of reach. So
unless a level's traits say otherwise, a state has a completion if its current lexeme has one.
"""

from surefoot.structured.guard.completion import CompletionFinder, complete_unseen
from surefoot.structured.guard.matches import free_chars, long_match
from surefoot.structured.guard.parser import starts_named_key
from surefoot.structured.guard.state import ParserPhase, ParserState
from surefoot.structured.quotes.span_regex import SpanRegex


def is_live(finder: CompletionFinder, state: ParserState) -> bool:
    """Whether the state has a completion, given that the grammar allows the text that led to it."""
    level = state.level
    traits = level.traits
    if not traits.is_guarded:
        return True
    if traits.needs_search:
        return finder.shortest_completion(state) is not None
    if state.phase is ParserPhase.BEFORE_KEY:
        state = finder.parser.begin_key(state)
    for _, rest in state.candidates:
        if free_chars(rest) > bool(state.partial_char):  # it has more endings than any reply has used
            return True
    if state.phase is ParserPhase.IN_STRING and not level.must_differ:
        if not (traits.is_ambiguous or finder.parser.expects_quote(level)):
            return True
        if not state.partial_char and any(isinstance(rest, SpanRegex) for _, rest in state.candidates):
            return True
    if state.partial_char:
        return any(is_live(finder, next_state) for _, next_state in finder.whole_chars(state))
    if level.must_differ:
        return _can_differ(finder, state)
    if state.phase is ParserPhase.IN_KEY:
        return _can_end_key(state)
    return not state.candidates or any(
        finder.complete_scalar(multiples, state.lexeme, rest) is not None for (_, multiples), rest in state.candidates
    )


def _can_end_key(state: ParserState) -> bool:
    prefix = state.lexeme
    return starts_named_key(state.level, prefix) or any(
        next(keys.unused(prefix, rest, owner.additional_keys), None) for (owner, keys), rest in state.candidates
    )


def _can_differ(finder: CompletionFinder, state: ParserState) -> bool:
    """Tries the shortest ending and a long one before it searches, as the search must get past every earlier item."""
    level = state.level
    candidates = state.candidates
    is_item = level.is_array and level.parent is not None and not level.parent.must_differ
    if is_item and len(level.containers) == len(candidates) == 1:
        (_, multiples), rest = candidates[0]
        if (rest.is_literal_set or isinstance(rest, SpanRegex)) and multiples is None:
            return complete_unseen(level.arrays[0], state.lexeme, rest) is not None
    if finder.can_differ(state, is_quick=True):
        return True
    if state.phase is ParserPhase.BEFORE_VALUE:
        candidates = finder.parser.scalars_of(level.containers[0].child_node)
    for _, rest in candidates:
        ending = None if isinstance(rest, SpanRegex) else long_match(rest)
        ended = finder.parser.consume_text(state, ending) if ending else None
        if ended is not None and finder.can_differ(ended, is_quick=True):
            return True
    return finder.can_differ(state)
