"""The device tables that sampling reads. A request owns one row, its slot, from admission until it leaves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from surefoot.kernels.runtime.memory import lazy_zeros, upload
from surefoot.sampling.params import SamplingParams

MAX_STOP_IDS = 256
MAX_PHRASES = 1024
MAX_PHRASE_TOKENS = 32


@dataclass(frozen=True)
class SamplingMetadata:
    """One reply's sampling options, resolved to token ids."""

    params: SamplingParams
    seed: int
    prompt_length: int
    coupled: bool  # whether drafts are drawn with the target's own noise
    stop_ids: Sequence[int] = ()
    min_tokens: int = 0
    constrained: bool = False
    bad_words: Sequence[Sequence[int]] = ()
    exempt_tokens: list[int] = field(default_factory=list)  # the tokens of the reply so far that penalties do not count
    processor_errors: dict[int, Exception] = field(default_factory=dict)  # by the position that was being scored

    @cached_property
    def penalties(self) -> tuple[float, float, float]:
        return self.params.repetition_penalty, self.params.frequency_penalty, self.params.presence_penalty

    @cached_property
    def penalized(self) -> bool:
        return self.penalties != (1, 0, 0)

    @cached_property
    def phrases(self) -> list[Sequence[int]]:
        """The bad words that take several tokens. The others are a bias of -inf."""
        return [word for word in self.bad_words if len(word) > 1]

    @cached_property
    def longest_phrase(self) -> int:
        return max(map(len, self.phrases), default=0)

    @cached_property
    def biased(self) -> bool:
        return bool(self.params.logit_bias or self.params.allowed_token_ids or len(self.phrases) < len(self.bad_words))


class SlotState:
    """Only `admit` and `Kernels.commit` change what is confirmed. Drafts are staged past a slot's length, where they
    are simply overwritten, so a rejection needs no undoing.

    One more slot, the spare, holds a text of one token for the dummies that pad a batch.
    """

    def __init__(self, slots: int, max_length: int, vocab_size: int, device: torch.device) -> None:
        def table(dtype: torch.dtype, *shape: int) -> Tensor:
            return lazy_zeros((slots + 1, *shape), dtype, device)

        self.device = device
        self.vocab_size = vocab_size
        self.pad_slot = slots
        self.tokens = table(torch.int64, max_length)
        self.lengths = table(torch.int64)
        self.prompt_lengths = table(torch.int64)
        self.seeds = table(torch.int64)
        self.greedy = table(torch.bool)
        self.coupled = table(torch.bool)
        self.truncation_params = table(torch.float32, 4)  # as Kernels.truncate takes it
        self.penalties = table(torch.float32, 3)  # as Kernels.penalize takes it
        self.biased = table(torch.bool)
        self.min_lengths = table(torch.int64)
        self.phrase_lengths = table(torch.int64, MAX_PHRASES)
        # The tables below are written only for requests that use them. The others' rows are stale, and have no effect.
        self.counts = table(torch.int32, vocab_size)  # as Kernels.penalize takes it
        self.bias = table(torch.float32, vocab_size)
        self.constrained = table(torch.bool)
        self.stop_ids = table(torch.int64, MAX_STOP_IDS)  # padded by repeating the first
        self.phrases = table(torch.int64, MAX_PHRASES, MAX_PHRASE_TOKENS)  # each last token first
        self.admit(
            self.pad_slot, [0], SamplingMetadata(SamplingParams(temperature=0), seed=0, prompt_length=1, coupled=True)
        )

    def admit(self, slot: int, tokens: Sequence[int], sampling: SamplingMetadata) -> None:
        """`tokens` is the prompt, and after a preemption the reply so far too."""
        params, device = sampling.params, self.device
        known = upload(tokens, device)
        self.tokens[slot, : len(tokens)] = known
        # Assigning a number to one element would wait for the device.
        self.lengths[slot].fill_(len(tokens))
        self.prompt_lengths[slot].fill_(sampling.prompt_length)
        self.seeds[slot].fill_(sampling.seed)
        self.greedy[slot].fill_(greedy := params.temperature == 0)
        self.coupled[slot].fill_(sampling.coupled)
        temperature = 0 if greedy else max(params.temperature, torch.finfo(torch.float32).tiny)
        top_k = params.top_k if 0 < params.top_k < self.vocab_size else 0
        self.truncation_params[slot] = upload([temperature, params.min_p, top_k, params.top_p], device, torch.float32)
        self.penalties[slot] = upload(sampling.penalties, device, torch.float32)
        self.biased[slot].fill_(sampling.biased)
        self.min_lengths[slot].fill_(sampling.min_tokens and sampling.prompt_length + sampling.min_tokens)
        self.phrase_lengths[slot] = 0
        if sampling.penalized:
            counts = self.counts[slot].zero_().index_fill_(0, known[: sampling.prompt_length], 1)
            reply = known[sampling.prompt_length :]
            counts.index_add_(0, reply, torch.full_like(reply, 2, dtype=torch.int32))
            exempt_tokens = upload(sampling.exempt_tokens, device)
            counts.index_add_(0, exempt_tokens, torch.full_like(exempt_tokens, -2, dtype=torch.int32))
        if sampling.biased:
            self.bias[slot] = upload(self._bias_of(sampling), device)
        if sampling.min_tokens:
            self.constrained[slot].fill_(sampling.constrained)
            self.stop_ids[slot] = sampling.stop_ids[0]
            self.stop_ids[slot, : len(sampling.stop_ids)] = upload(sampling.stop_ids, device)
        if sampling.phrases:
            padded = [[*reversed(phrase), *[0] * (MAX_PHRASE_TOKENS - len(phrase))] for phrase in sampling.phrases]
            self.phrases[slot, : len(padded)] = upload(padded, device)
            self.phrase_lengths[slot, : len(padded)] = upload([len(p) for p in sampling.phrases], device)

    def _bias_of(self, sampling: SamplingMetadata) -> Tensor:
        """Allowed ids, one-token bad words and logit_bias in one vector: -inf stays -inf whatever is added."""
        allowed, logit_bias = sampling.params.allowed_token_ids, sampling.params.logit_bias or {}
        bias = torch.full((self.vocab_size,), -math.inf if allowed else 0.0, dtype=torch.float32)
        bias[allowed or []] = 0
        bias[list(logit_bias)] += torch.tensor(list(logit_bias.values()), dtype=torch.float32)
        bias[[word[0] for word in sampling.bad_words if len(word) == 1]] = -math.inf
        return bias

    def stage(self, slots: Tensor, offsets: Tensor, drafts: Tensor) -> None:
        """Lays drafts, each so far after its slot's confirmed tokens."""
        self.tokens[slots, self.lengths[slots] + offsets] = drafts

    def staged(self, slots: Tensor, count: int) -> Tensor:
        return self.tokens[slots[:, None], self.lengths[slots][:, None] + torch.arange(count, device=self.device)]
