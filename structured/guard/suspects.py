"""Chooses the tokens that the guard must try in a parser state. For all others, the grammar's word is taken.

The grammar knows each lexeme's regex, so it is seldom wrong about a token that stays inside one. The exceptions spell
the start of a text that is taken: a key that has come, or a string in an earlier unique item.
"""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from surefoot.structured.guard.keys import KeyTable, indices
from surefoot.structured.guard.matches import ANY_STRING_REST, free_chars, is_free_text, long_match
from surefoot.structured.guard.parser import ShapeParser
from surefoot.structured.guard.state import ParserPhase, ParserState
from surefoot.structured.guard.stem_runner import ProductState
from surefoot.structured.guard.token_classes import Grouping, Scope, TokenClasses
from surefoot.structured.quotes.span_regex import SpanRegex
from surefoot.structured.regex.json_text import without_max_length
from surefoot.structured.regex.regex import ANY_STRING, NOTHING, Regex
from surefoot.structured.work_limit import checkpoint

_CACHED_KEY_PREFIXES = 128
_BEFORE_VALUE = (ParserPhase.BEFORE_COLON, ParserPhase.BEFORE_VALUE)
_NEUTRAL_KEY = '"\0'  # no key starts like this, as JSON escapes the character


class Check(NamedTuple):
    """How to check a mask."""

    state: ParserState  # where to try the tokens; it may be simpler than the real one, so that it recurs
    scope: Scope
    regexes: ProductState = ()  # inside quotes, those that tell the classes of tokens apart
    watches_prefixes: bool = False  # whether a token that stays inside quotes is tried if it starts a taken text
    is_for_budget: bool = False  # whether the length of a completion matters, besides there being one
    class_state: ParserState | None = None  # if set, a state that recurs more often, and is as good for whole classes


