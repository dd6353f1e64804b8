"""The logits pipeline: the one path from logits to the distribution that is sampled, for target and drafter alike."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.transfer import upload
from surefoot.kernels.types import Bias, Masks, Penalties, Roles
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.sampling.processors import LogitsProcessor, Prefixes
from surefoot.sampling.slot_state import SlotState

ProcessorErrors = dict[tuple[int, int], Exception]
"""What users' logits processors raised, by the slot and the position that was being scored."""


class PipelineFlags(NamedTuple):
    """Which parts of the pipeline a batch uses, and at what size. Equal flags issue the same ops."""

    bias: bool = False
    penalties: bool = False
    penalty_draft_len: int = 0  # draft tokens that penalties count
    num_bad_phrases: int = 0
    bad_phrase_len: int = 0
    num_stop_ids: int = 0  # that min_tokens bans
    min_tokens_under_grammar: bool = False
    truncate: bool = False
    processors: Sequence[Sequence[LogitsProcessor]] = ()  # for each row, or empty if no row has any

    @classmethod
    def of(cls, samplings: Sequence[SamplingMetadata], max_offset: int) -> Self:
        """The flags for these sequences' logits, none of which follow more than `max_offset` draft tokens.

        It leaves out `processors`, which depend on the rows.
        """
        truncate = any(sampling.params.temperature for sampling in samplings)
        samplings = [sampling for sampling in samplings if not sampling.only_truncates]
        if not samplings:
            return cls(truncate=truncate)
        has_penalties = any(sampling.has_penalties for sampling in samplings)
        with_min_tokens = [sampling for sampling in samplings if sampling.min_tokens]
        return cls(
            bias=any(sampling.has_bias for sampling in samplings),
            penalties=has_penalties,
            penalty_draft_len=max_offset if has_penalties else 0,
            num_bad_phrases=max(len(sampling.bad_phrases) for sampling in samplings),
            bad_phrase_len=max(sampling.max_bad_phrase_len for sampling in samplings),
            num_stop_ids=max((len(sampling.stop_ids) for sampling in with_min_tokens), default=0),
            min_tokens_under_grammar=any(sampling.constrained for sampling in with_min_tokens),
            truncate=truncate,
        )

    @classmethod
    def for_graphs(cls, max_offset: int) -> Self:
        """The flags that graphs are captured with. The kernels skip the rows that do not use a part."""
        return cls(bias=True, penalties=True, penalty_draft_len=max_offset, truncate=True)


class LogitRows(NamedTuple):
    """What each row of logits predicts: the token that follows its slot's confirmed tokens and `offset` drafts."""

    slots: Tensor  # [rows]
    offsets: Tensor  # [rows]
    masks: Masks | None = None
    roles: Roles | None = None


