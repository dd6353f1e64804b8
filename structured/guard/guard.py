"""Removes from a grammar's mask the tokens after which the reply has no completion, or none within its budget."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from surefoot.structured.guard.cache import BoundedCache
from surefoot.structured.guard.completion import CompletionFinder
from surefoot.structured.guard.lexeme_bounds import COMMON_BYTES
from surefoot.structured.guard.liveness import is_live
from surefoot.structured.guard.parser import ShapeParser
from surefoot.structured.guard.quote_masks import QuoteMasks, split_quotes
from surefoot.structured.guard.reserve import Reserve
from surefoot.structured.guard.state import ParserState
from surefoot.structured.guard.suspects import Check, Suspects
from surefoot.structured.guard.token_classes import Grouping, Scope
from surefoot.structured.json_schema.shapes import ROOT_NODE, ShapeGraph
from surefoot.structured.quotes.span_regex import SpanRegex
from surefoot.structured.tokens.bitmask import Mask, allowed_tokens, allows, set_bit
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.work_limit import OutOfTime, WorkLimit, checkpoint, may_defer

_CACHED_STATES = 1024
_CACHED_COSTS = 128
_MAX_CACHED_TEXT = 256
_HEAD_BYTES = 24

Result = TypeVar("Result")


class GuardState(NamedTuple):
    """The guard's state for one sequence."""

    parser_state: ParserState
    finder: CompletionFinder
    known_completion: bytes | None = None  # kept only near the end of a budget
    deferred: "Callable[[], GuardState | None] | None" = None  # the rest of the `advance` that led here, if it was slow

    def settled(self) -> "GuardState":
        """This state, with any deferred work done."""
        settled = self if self.deferred is None else self.deferred()
        if settled is None:
            raise RuntimeError("the search for a way to complete the value gave up")
        return settled

    @property
    def completion(self) -> bytes:
        """One text that completes the reply. It is empty exactly if the reply is complete."""
        completion = self.find_completion()
        if completion is None:
            raise RuntimeError("the search for a way to complete the value gave up")
        return completion

    def find_completion(self) -> bytes | None:
        """The same, or None if the search gives up. Under a budget, a token that follows it is always allowed."""
        if self.deferred is not None:
            return self.settled().find_completion()
        if self.known_completion is not None:
            return self.known_completion
        return self.finder.shortest_completion(self.parser_state)


class RemainingBudget(NamedTuple):
    minimal_tokenizer: MinimalTokenizer
    tokens: int  # how many are left after the one that is being chosen

    def covers(self, text: bytes | None) -> bool:
        if text is None:
            return False
        checkpoint()
        # Completions differ mostly near their start. Counting that by bytes leaves a rest whose encoding is cached.
        num_head_bytes = _HEAD_BYTES + len(text) % _HEAD_BYTES
        if num_head_bytes < self.tokens < len(text) and _has_common_bytes(self.minimal_tokenizer):
            is_head_common = not text[:num_head_bytes].translate(None, COMMON_BYTES)
            if is_head_common and self.minimal_tokenizer.fits(text[num_head_bytes:], self.tokens - num_head_bytes):
                return True
        return self.minimal_tokenizer.fits(text, self.tokens)

    def covers_any_text(self, max_bytes: float) -> bool:
        """Whether it covers every text of `COMMON_BYTES` up to this length, at one token for each byte."""
        return max_bytes <= self.tokens and _has_common_bytes(self.minimal_tokenizer)


class _Trials(NamedTuple, Generic[Result]):
    """What came of trying one token of each class of a `Grouping`, and each token that was singled out."""

    by_class: dict[int, Result]
    by_token: dict[int, Result]


class _Refusal(NamedTuple):
    """The tokens to remove from a mask, as `TokenClasses.all_but` takes them."""

    classes: tuple[int, ...]
    tokens: tuple[int, ...]
    spared: tuple[int, ...]


class _Cost(NamedTuple):
    """What must fit in the budget after a token."""

    completion: bytes | None
    extra_tokens: int


class _Costs(NamedTuple):
    trials: _Trials[_Cost]
    distinct: set[_Cost]
    max_bytes: float


