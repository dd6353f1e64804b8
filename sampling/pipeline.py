"""The one path from logits to the distribution that is sampled, for the target and the drafter alike."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.memory import upload
from surefoot.kernels.types import Bias, Masks, Penalties, Roles
from surefoot.sampling.processors import LogitsProcessor, Prefixes
from surefoot.sampling.state import Recipe, SlotState


def _rounded_up(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


class Needs(NamedTuple):
    """Which parts of the pipeline some row uses, and at what size. It settles the ops that are issued."""

    bias: bool = False
    penalties: bool = False
    depth: int = 0  # drafts that penalties look at
    phrases: int = 0
    phrase_tokens: int = 0
    stop_ids: int = 0  # that min_tokens holds back
    may_be_cornered: bool = False
    shaping: bool = False
    recipes: Sequence[Recipe] = ()  # one for each row if any has a custom processor, which only the host can run

    @classmethod
    def of(cls, recipes: Sequence[Recipe], depth: int) -> Self:
        """`depth` is at least the largest offset."""
        penalties, delaying = any(recipe.penalized for recipe in recipes), [r for r in recipes if r.min_tokens]
        return cls(
            bias=any(recipe.biased for recipe in recipes),
            penalties=penalties,
            depth=depth * penalties,
            phrases=_rounded_up(max(len(recipe.phrases) for recipe in recipes)),
            phrase_tokens=_rounded_up(max(recipe.longest_phrase for recipe in recipes)),
            stop_ids=_rounded_up(max((len(recipe.stop_ids) for recipe in delaying), default=0)),
            may_be_cornered=any(recipe.constrained for recipe in delaying),
            shaping=any(recipe.params.temperature for recipe in recipes),
            recipes=recipes if any(recipe.params.logits_processors for recipe in recipes) else (),
        )


class Rows(NamedTuple):
    """What each row of logits predicts: the token `offset` places after its slot's confirmed tokens."""

    slots: Tensor  # [rows]
    offsets: Tensor  # [rows]
    masks: Masks | None = None
    roles: Roles | None = None


class LogitsPipeline:
    """A pure function of the logits, the slot state, the staged drafts and what the grammar says of each position.

    The row at offset j treats the first j drafts as part of the reply.
    """

    def __init__(self, kernels: Kernels, state: SlotState) -> None:
        self.kernels = kernels
        self.state = state

    def __call__(self, logits: Tensor, rows: Rows, needs: Needs) -> Tensor:
        """Turns [rows, vocab] logits, in place, into scores whose softmax is the distribution to sample."""
        state = self.state
        bias = Bias(state.bias, state.biased) if needs.bias else None
        penalties = self._penalties(rows, needs.depth) if needs.penalties else None
        self.kernels.adjust(logits, rows.slots, rows.masks, bias, penalties)
        # No penalty moves -inf, so it makes no difference that these bans come after them.
        if needs.phrases:
            self._ban_phrases(logits, rows, needs)
        if needs.stop_ids:
            self._delay_stop(logits, rows, needs)
        if needs.recipes:
            self._run_custom(logits, rows, needs.recipes)
            self.kernels.adjust(logits, rows.slots, rows.masks, None, None)  # they may have raised what is forbidden
        if needs.shaping:
            self.kernels.truncate(logits, state.shaping[rows.slots])
        return logits

    def _prefixes(self, slots: Tensor, offsets: Tensor) -> Prefixes:
        state = self.state
        return Prefixes(state.tokens, slots, state.lengths[slots] + offsets, state.prompt_lengths[slots])

    def _penalties(self, rows: Rows, depth: int) -> Penalties:
        state, roles = self.state, rows.roles
        drafts = state.staged(rows.slots, depth)
        counted, subject = torch.arange(depth, device=state.device) < rows.offsets[:, None], None
        if roles is not None:
            counted &= roles.counts(drafts)
            subject = Masks(roles.words, roles.paths.gather(1, rows.offsets[:, None])[:, 0])
        return Penalties(state.penalties, state.counts, drafts, counted, subject)

    def _ban_phrases(self, logits: Tensor, rows: Rows, needs: Needs) -> None:
        """Bans a phrase's last token wherever the reply ends with the rest of it."""
        prefixes = self._prefixes(rows.slots, rows.offsets)
        phrases = self.state.phrases[rows.slots, : needs.phrases, : needs.phrase_tokens]  # [rows, phrases, tokens]
        needed = self.state.phrase_lengths[rows.slots, : needs.phrases] - 1  # tokens before the last
        agrees = phrases[:, :, 1:] == prefixes.last(needs.phrase_tokens - 1).flip(1)[:, None]
        banned = (agrees.cumprod(2).sum(2) >= needed) & (needed > 0) & (needed <= prefixes.output_lengths[:, None])
        logits.scatter_add_(1, phrases[:, :, 0], logits.new_zeros(banned.shape).masked_fill_(banned, -math.inf))

    def _delay_stop(self, logits: Tensor, rows: Rows, needs: Needs) -> None:
        """Bans the stop tokens until min_tokens, except where a grammar has left nothing else."""
        state = self.state
        stops = state.stop_ids[rows.slots, : needs.stop_ids]
        before = logits.gather(1, stops)
        early = state.lengths[rows.slots] + rows.offsets < state.min_lengths[rows.slots]
        logits.scatter_(1, stops, before.masked_fill(early[:, None], -math.inf))
        if needs.may_be_cornered:
            cornered = state.constrained[rows.slots] & (logits.amax(1) == -math.inf)
            logits.scatter_(1, stops, before.masked_fill((early & ~cornered)[:, None], -math.inf))

    def _run_custom(self, logits: Tensor, rows: Rows, recipes: Sequence[Recipe]) -> None:
        """Requests that share a processor object, at the same place in their lists, share a call to it."""
        users: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, recipe in enumerate(recipes):
            for place, processor in enumerate(recipe.params.logits_processors):
                users[place, id(processor)].append(row)
        for (place, _), chosen in sorted(users.items()):
            processor = recipes[chosen[0]].params.logits_processors[place]
            self._call(processor, logits, rows, {row: recipes[row] for row in chosen})

    def _call(self, processor: LogitsProcessor, logits: Tensor, rows: Rows, chosen: dict[int, Recipe]) -> None:
        index = upload(list(chosen), self.state.device)
        prefixes = self._prefixes(rows.slots[index], rows.offsets[index])
        try:
            result = processor(logits.index_select(0, index), prefixes)
            if not isinstance(result, Tensor) or result.shape != (len(chosen), logits.shape[1]):
                raise TypeError("it must return a tensor of the shape that it was given")
            logits.index_copy_(0, index, result.to(logits))
        except Exception as error:
            # Spoil only the rows that fail by themselves. A request ends if it reaches one, which a row that
            # follows a rejected draft never is.
            for row, recipe in chosen.items():
                if len(chosen) > 1:
                    self._call(processor, logits, rows, {row: recipe})
                else:
                    logits[row] = math.nan
                    recipe.processor_errors[int(prefixes.lengths[0])] = error
