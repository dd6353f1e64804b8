"""The engine's handle on one sequence's constraint. The work is done by the parts in `matching/`."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.errors import PromptError
from surefoot.structured.backends.interface import BatchRecognizer, Recognizer
from surefoot.structured.guard.guard import Guard
from surefoot.structured.matching.background import BackgroundRecognizer
from surefoot.structured.matching.budget import TokenBudget
from surefoot.structured.matching.grammar_matcher import GrammarMatcher, TokenMask
from surefoot.structured.matching.hints import DraftHints
from surefoot.structured.matching.leading_space import LeadingSpaceMatcher
from surefoot.structured.matching.loops import Loop, LoopDetector
from surefoot.structured.matching.role_tracker import RoleTracker
from surefoot.structured.matching.roles import JsonScanner, Role
from surefoot.structured.matching.slow_masks import MASK_SECONDS, SlowMasks
from surefoot.structured.matching.timer import MaskTimer
from surefoot.structured.reasoning.marker_tokens import MarkerTokens
from surefoot.structured.reasoning.matcher import ReasoningMatcher
from surefoot.structured.tokens.bitmask import Mask, allows, empty_mask, mask_words
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.recognizer import CallRecognizer
from surefoot.structured.tools.syntax import CallSyntax
from surefoot.structured.work_limit import Deadline, OutOfTime, WorkLimit

__all__ = ["Matcher", "MatcherOptions", "TokenMask"]

_NO_HINTS = DraftHints()


@dataclass(frozen=True)
class MatcherOptions:
    """What one request asks of its matchers, besides the grammar."""

    stop_ids: Sequence[int]
    minimal_tokenizer: MinimalTokenizer  # with only the tokens that the request can generate
    close_within: int | None = None  # the token budget, by whose end the reply must be complete
    loop_originals: Sequence[str] | None = None  # set to look for loops: the texts that the reply may be copying
    exempts_structure: bool = False  # whether penalties leave JSON's keys and punctuation alone
    reasoning: MarkerTokens | None = None  # set if the reply may start with reasoning
    max_reasoning_tokens: int | None = None
    max_mask_seconds: float | None = None  # set by an engine, which can go on without a mask that is late


class Matcher:
    """Follows one sequence through its reasoning, if any, and then its grammar, if any.

    Everything that it reports depends only on the tokens consumed so far, so it holds inside a draft as it does
    outside one.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        recognizer: Recognizer | None,
        guard: Guard | None,
        options: MatcherOptions,
        hints: DraftHints = _NO_HINTS,
        mask_timer: MaskTimer | None = None,
        spaced_starts: Mask | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.options = options
        self.hints = hints
        self.mask_timer = mask_timer or MaskTimer()
        self._calls = recognizer if isinstance(recognizer, CallRecognizer) else None
        self._recognizer = recognizer
        self._was_late = False
        self._budget = None
        if options.close_within is not None:
            self._budget = TokenBudget(options.close_within, options.minimal_tokenizer)
        loop_detector = None
        if options.loop_originals is not None and hints.schema_summary is not None:
            loop_detector = LoopDetector(hints.schema_summary, options.loop_originals)
        self._grammar = GrammarMatcher(vocabulary, recognizer, guard, options.stop_ids, self._budget, loop_detector)
        self._reasoning = None
        if options.reasoning is not None:
            self._reasoning = ReasoningMatcher(
                self._grammar,
                options.reasoning,
                options.minimal_tokenizer,
                options.max_reasoning_tokens,
                self._budget,
                needs_answer=self._calls is None or not self._calls.may_be_empty,
            )
        self._leading_space = None
        if vocabulary.adds_leading_space and recognizer is not None and self._reasoning is None:
            self._leading_space = LeadingSpaceMatcher(self._grammar, spaced_starts, self._budget is not None)
        self._outermost = self._reasoning or self._leading_space or self._grammar
        self._is_limited = options.max_mask_seconds is not None
        self.slow_masks = SlowMasks(functools.partial(_compute_mask, self._outermost, recognizer), self.mask_timer)
        self._roles = None
        if options.exempts_structure:
            self._roles = RoleTracker(JsonScanner() if self._calls is None else self._calls.reader)
        self._batch_recognizer: BatchRecognizer | None = None
        if isinstance(recognizer, BatchRecognizer) and not (guard or self._roles):
            self._batch_recognizer = recognizer
        self._stop_ids_with_text = [token for token in options.stop_ids if vocabulary.grammar_bytes[token]]

    @property
    def background(self) -> BackgroundRecognizer | None:
        """The recognizer, or the part of it that decides this position, if that runs in other threads."""
        return _background_of(self._recognizer)

    @property
    def batch_recognizer(self) -> BatchRecognizer | None:
        """The recognizer, if it alone decides the masks from here and its library can compute them in batches."""
        recognizer = self._batch_recognizer
        if recognizer is None or self.slow_masks.needs_head_start or self.slow_masks.ready or not recognizer.can_batch:
            return None
        if self._reasoning is not None and not self._reasoning.reader.is_answering:
            return None
        return None if self._leading_space and self._leading_space.is_at_start else recognizer

    def drops_space_of(self, token: int) -> bool:
        """Whether the next token's leading space is only the tokenizer's, and not part of the reply."""
        return self._leading_space is not None and self._leading_space.drops_space_of(token)

    def begin(self, continued_text: str) -> str:
        """Consumes the start of the reply, which the prompt ends with, and returns the part that is not reasoning.

        Raises unless the reply can be finished from there, and within the token budget.
        """
        data = continued_text.encode()
        self.hints = self.hints._replace(continued_text=data)
        answer = data if self._reasoning is None else self._reasoning.reader.read_prompt(data).answer
        if not self._outermost.consume_prompt_text(data):
            raise PromptError("the message to continue is not the start of anything that fits the constraint; fix it")
        if self._roles is not None:
            self._roles.consume(answer)
        if self._budget is not None and self._grammar.closing_text is not None:
            marker_tokens = () if self._reasoning is None else self._reasoning.remaining_marker_tokens()
            self._budget.check_room_for(self._grammar.closing_text, num_reserved=len(marker_tokens))
        return answer.decode()

    def compute_mask(self, seconds: float = MASK_SECONDS) -> TokenMask:
        """The tokens that may come next. The mask is empty if the grammar library gives up; see `failure`.

        In an engine it is also empty if it would take over `seconds`; see `take_was_late`.
        """
        if not self._is_limited:
            return self._outermost.compute_mask()
        token_mask = self.slow_masks.compute_within(seconds)
        if token_mask is not None:
            return token_mask
        self._was_late = True
        return TokenMask(empty_mask(mask_words(self.vocabulary.size)))

    def consume_token(self, token: int) -> bool:
        """Moves past a token that the mask allowed, other than a stop token. Returns False if it is refused."""
        if self._roles is None:
            return self._consume_allowed(token)
        answer = self._answer_part(token)
        is_allowed = self._consume_allowed(token)
        if is_allowed:
            self._roles.consume(answer)
        return is_allowed

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of the tokens may come next, short of any stop token. It computes no mask, and does not move.

        A mask may still forbid one of them, to keep within a token budget. The count stops short if it takes long.
        """
        tokens = self.grammar_prefix(tokens)
        if not tokens or self.slow_masks.job is not None:
            return 0
        if (recognizer := self.batch_recognizer) is not None:
            return recognizer.count_allowed(tokens)
        num_allowed = 0
        with contextlib.suppress(OutOfTime), Deadline(MASK_SECONDS) if self._is_limited else WorkLimit():
            while num_allowed < len(tokens) and self._outermost.consume_token(tokens[num_allowed]):
                num_allowed += 1
        self._outermost.rollback(num_allowed)
        return num_allowed

    def grammar_prefix(self, tokens: list[int]) -> list[int]:
        """The tokens before the first that is never part of a grammar's text: a stop token or a special token."""
        token_bytes = self.vocabulary.grammar_bytes
        stop_ids = self.options.stop_ids
        for index, token in enumerate(tokens):
            if not token_bytes[token] or token in stop_ids:
                return tokens[:index]
        return tokens

    def ban_stop_tokens(self, masks: Mask) -> None:
        """Corrects [masks, words] from `batch_recognizer`, which takes a stop token that has text for ordinary text."""
        for token in self._stop_ids_with_text:
            masks[:, token >> 5] &= 0xFFFFFFFF ^ (1 << (token & 31))

    def rollback(self, num_tokens: int) -> None:
        if not num_tokens:
            return
        self.slow_masks.ready = None
        self._outermost.rollback(num_tokens)
        if self._roles is not None:
            self._roles.rollback(num_tokens)

    def take_was_late(self) -> bool:
        """Whether a mask has come back empty only because it was not ready in time, since this was last asked."""
        was_late = self._was_late
        self._was_late = False
        return was_late

    @property
    def failure(self) -> str | None:
        """Why the grammar library gave up at this position, if it did."""
        return self._grammar.failure

    @property
    def loop(self) -> Loop | None:
        """The endless repetition that the reply has fallen into. With a token budget, the masks then close it."""
        return self._grammar.loop

    @property
    def is_reasoning(self) -> bool:
        return self._reasoning is not None and self._reasoning.reader.is_reasoning

    def _answer_part(self, token: int) -> bytes:
        """The bytes of the next token that are not reasoning or its end marker."""
        data = self.vocabulary.token_bytes[token]
        return data[1:] if self.drops_space_of(token) else self._answer_in(data)

    def _consume_allowed(self, token: int) -> bool:
        """Consumes a token that the mask allowed. Work that would pass the deadline is left for the next mask."""
        self.slow_masks.ready = None
        if self._is_limited:
            try:
                with Deadline(MASK_SECONDS, may_defer=True):
                    return self._outermost.consume_token(token)
            except OutOfTime:  # in a part that cannot be left for later
                self.slow_masks.note_slow_work()
        return self._outermost.consume_token(token)

    def _answer_in(self, data: bytes) -> bytes:
        return data if self._reasoning is None else self._reasoning.reader.read(data).answer

    @property
    def call_syntax(self) -> CallSyntax | None:
        """What a `CallParser` for the reply needs. None if the reply cannot call tools."""
        return None if self._calls is None else self._calls.reader.syntax

    @property
    def may_be_calling(self) -> bool:
        """Whether the reply is in a tool call, or ends with text that may turn out to start one."""
        return self._calls is not None and self._calls.reader.may_be_calling

    @property
    def has_closed_calls(self) -> bool:
        """Whether the reply has made tool calls, and may end here."""
        return self._calls is not None and self._calls.reader.has_closed_calls

    @property
    def role(self) -> Role:
        """Decides which tokens are penalized at this position."""
        return Role.FREE_TEXT if self._roles is None or self.is_reasoning else self._roles.role

    def is_penalty_exempt(self, token: int) -> bool:
        """Whether penalties would leave `token` uncounted if it came next."""
        role = self.role
        return role is not Role.FREE_TEXT and not allows(self.vocabulary.role_masks[role], token)


def _background_of(recognizer: Recognizer | None) -> BackgroundRecognizer | None:
    if isinstance(recognizer, CallRecognizer):
        recognizer = recognizer.inner_recognizer
    return recognizer if isinstance(recognizer, BackgroundRecognizer) else None


def _compute_mask(
    matcher: GrammarMatcher | ReasoningMatcher | LeadingSpaceMatcher, recognizer: Recognizer | None
) -> TokenMask | None:
    """The matcher's mask, or None if the part of it that runs in other threads is late."""
    background = _background_of(recognizer)
    if background is None:
        return matcher.compute_mask()
    if background.is_busy:  # so it cannot say which tokens it allows
        return None
    num_late = background.num_late
    token_mask = matcher.compute_mask()
    return token_mask if background.num_late == num_late else None
