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
from surefoot.sampling.state import SamplingMetadata, SlotState


def _rounded_up(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


class PipelineFlags(NamedTuple):
    """Which parts of the pipeline some row uses, and at what size. It settles the ops that are issued."""

    bias: bool = False
    penalties: bool = False
    depth: int = 0  # drafts that penalties look at
    phrases: int = 0
    phrase_tokens: int = 0
    stop_ids: int = 0  # that min_tokens holds back
    may_be_cornered: bool = False
    truncate: bool = False
    samplings: Sequence[
        SamplingMetadata
    ] = ()  # one for each row if any has a custom processor, which only the host can run

    @classmethod
    def of(cls, samplings: Sequence[SamplingMetadata], depth: int) -> Self:
        """`depth` is at least the largest offset."""
        penalties, delaying = any(sampling.penalized for sampling in samplings), [r for r in samplings if r.min_tokens]
        return cls(
            bias=any(sampling.biased for sampling in samplings),
            penalties=penalties,
            depth=depth * penalties,
            phrases=_rounded_up(max(len(sampling.phrases) for sampling in samplings)),
            phrase_tokens=_rounded_up(max(sampling.longest_phrase for sampling in samplings)),
            stop_ids=_rounded_up(max((len(sampling.stop_ids) for sampling in delaying), default=0)),
            may_be_cornered=any(sampling.constrained for sampling in delaying),
            truncate=any(sampling.params.temperature for sampling in samplings),
            samplings=samplings if any(sampling.params.logits_processors for sampling in samplings) else (),
        )


class LogitRows(NamedTuple):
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

    def __call__(self, logits: Tensor, rows: LogitRows, needs: PipelineFlags) -> Tensor:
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
        if needs.samplings:
            self._run_custom(logits, rows, needs.samplings)
            self.kernels.adjust(logits, rows.slots, rows.masks, None, None)  # they may have raised what is forbidden
        if needs.truncate:
            self.kernels.truncate(logits, state.truncation_params[rows.slots])
        return logits

    def _prefixes(self, slots: Tensor, offsets: Tensor) -> Prefixes:
        state = self.state
        return Prefixes(state.tokens, slots, state.lengths[slots] + offsets, state.prompt_lengths[slots])

    def _penalties(self, rows: LogitRows, depth: int) -> Penalties:
        state, roles = self.state, rows.roles
        drafts = state.staged(rows.slots, depth)
        counted, subject = torch.arange(depth, device=state.device) < rows.offsets[:, None], None
        if roles is not None:
            counted &= roles.counts(drafts)
            subject = Masks(roles.words, roles.paths.gather(1, rows.offsets[:, None])[:, 0])
        return Penalties(state.penalties, state.counts, drafts, counted, subject)

    def _ban_phrases(self, logits: Tensor, rows: LogitRows, needs: PipelineFlags) -> None:
        """Bans a phrase's last token wherever the reply ends with the rest of it."""
        prefixes = self._prefixes(rows.slots, rows.offsets)
        phrases = self.state.phrases[rows.slots, : needs.phrases, : needs.phrase_tokens]  # [rows, phrases, tokens]
        needed = self.state.phrase_lengths[rows.slots, : needs.phrases] - 1  # tokens before the last
        agrees = phrases[:, :, 1:] == prefixes.last(needs.phrase_tokens - 1).flip(1)[:, None]
        banned = (agrees.cumprod(2).sum(2) >= needed) & (needed > 0) & (needed <= prefixes.output_lengths[:, None])
        logits.scatter_add_(1, phrases[:, :, 0], logits.new_zeros(banned.shape).masked_fill_(banned, -math.inf))

    def _delay_stop(self, logits: Tensor, rows: LogitRows, needs: PipelineFlags) -> None:
        """Bans the stop tokens until min_tokens, except where a grammar has left nothing else."""
        state = self.state
        stops = state.stop_ids[rows.slots, : needs.stop_ids]
        before = logits.gather(1, stops)
        early = state.lengths[rows.slots] + rows.offsets < state.min_lengths[rows.slots]
        logits.scatter_(1, stops, before.masked_fill(early[:, None], -math.inf))
        if needs.may_be_cornered:
            cornered = state.constrained[rows.slots] & (logits.amax(1) == -math.inf)
            logits.scatter_(1, stops, before.masked_fill((early & ~cornered)[:, None], -math.inf))

    def _run_custom(self, logits: Tensor, rows: LogitRows, samplings: Sequence[SamplingMetadata]) -> None:
        """Requests that share a processor object, at the same place in their lists, share a call to it."""
        users: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, sampling in enumerate(samplings):
            for place, processor in enumerate(sampling.params.logits_processors):
                users[place, id(processor)].append(row)
        for (place, _), chosen in sorted(users.items()):
            processor = samplings[chosen[0]].params.logits_processors[place]
            self._call(processor, logits, rows, {row: samplings[row] for row in chosen})

    def _call(
        self, processor: LogitsProcessor, logits: Tensor, rows: LogitRows, chosen: dict[int, SamplingMetadata]
    ) -> None:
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
            for row, sampling in chosen.items():
                if len(chosen) > 1:
                    self._call(processor, logits, rows, {row: sampling})
                else:
                    logits[row] = math.nan
                    sampling.processor_errors[int(prefixes.lengths[0])] = error