class Suspects:
    def __init__(self, parser: ShapeParser, classes: TokenClasses, token_bytes: list[bytes]) -> None:
        self._parser = parser
        self._classes = classes
        self._token_bytes = token_bytes
        self._named_prefixes = functools.lru_cache(_CACHED_KEY_PREFIXES)(self._compute_named_prefixes)

    def check_for_validity(self, state: ParserState) -> Check:
        """The check that finds the tokens that have no completion."""
        level = state.level
        traits = level.traits
        if not traits.is_guarded:  # so a token can be wrong only if it goes on into a guarded container
            return Check(state, Scope.ENTERING_FROM_INSIDE if state.in_quotes else Scope.ENTERING_FROM_OUTSIDE)
        if traits.needs_search:
            return self.check_of_all(state)
        if state.in_quotes:
            return self._check_inside_quotes(state)
        if traits.is_ambiguous or traits.has_multiples or level.must_differ:
            return Check(state, Scope.ALL_BEFORE_TEXT if self._is_free_text_next(state) else Scope.ALL_OUTSIDE)
        if state.candidates and not traits.keeps_text:
            state = ParserState(level, state.phase, ((state.candidates[0][0], ANY_STRING),))
        is_trusted = state.phase in _BEFORE_VALUE and not self._parser.expects_quote(level)
        is_trusted = is_trusted or self._is_free_text_next(state)
        return Check(state, Scope.PUNCTUATION_BEFORE_TEXT if is_trusted else Scope.PUNCTUATION)

    def _is_free_text_next(self, state: ParserState) -> bool:
        """Whether a string or a key that starts next may be any text."""
        level = state.level
        if state.phase not in _BEFORE_VALUE:
            return any(is_free_text(keys.rest) for owner in level.objects for keys in owner.next_additional)
        scalars = (scalar for each in level.containers for scalar in self._parser.scalars_of(each.child_node))
        return any(free_chars(regex.derivative('"')) > self._classes.max_stem_length for _, regex in scalars)

    def _is_grammar_exact(self, state: ParserState) -> bool:
        """Whether the grammar has the same readings of the string or key as the state."""
        is_string = state.phase is ParserPhase.IN_STRING
        return not (state.level.traits.is_ambiguous or (is_string and self._parser.expects_quote(state.level)))

    def _check_inside_quotes(self, state: ParserState) -> Check:
        level = state.level
        is_exact = self._is_grammar_exact(state)
        scope = Scope.WITH_QUOTE if state.after_backslash else Scope.CLOSING
        if state.phase is ParserPhase.IN_STRING and is_exact and not level.must_differ:
            if not (state.after_backslash or level.traits.keeps_text):
                candidates = ((state.candidates[0][0], ANY_STRING_REST),)
                state = ParserState(level, state.phase, candidates, partial_char=state.partial_char)
            return Check(state, scope)
        if state.partial_char:
            return Check(state, Scope.EACH)

        regexes = self._regexes(state)
        if any(is_free_text(rest) for _, rest in state.candidates):
            if state.phase is ParserPhase.IN_STRING or level.traits.keeps_text or state.after_backslash:
                return Check(state, scope, regexes)
            in_neutral_key = ParserState(level, state.phase, state.candidates, _NEUTRAL_KEY)
            return Check(state, scope, regexes, class_state=in_neutral_key)
        if state.phase is ParserPhase.IN_KEY:
            owner = level.objects[0]
            is_exact = is_exact and (owner.next_additional == owner.keys.additional or not owner.keys.is_guarded)
        if is_exact:
            return Check(state, scope, regexes if len(regexes) > 1 else (), watches_prefixes=True)
        return self.check_of_all(state)

    def check_of_all(self, state: ParserState, is_for_budget: bool = False) -> Check:
        """The check that covers every token, with classes whose tokens have equally long completions."""
        if state.partial_char:
            return Check(state, Scope.EACH)
        if not state.in_quotes:
            return Check(state, Scope.ALL_OUTSIDE)
        scope = Scope.ALL_AFTER_BACKSLASH if state.after_backslash else Scope.ALL_INSIDE
        return Check(state, scope, self._regexes(state), watches_prefixes=True, is_for_budget=is_for_budget)

    def _regexes(self, state: ParserState) -> ProductState:
        """The regexes for the rest of a string or a key.

        A limit on length would make each position a new state, and each length of token a class. It can be left out
        where no token reaches it, or where the grammar's mask has already applied it. A quote's regex is left out, as
        its tokens are singled out.
        """
        is_applied = state.phase is ParserPhase.IN_STRING and self._is_grammar_exact(state)
        is_applied = is_applied and not state.level.must_differ
        reach = 0 if is_applied else self._classes.max_stem_length
        regexes = (rest for _, rest in state.candidates if not isinstance(rest, SpanRegex))
        return tuple({rest if is_free_text(rest) else without_max_length(rest, reach): None for rest in regexes})

    def singled_out(self, check: Check, grouping: Grouping, later_text: str) -> set[int]:
        """The tokens whose exact text matters, so that no other token can stand for them.

        `later_text` has the keys and items that a completion might use, and that this one would then take from it.
        """
        state = check.state
        is_key = state.phase is ParserPhase.IN_KEY
        if not (is_key or state.level.traits.keeps_text) or check.scope < Scope.WITH_QUOTE or not state.in_quotes:
            return set()
        lexeme = state.lexeme
        other_text = state.text[: state.lexeme_start] + later_text
        if lexeme not in other_text:
            other_text = ""
        by_stem = grouping.closing_by_stem
        stems = _stems_of_special_keys(state, by_stem) if is_key else []
        if other_text:
            stems += [stem for stem in by_stem if f'{lexeme}{stem}"' in other_text]
        tokens = {token for stem in stems for token in by_stem.get(stem, ())}
        if check.class_state is not None:
            tokens.update(self._classes.two_key_tokens)
        if check.watches_prefixes:
            tokens.update(self._prefixes_of_taken(check, other_text))
            if is_key:
                tokens.update(self._prefixes_of_named(check))
        return tokens

    def repeating_tokens(self, state: ParserState) -> set[int]:
        """Inside a string, the tokens that keep it on the way to one in an earlier item, or in this one."""
        earlier = state.text[: state.lexeme_start]
        endings = set(_endings_in(earlier, state.lexeme, self._classes.max_stem_length + 1))
        texts = (ending.encode().removeprefix(state.partial_char) for ending in endings)
        return {token for text in texts for token in self._classes.prefixes_of(text)}

    def _prefixes_of_taken(self, check: Check, other_text: str) -> Iterator[int]:
        """The tokens that keep the lexeme on the way to one in `other_text`, or to an additional key that is taken."""
        state = check.state
        lexeme = state.lexeme
        endings = set(_endings_in(other_text, lexeme, self._classes.max_stem_length + 1))
        if state.phase is ParserPhase.IN_KEY:
            for (owner, keys), _ in state.candidates:
                taken = keys.unnamed_excluded | owner.additional_keys
                endings.update(key[len(lexeme) : -1] for key in taken if key.startswith(lexeme))
        needs_all = check.is_for_budget or state.phase is ParserPhase.IN_KEY or state.after_backslash
        needs_all = needs_all or any(isinstance(rest, SpanRegex) for _, rest in state.candidates)
        if not needs_all:  # where only the length is limited, a string runs out of endings only at that limit
            room = min(free_chars(rest) for _, rest in state.candidates)
            endings = {ending for ending in endings if len(ending) >= room}
        tokens = {token for ending in endings for token in self._classes.prefixes_of(ending.encode())}
        if needs_all:
            return iter(tokens)
        return (token for token in tokens if not self._has_new_ending(state, token, other_text))

    def _has_new_ending(self, state: ParserState, token: int, other_text: str) -> bool:
        """Whether, after the token, each reading of the string can clearly become one that is not in `other_text`."""
        checkpoint()
        if self._classes.missing_bytes[token]:
            return False
        stem = self._token_bytes[token].decode()
        if '"' in stem:
            return False
        rests = [functools.reduce(Regex.derivative, stem, rest) for _, rest in state.candidates]
        endings = (
            rest.shortest_match if rest.is_literal_set else long_match(rest) for rest in rests if rest is not NOTHING
        )
        return all(ending is not None and state.lexeme + stem + ending not in other_text for ending in endings)

    def _prefixes_of_named(self, check: Check) -> Iterator[int]:
        """The tokens that keep the key on the way to a named one, less those that are sure to be valid if all are."""
        state = check.state
        skips_valid = check.scope is Scope.CLOSING and not state.level.must_differ
        for owner in state.level.objects:
            if skips_valid and not owner.keys.is_guarded:
                continue
            valid_bits = owner.next_named if skips_valid else 0
            # The grammar itself keeps to an order, so it offers a key that was passed only as an additional one.
            is_order_enforced = skips_valid and owner.keys.shape.is_ordered and not state.candidates
            offered_bits = ~owner.used_bits if is_order_enforced else owner.keys.all_bits
            for token, bits in self._named_prefixes(owner.keys, state.lexeme).items():
                if bits & offered_bits and not bits & valid_bits:
                    yield token

    def _compute_named_prefixes(self, keys: KeyTable, prefix: str) -> dict[int, int]:
        """For each token that goes on from `prefix` towards some named keys, those keys."""
        bits_by_token: dict[int, int] = {}
        for index in indices(keys.with_prefix(prefix)):
            checkpoint()
            for token in self._classes.prefixes_of(keys.texts[index][len(prefix) : -1].encode()):
                bits_by_token[token] = bits_by_token.get(token, 0) | 1 << index
        return bits_by_token