class LogitsPipeline:
    """Applies masks, biases, penalties, bans, users' processors, temperature and truncation, in that order.

    The row at offset j treats the first j draft tokens as part of the reply, so it gets the scores that plain
    decoding would get at that position.
    """

    def __init__(self, kernels: Kernels, slot_state: SlotState) -> None:
        self._kernels = kernels
        self._state = slot_state
        self._processor_errors: ProcessorErrors = {}

    def __call__(self, logits: Tensor, rows: LogitRows, flags: PipelineFlags) -> Tensor:
        """Turns [rows, vocab] logits, in place, into scores whose softmax is the distribution to sample."""
        state = self._state
        bias = Bias(state.bias, state.has_bias) if flags.bias else None
        penalties = self._penalties(rows, flags.penalty_draft_len) if flags.penalties else None
        self._kernels.adjust(logits, rows.slots, rows.masks, bias, penalties)
        # No penalty moves -inf, so it makes no difference that the bans come after the penalties.
        if flags.num_bad_phrases:
            self._ban_bad_phrases(logits, rows, flags)
        if flags.num_stop_ids:
            self._apply_min_tokens(logits, rows, flags)
        if flags.processors:
            self._apply_processors(logits, rows, flags.processors)
            self._kernels.adjust(logits, rows.slots, rows.masks, None, None)  # a processor may undo the mask
        if flags.truncate:
            self._kernels.truncate(logits, state.truncation_params[rows.slots])
        return logits

    def take_processor_errors(self) -> ProcessorErrors:
        """Returns what processors have raised since the last call."""
        errors = self._processor_errors
        self._processor_errors = {}
        return errors

    def _prefixes(self, slots: Tensor, offsets: Tensor) -> Prefixes:
        state = self._state
        return Prefixes(state.tokens, slots, state.lengths[slots] + offsets, state.prompt_lengths[slots])

    def _penalties(self, rows: LogitRows, draft_len: int) -> Penalties:
        state = self._state
        drafts = state.read_drafts(rows.slots, draft_len)  # [rows, draft_len]
        is_counted = torch.arange(draft_len, device=state.device) < rows.offsets[:, None]
        penalizable = None
        if rows.roles is not None:  # penalties leave the keys and punctuation of JSON alone
            is_counted &= rows.roles.counts(drafts)
            own_roles = rows.roles.paths.gather(1, rows.offsets[:, None])[:, 0]
            penalizable = Masks(rows.roles.words, own_roles)
        return Penalties(state.penalties, state.token_counts, drafts, is_counted, penalizable)

    def _ban_bad_phrases(self, logits: Tensor, rows: LogitRows, flags: PipelineFlags) -> None:
        """Bans a phrase's last token wherever the reply ends with the rest of the phrase."""
        state = self._state
        prefixes = self._prefixes(rows.slots, rows.offsets)
        phrases = state.bad_phrases[rows.slots, : flags.num_bad_phrases, : flags.bad_phrase_len]  # [rows, phrases, len]
        needed = state.bad_phrase_lens[rows.slots, : flags.num_bad_phrases] - 1  # the tokens before the last
        recent = prefixes.last(flags.bad_phrase_len - 1).flip(1)  # [rows, len - 1], the latest first
        matched = (phrases[:, :, 1:] == recent[:, None]).cumprod(2).sum(2)  # [rows, phrases]
        is_banned = (matched >= needed) & (needed > 0) & (needed <= prefixes.output_lengths[:, None])
        logits.scatter_add_(1, phrases[:, :, 0], logits.new_zeros(is_banned.shape).masked_fill_(is_banned, -math.inf))

    def _apply_min_tokens(self, logits: Tensor, rows: LogitRows, flags: PipelineFlags) -> None:
        """Bans the stop tokens until min_tokens, except where a grammar allows nothing else."""
        state = self._state
        stop_ids = state.stop_ids[rows.slots, : flags.num_stop_ids]
        stop_logits = logits.gather(1, stop_ids)
        is_early = state.lengths[rows.slots] + rows.offsets < state.min_lengths[rows.slots]
        logits.scatter_(1, stop_ids, stop_logits.masked_fill(is_early[:, None], -math.inf))
        if flags.min_tokens_under_grammar:
            must_stop = state.constrained[rows.slots] & (logits.amax(1) == -math.inf)
            logits.scatter_(1, stop_ids, stop_logits.masked_fill((is_early & ~must_stop)[:, None], -math.inf))

    def _apply_processors(
        self, logits: Tensor, rows: LogitRows, processors: Sequence[Sequence[LogitsProcessor]]
    ) -> None:
        """Runs users' processors. Rows that have the same object at the same index of their lists share one call."""
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, row_processors in enumerate(processors):
            for index, processor in enumerate(row_processors):
                groups[index, id(processor)].append(row)
        for (index, _), group in sorted(groups.items()):
            self._call_processor(processors[group[0]][index], logits, rows, group)

    def _call_processor(self, processor: LogitsProcessor, logits: Tensor, rows: LogitRows, group: list[int]) -> None:
        """Runs one processor on a group of rows. A row for which it raises becomes NaN.

        That fails the row's sequence only if the row is sampled, which a row after a rejected draft token never is.
        """
        indices = upload(group, self._state.device)
        slots = rows.slots[indices]
        prefixes = self._prefixes(slots, rows.offsets[indices])
        try:
            result = processor(logits.index_select(0, indices), prefixes)
            if not isinstance(result, Tensor) or result.shape != (len(group), logits.shape[1]):
                raise TypeError("it must return a tensor of the shape that it was given")
            logits.index_copy_(0, indices, result.to(logits))
        except Exception as error:
            if len(group) == 1:
                logits[group[0]] = math.nan
                self._processor_errors[int(slots[0]), int(prefixes.lengths[0])] = error
                return
            for row in group:  # find the rows that fail by themselves
                self._call_processor(processor, logits, rows, [row])
