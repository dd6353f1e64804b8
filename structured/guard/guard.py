"""Removes from a grammar's mask the tokens after which the reply has no completion, or none within its budget."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.structured.guard.completion import CompletionFinder
from surefoot.structured.guard.parser import ParserState
from surefoot.structured.guard.token_classes import ClassIds
from surefoot.structured.json_schema.shapes import ROOT_NODE, ShapeGraph
from surefoot.structured.regex.json_text import without_max_length
from surefoot.structured.tokens.bitmask import Mask, packed, unpacked
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer
from surefoot.structured.tokens.vocabulary import Vocabulary

_MAX_TOKENS_TRIED_SINGLY = 48  # up to this many, each token is a class of its own

# The verdicts on a token.
_INVALID = 0
_OVER_BUDGET = 1
_ALLOWED = 2


class GuardState(NamedTuple):
    """The guard's state for one sequence."""

    parser_state: ParserState
    completion: bytes
    """One completion that is known to work. A token that follows it is always allowed, so there is never a dead end.
    It is empty exactly if the reply is complete."""


class RemainingBudget(NamedTuple):
    minimal_tokenizer: MinimalTokenizer
    tokens: int  # how many are left after the one that is being chosen

    def covers(self, text: bytes) -> bool:
        return self.minimal_tokenizer.fits(text, self.tokens)