def _stems_of_special_keys(state: ParserState, stems: Collection[str]) -> list[str]:
    """At least those of `stems` that would make the key a named one, or one that is taken."""
    lexeme = state.lexeme
    found: list[str] = []
    for owner in state.level.objects:
        keys = owner.keys
        bits = keys.with_prefix(lexeme)
        if bits.bit_count() < len(stems):
            found += [keys.texts[index][len(lexeme) : -1] for index in indices(bits)]
        else:
            found += [stem for stem in stems if f'{lexeme}{stem}"' in keys.index_of]
    for (owner, additional), _ in state.candidates:
        for taken in filter(None, (additional.unnamed_excluded, owner.additional_keys)):
            if len(taken) < len(stems):
                found += [key[len(lexeme) : -1] for key in taken if key.startswith(lexeme)]
            else:
                found += [stem for stem in stems if f'{lexeme}{stem}"' in taken]
    return found


def _endings_in(text: str, lexeme: str, max_chars: int) -> Iterator[str]:
    """What follows each occurrence of `lexeme` in `text`, up to a closing quote."""
    start = text.find(lexeme)
    while start >= 0:
        end = start + len(lexeme)
        following = text[end : end + max_chars]
        yield following if "\\" in following or lexeme.endswith("\\") else following.partition('"')[0]
        start = text.find(lexeme, start + 1)
