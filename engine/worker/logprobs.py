"""The logprobs of one step, for the requests that asked for them."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from surefoot.engine.core.scheduler import ScheduledSequence
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.models.base import LanguageModel
from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.memory import upload
from surefoot.sampling.logprobs import ROWS_AT_ONCE, Ranked, RankedRows
from surefoot.sampling.params import LogprobsMode
from surefoot.sampling.state import SlotState


class ReplyLogprobs:
    """Keeps the rows of logits that were asked for, before or after the pipeline, until the tokens are known."""

    def __init__(self, replies: Sequence[SequenceState], bounds: Sequence[int]) -> None:
        self._params = {i: r.sampling.params for i, r in enumerate(replies) if r.sampling.params.logprobs is not None}
        self._bounds = bounds
        self._kept: list[Tensor] = []
        self._places: dict[tuple[int, int], int] = {}  # (sequence, offset) -> row among those kept
        self._ranked: RankedRows | None = None

    @property
    def is_wanted(self) -> bool:
        return bool(self._params)

    def keep(self, logits: Tensor, mode: LogprobsMode) -> None:
        if owners := [owner for owner, params in self._params.items() if params.logprobs_mode == mode]:
            firsts = [0, *accumulate(bound + 1 for bound in self._bounds)]
            places = [(owner, offset) for owner in owners for offset in range(self._bounds[owner] + 1)]
            self._kept.append(
                logits.index_select(0, upload([firsts[i] + offset for i, offset in places], logits.device))
            )
            self._places |= {place: row for row, place in enumerate(places, len(self._places))}

    def rank(self, kernels: Kernels, tokens: Tensor) -> None:
        """`tokens` is [sequences, drafts + 1], as committed."""
        if self._kept:
            chosen = tokens[upload(list(self._places), tokens.device).unbind(1)]
            top_count = max(params.logprobs or 0 for params in self._params.values())
            self._ranked, self._kept = RankedRows(kernels, torch.cat(self._kept), chosen, top_count), []

    def of(self, owner: int, count: int) -> list[Iterable[Ranked]]:
        if self._ranked is None or owner not in self._params:
            return []
        return [self._ranked.row(self._places[owner, j], self._params[owner].logprobs or 0) for j in range(count)]


class PromptLogprobs:
    """Scores the prompt tokens that follow the rows of one prefill chunk."""

    def __init__(
        self,
        kernels: Kernels,
        model: LanguageModel,
        state: SlotState,
        work: ScheduledSequence[SequenceState],
        hidden: Tensor,
    ) -> None:
        reply, start = work.sequence, work.start_bound
        self._top_count = reply.sampling.params.prompt_logprobs or 0
        self._parts = []
        end = min(start + work.size, reply.sampling.prompt_length - 1)
        # After a preemption, rows that were scored before it run again.
        for first in range(max(start, reply.unscored_from or 0), end, ROWS_AT_ONCE):
            last = min(first + ROWS_AT_ONCE, end)
            logits = model.logits(hidden[first - start : last - start])
            self._parts.append(
                RankedRows(kernels, logits, state.tokens[work.slot, first + 1 : last + 1], self._top_count)
            )

    def rows(self) -> list[Iterable[Ranked]]:
        return [part.row(row, self._top_count) for part in self._parts for row in range(len(part))]