class Guard:
    """The guard for one schema and vocabulary. It keeps no sequence's state, so all sequences share its caches."""

    def __init__(self, graph: ShapeGraph, vocabulary: Vocabulary) -> None:
        self._finder = CompletionFinder(graph)
        self._token_bytes = vocabulary.grammar_bytes
        self._classes = vocabulary.classes
        # The instances that a completion may use to fill an array of unique items.
        self._filler_text = "".join(text for instances in graph.instances if len(instances) > 1 for text in instances)
        self._lookahead = functools.lru_cache(2048)(self._compute_lookahead)
        self.start = GuardState(self._finder.parser.start(), graph.instances[ROOT_NODE][0].encode())

    def advance(self, state: GuardState, data: bytes, budget: RemainingBudget | None) -> GuardState | None:
        """The state after `data`, or None if no completion follows it. A completion within the budget is preferred."""
        parser_state, _ = self._lookahead(state.parser_state, data)
        completions = self._completions_after(state, data)
        if parser_state is None or not completions:
            return None
        within_budget = (completion for completion in completions if budget is None or budget.covers(completion))
        return GuardState(parser_state, next(within_budget, completions[0]))

    def filter_mask(self, state: GuardState, mask: Mask, budget: RemainingBudget | None) -> tuple[Mask, Mask]:
        """Returns the tokens of `mask` that keep the reply valid, and those of them that also keep it within budget.

        If the budget removes no token, the two are one object.
        """
        parser_state = state.parser_state
        to_check = mask
        if budget is None and not parser_state.level.is_guarded:
            # The grammar is exact here, so a token can be wrong only if it goes on into a guarded container.
            to_check = mask & self._classes.entering_container(parser_state.in_quotes)
            if not to_check.any():
                return mask, mask
        longest_first = self._classes.longest_first
        tokens = longest_first[unpacked(to_check, len(self._token_bytes))[longest_first]]
        verdicts = self._verdicts(state, tokens, budget)

        valid = mask
        if (verdicts == _INVALID).any():
            valid = self._without(mask, tokens[verdicts == _INVALID])
        if (verdicts == _OVER_BUDGET).any():
            return valid, self._without(mask, tokens[verdicts != _ALLOWED])
        return valid, valid

    def _without(self, mask: Mask, tokens: NDArray[np.intp]) -> Mask:
        removed = np.zeros(len(self._token_bytes), np.bool_)
        removed[tokens] = True
        return mask & ~packed(removed)

    def _compute_lookahead(self, parser_state: ParserState, data: bytes) -> tuple[ParserState | None, bytes | None]:
        """The parser state after `data`, and a shortest completion from there."""
        next_state = self._finder.parser.consume_bytes(parser_state, data)
        if next_state is None:
            return None, None
        return next_state, self._finder.shortest_completion(next_state)

    def _completions_after(self, state: GuardState, data: bytes) -> list[bytes]:
        """Up to two completions after `data`: one from a new search, and the rest of the known one if that fits."""
        _, searched = self._lookahead(state.parser_state, data)
        completions = [] if searched is None else [searched]
        if state.completion.startswith(data):
            completions.append(state.completion[len(data) :])
        return completions

    def _verdicts(
        self, state: GuardState, tokens: NDArray[np.intp], budget: RemainingBudget | None
    ) -> NDArray[np.int8]:
        """The verdict on each of `tokens`, which are sorted longest first. One token is tried for each class."""
        class_ids = self._class_ids(state, tokens)
        # The longest token represents its class, being the least likely to repeat an earlier item or key. Of several
        # assignments to one index, the last one stays.
        representatives = np.full(class_ids.max(initial=0) + 1, -1)
        representatives[class_ids[::-1]] = tokens[::-1]
        class_verdicts = np.full(len(representatives), _INVALID, np.int8)
        for class_id in np.flatnonzero(representatives >= 0).tolist():
            token = representatives.item(class_id)
            completions = self._completions_after(state, self._token_bytes[token])
            if completions:
                is_within_budget = budget is None or self._is_within_budget(state, token, completions, budget)
                class_verdicts[class_id] = _ALLOWED if is_within_budget else _OVER_BUDGET
        return class_verdicts[class_ids]

    def _is_within_budget(
        self, state: GuardState, token: int, completions: list[bytes], budget: RemainingBudget
    ) -> bool:
        """Whether the budget covers one of the completions, for every token in the class of `token`.

        Tokens that end in the middle of a character share a class, though some take more tokens than others to finish.
        So the class is charged one token for each byte that it lacks.
        """
        if not state.completion.startswith(self._token_bytes[token]):
            budget = budget._replace(tokens=budget.tokens - self._classes.missing_bytes.item(token))
        return any(map(budget.covers, completions))

    def _class_ids(self, state: GuardState, tokens: NDArray[np.intp]) -> ClassIds:
        """The class of each of `tokens` in this state."""
        parser_state = state.parser_state
        if len(tokens) <= _MAX_TOKENS_TRIED_SINGLY or parser_state.partial_char:
            return np.arange(len(tokens), dtype=np.int32)
        if not parser_state.in_quotes:
            return self._classes.outside_quotes[tokens]

        # A limit on length would make each position a new state, and each length of token a class. It can be left out
        # where no token reaches it, or where the grammar's mask has already applied it.
        is_applied_by_grammar = not parser_state.level.is_guarded and len(parser_state.candidates) <= 1
        reach = 0 if is_applied_by_grammar else self._classes.max_stem_length
        regexes = tuple(without_max_length(rest, above=reach) for _, rest in parser_state.candidates)
        class_ids = self._classes.inside_quotes(regexes).copy()
        singled_out = list(self._tokens_to_try_singly(state))
        class_ids[singled_out] = class_ids.max() + 1 + np.arange(len(singled_out))
        return class_ids[tokens]

    def _tokens_to_try_singly(self, state: GuardState) -> set[int]:
        """Inside quotes, the tokens whose exact text matters, so that no other token can stand for them.

        They either follow the known completion, or keep this string equal to one that it may have to differ from.
        """
        parser_state = state.parser_state
        max_length = self._classes.max_stem_length
        completion = state.completion.decode()
        continuations = {completion}
        lexeme = parser_state.text[parser_state.lexeme_start :]
        if lexeme:
            other_text = parser_state.text[: parser_state.lexeme_start] + completion + self._filler_text
            start = other_text.find(lexeme)
            while start >= 0:
                end = start + len(lexeme)
                continuations.add(other_text[end : end + max_length])
                start = other_text.find(lexeme, start + 1)

        stems = {text.partition('"')[0][:max_length] for text in continuations}
        by_stem = self._classes.tokens_by_stem
        tokens = {token for stem in stems for end in range(len(stem) + 1) for token in by_stem.get(stem[:end], ())}
        if not all(map(str.isascii, stems)):  # a token that ends in the middle of a character may follow one too
            tokens.update(np.flatnonzero(self._classes.missing_bytes).tolist())
        return tokens