class Guard:
    """The guard for one schema and vocabulary. It keeps no sequence's state, so all sequences share its caches."""

    def __init__(self, graph: ShapeGraph, vocabulary: Vocabulary) -> None:
        self._finder = CompletionFinder(graph)
        self._parser = self._finder.parser
        self._token_bytes = vocabulary.grammar_bytes
        self._classes = vocabulary.classes
        self._suspects = Suspects(self._parser, self._classes, self._token_bytes)
        self._reserve = Reserve(graph, self._finder, self._classes.max_brackets, self._classes.max_value_bytes)
        vocabulary.minimal_tokenizer().encode(b"{}")  # builds its tables here, off the engine's thread
        self._is_grammar_exact = not graph.guarded_nodes
        # The instances that a completion may use to fill an array of unique items.
        self._filler_text = "".join(text for instances in graph.instances if len(instances) > 1 for text in instances)
        self._cached_step = functools.lru_cache(_CACHED_STATES)(self._compute_step)
        self._refusals = BoundedCache[_Refusal](_CACHED_STATES)
        self._costs = BoundedCache[_Costs](_CACHED_COSTS)
        self._quote_masks = self._prepare_quotes(graph, vocabulary) if graph.quote_nodes else None
        self.start = GuardState(self._parser.start(), self._finder, graph.instances[ROOT_NODE][0].encode())

    def _prepare_quotes(self, graph: ShapeGraph, vocabulary: Vocabulary) -> QuoteMasks:
        quote_masks = QuoteMasks(self._parser, vocabulary.token_table, vocabulary.size)
        for node in graph.quote_nodes:
            for _, regex in self._parser.scalars_of(node):
                if isinstance(regex, SpanRegex):
                    quote_masks.prepare(regex)
        return quote_masks

    @property
    def parser(self) -> ShapeParser:
        return self._parser

    def advance(self, state: GuardState, data: bytes, budget: RemainingBudget | None) -> GuardState | None:
        """The state after `data`, or None if no completion follows it. A completion within the budget is preferred.

        What the grammar enforces may be left for the grammar to refuse.
        """
        try:
            return self._advance(state, data, budget)
        except OutOfTime:
            if not may_defer():
                raise
        with WorkLimit():  # parsing alone is quick
            after = self._parser.consume_bytes(state.parser_state, data)
        deferred = functools.cache(lambda: self._advance(state, data, budget))
        return None if after is None else GuardState(after, self._finder, deferred=deferred)

    def _advance(self, state: GuardState, data: bytes, budget: RemainingBudget | None) -> GuardState | None:
        before = state.parser_state
        if budget is None or self._is_far(before, budget):
            after = self._step(before, data)
            return None if after is None else GuardState(after, self._finder)

        after = self._parser.consume_bytes(before, data)
        if after is None:
            return None
        completion = self._finder.shortest_completion(after)
        if not budget.covers(completion):
            known = state.find_completion()
            if known is not None and known.startswith(data):
                completion = known[len(data) :]
        return None if completion is None else GuardState(after, self._finder, completion)

    def filter_mask(self, state: GuardState, mask: Mask, budget: RemainingBudget | None) -> tuple[Mask, Mask]:
        """Returns the tokens of `mask` that keep the reply valid, and those of them that also keep it within budget.

        `mask` must be the grammar's. If the budget removes no token, the two results are one object.
        """
        if state.deferred is not None:
            state = state.settled()
        valid = mask if self._is_grammar_exact else self._valid_tokens(state.parser_state, mask)
        if budget is None or self._is_far(state.parser_state, budget):
            return valid, valid
        return valid, self._tokens_within_budget(state, valid, budget)

    def _is_far(self, state: ParserState, budget: RemainingBudget) -> bool:
        """Whether the budget is sure to cover a completion after any token."""
        return budget.covers_any_text(self._reserve.after_any_token(state.level))

    def _step(self, state: ParserState, data: bytes) -> ParserState | None:
        """The parser state after `data`, if it has a completion."""
        return self._cached_step(state, data) if _may_recur(state) else self._compute_step(state, data)

    def _compute_step(self, state: ParserState, data: bytes) -> ParserState | None:
        after = self._parser.consume_bytes(state, data)
        return after if after is not None and is_live(self._finder, after) else None

    def _valid_tokens(self, state: ParserState, mask: Mask) -> Mask:
        as_quote, as_other = split_quotes(state) if state.level.traits.has_quotes else (None, state)
        if as_quote is None:
            return self._without_suspects(state, mask)
        valid = self._valid_in_quote(as_quote, mask)
        return valid if as_other is None else valid | self._without_suspects(as_other, mask)

    def _valid_in_quote(self, state: ParserState, mask: Mask) -> Mask:
        assert self._quote_masks is not None
        valid = self._quote_masks.tokens(state, mask, lambda closed, suffix: self._step(closed, suffix) is not None)
        doubtful: Iterable[int] = ()
        if state.level.traits.needs_search:
            doubtful = allowed_tokens(valid)
        elif state.level.must_differ:
            doubtful = self._suspects.repeating_tokens(state)
        for token in doubtful:
            if allows(valid, token) and not self._is_valid(state, token):
                set_bit(valid, token, False)
        return valid

    def _without_suspects(self, state: ParserState, mask: Mask) -> Mask:
        check = self._suspects.check_for_validity(state)
        grouping = self._classes.group(mask, check.scope, check.regexes)
        key = check.state, grouping.serial
        refusal = self._refusals.get(key)
        if refusal is None:
            refusal = self._compute_refusal(check, grouping)
            if _may_recur(check.state):
                self._refusals.put(key, refusal)
        return mask & self._classes.all_but(grouping, *refusal) if refusal.classes or refusal.tokens else mask

    def _compute_refusal(self, check: Check, grouping: Grouping) -> _Refusal:
        later_text = self._later_text(check.state) if check.state.level.traits.needs_search else ""
        singled_out = self._suspects.singled_out(check, grouping, later_text)
        if check.class_state is None:
            return _refusal(_try_tokens(check.state, grouping, singled_out, self._is_valid), bool)
        key = check.class_state, grouping.serial
        of_classes = self._refusals.get(key)
        if of_classes is None:
            of_classes = _refusal(_try_tokens(check.class_state, grouping, set(), self._is_valid), bool)
            self._refusals.put(key, of_classes)
        tokens = tuple([token for token in singled_out if not self._is_valid(check.state, token)])
        return _Refusal(of_classes.classes, tokens, tuple(singled_out.difference(tokens)))

    def _is_valid(self, state: ParserState, token: int) -> bool:
        checkpoint()
        return self._compute_step(state, self._token_bytes[token]) is not None

    def _tokens_within_budget(self, state: GuardState, valid: Mask, budget: RemainingBudget) -> Mask:
        check = self._suspects.check_of_all(state.parser_state, is_for_budget=True)
        if split_quotes(check.state)[1] is None:
            check = Check(check.state, Scope.EACH)
        grouping = self._classes.group(valid, check.scope, check.regexes)
        costs = self._costs_of(check, grouping, valid)
        if budget.covers_any_text(costs.max_bytes):
            return valid
        covered = {
            cost
            for cost in costs.distinct
            if RemainingBudget(budget.minimal_tokenizer, budget.tokens - cost.extra_tokens).covers(cost.completion)
        }
        if len(covered) == len(costs.distinct):
            return valid

        within_budget = valid & self._classes.all_but(grouping, *_refusal(costs.trials, covered.__contains__))
        known = state.find_completion() or b""
        for token in self._classes.prefixes_of(known):
            if allows(valid, token) and budget.covers(known[len(self._token_bytes[token]) :]):
                set_bit(within_budget, token, True)
        return valid if (within_budget == valid).all() else within_budget

    def _costs_of(self, check: Check, grouping: Grouping, valid: Mask) -> _Costs:
        key = check.state, grouping.serial
        costs = self._costs.get(key)
        if costs is None:
            singled_out = self._suspects.singled_out(check, grouping, self._later_text(check.state))
            as_quote, as_other = split_quotes(check.state)
            if as_quote is not None and as_other is not None:
                singled_out.update(allowed_tokens(self._valid_in_quote(as_quote, valid)))
            trials = _try_tokens(check.state, grouping, singled_out, self._cost)
            distinct = {*trials.by_class.values(), *trials.by_token.values()}
            costs = _Costs(trials, distinct, max(map(_max_tokens, distinct), default=0))
            if _may_recur(check.state):
                self._costs.put(key, costs)
        return costs

    def _cost(self, state: ParserState, token: int) -> _Cost:
        """The cost of every token in the class of `token`.

        Tokens that end in the middle of a character share a class, though some take more tokens than others to finish.
        So the class is charged one token for each byte that it lacks.
        """
        checkpoint()
        after = self._parser.consume_bytes(state, self._token_bytes[token])
        completion = None if after is None else self._finder.shortest_completion(after)
        return _Cost(completion, self._classes.missing_bytes[token])

    def _later_text(self, state: ParserState) -> str:
        """Text with the keys and items that a completion from here may use."""
        if not state.in_quotes or not state.text:
            return ""
        completion = self._finder.shortest_completion(state) or b""
        filler_text = self._filler_text if state.level.traits.keeps_text else ""
        return state.lexeme + completion.decode(errors="ignore") + filler_text


def _try_tokens(
    state: ParserState, grouping: Grouping, singled_out: set[int], try_token: Callable[[ParserState, int], Result]
) -> _Trials[Result]:
    by_class = {}
    for index, tokens in enumerate(grouping.classes):
        for token in tokens:
            if token not in singled_out:
                by_class[index] = try_token(state, int(token))
                break
    return _Trials(by_class, {token: try_token(state, token) for token in singled_out})


def _may_recur(state: ParserState) -> bool:
    """Whether to cache by the state. One that holds many items or keys, a long key or a quote is large, and is rare."""
    for _, rest in state.candidates if state.level.traits.has_quotes else ():
        if isinstance(rest, SpanRegex) and not rest.is_at_start:
            return False
    return state.level.may_recur and len(state.text) <= _MAX_CACHED_TEXT


def _refusal(trials: _Trials[Result], is_allowed: Callable[[Result], bool]) -> _Refusal:
    classes = tuple([index for index, result in trials.by_class.items() if not is_allowed(result)])
    tokens = tuple([token for token, result in trials.by_token.items() if not is_allowed(result)])
    spared = tuple(trials.by_token.keys() - tokens) if classes else ()
    return _Refusal(classes, tokens, spared)


def _max_tokens(cost: _Cost) -> float:
    """The most tokens that the cost may take, if each of the `COMMON_BYTES` is one."""
    if cost.completion is None or cost.completion.translate(None, COMMON_BYTES):
        return math.inf
    return len(cost.completion) + cost.extra_tokens


@functools.lru_cache(16)
def _has_common_bytes(tokenizer: MinimalTokenizer) -> bool:
    return all(tokenizer.fits(bytes([byte]), 1) for byte in COMMON_BYTES)
