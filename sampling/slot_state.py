"""Each running sequence's tokens and sampling parameters, as tables on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.runtime.transfer import upload
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.sampling.params import SamplingParams

MAX_STOP_IDS = 256
MAX_BAD_PHRASES = 1024
MAX_BAD_PHRASE_LEN = 32


class SlotState:
    """Tables with one row for each slot. A sequence keeps its slot from admission until it ends or is preempted.

    Only `admit` and `Kernels.commit` change a slot's confirmed tokens. Draft tokens are written past the slot's
    length and overwritten later, so a rejection needs no undoing.

    The last slot, `pad_slot`, holds a text of one token for the sequences that pad a batch.
    """

    def __init__(self, num_slots: int, max_length: int, vocab_size: int, device: torch.device) -> None:
        def table(dtype: torch.dtype, *shape: int) -> Tensor:
            return lazy_zeros((num_slots + 1, *shape), dtype, device)

        self.device = device
        self.vocab_size = vocab_size
        self.pad_slot = num_slots
        self.tokens = table(torch.int64, max_length)
        self.lengths = table(torch.int64)  # confirmed tokens
        self.prompt_lengths = table(torch.int64)
        self.seeds = table(torch.int64)
        self.greedy = table(torch.bool)
        self.coupled = table(torch.bool)
        self.truncation_params = table(torch.float32, 4)  # temperature, min-p, top-k, top-p
        self.penalties = table(torch.float32, 3)  # repetition, frequency, presence
        self.has_bias = table(torch.bool)
        self.min_lengths = table(torch.int64)  # the prompt plus min_tokens, or 0
        self.bad_phrase_lens = table(torch.int64, MAX_BAD_PHRASES)

        # The tables below are written only for sequences that use them. The other rows are stale, and have no effect.
        self.token_counts = table(torch.int32, vocab_size)  # 2 for each time in the reply, plus 1 if in the prompt
        self.bias = table(torch.float32, vocab_size)
        self.constrained = table(torch.bool)
        self.stop_ids = table(torch.int64, MAX_STOP_IDS)  # padded by repeating the first
        self.bad_phrases = table(torch.int64, MAX_BAD_PHRASES, MAX_BAD_PHRASE_LEN)  # each with its last token first

        self._last_bias: tuple[SamplingMetadata | None, Tensor] = (None, self.bias[self.pad_slot])
        self.admit(self.pad_slot, [0], SamplingMetadata(SamplingParams(temperature=0), seed=0, prompt_length=1))

    def admit(
        self, slot: int, tokens: Sequence[int], sampling: SamplingMetadata, exempt_tokens: Sequence[int] = ()
    ) -> None:
        """Fills a slot's rows for a newly scheduled sequence.

        `tokens` is the prompt, followed after a preemption by the reply so far. `exempt_tokens` are those of that
        reply that penalties do not count.
        """
        self.tokens[slot, : len(tokens)] = upload(tokens, self.device)
        # `fill_`, because assigning a number to one element would wait for the device.
        self.lengths[slot].fill_(len(tokens))
        self.prompt_lengths[slot].fill_(sampling.prompt_length)
        self.seeds[slot].fill_(sampling.seed)
        self.greedy[slot].fill_(sampling.params.temperature == 0)
        self.coupled[slot].fill_(sampling.coupled)
        self._set_truncation(slot, sampling.params)
        self._set_penalties(slot, sampling, len(tokens), exempt_tokens)
        self._set_bias(slot, sampling)
        self._set_min_tokens(slot, sampling)
        self._set_bad_phrases(slot, sampling.bad_phrases)

    def write_drafts(self, slots: Tensor, offsets: Tensor, tokens: Tensor) -> None:
        """Writes each token `offset` positions past its slot's confirmed tokens."""
        self.tokens[slots, self.lengths[slots] + offsets] = tokens

    def read_drafts(self, slots: Tensor, count: int) -> Tensor:
        """Returns [slots, count]: what lies just past each slot's confirmed tokens."""
        return self.tokens[slots[:, None], self.lengths[slots][:, None] + torch.arange(count, device=self.device)]

    def _set_truncation(self, slot: int, params: SamplingParams) -> None:
        # A temperature too small for float32 must not round to 0, which means greedy.
        temperature = 0 if params.temperature == 0 else max(params.temperature, torch.finfo(torch.float32).tiny)
        top_k = params.top_k if 0 < params.top_k < self.vocab_size else 0
        row = [temperature, params.min_p, top_k, params.top_p]
        self.truncation_params[slot] = upload(row, self.device, torch.float32)

    def _set_penalties(self, slot: int, sampling: SamplingMetadata, length: int, exempt_tokens: Sequence[int]) -> None:
        self.penalties[slot] = upload(sampling.penalties, self.device, torch.float32)
        if not sampling.has_penalties:
            return
        prompt = self.tokens[slot, : sampling.prompt_length]
        reply = self.tokens[slot, sampling.prompt_length : length]
        exempt = upload(exempt_tokens, self.device)
        counts = self.token_counts[slot].zero_()
        counts.index_fill_(0, prompt, 1)
        counts.index_add_(0, reply, torch.full_like(reply, 2, dtype=torch.int32))
        counts.index_add_(0, exempt, torch.full_like(exempt, -2, dtype=torch.int32))

    def _set_bias(self, slot: int, sampling: SamplingMetadata) -> None:
        """Folds allowed_token_ids, logit_bias and one-token bad words into one vector."""
        self.has_bias[slot].fill_(sampling.has_bias)
        if not sampling.has_bias:
            return
        last, bias = self._last_bias  # the sequences of a request share their params, and so one vector
        if last is None or last.params is not sampling.params or last.bad_words is not sampling.bad_words:
            bias = self._make_bias(sampling)
            self._last_bias = (sampling, bias)
        self.bias[slot] = bias

    def _make_bias(self, sampling: SamplingMetadata) -> Tensor:
        allowed = sampling.params.allowed_token_ids or []
        logit_bias = sampling.params.logit_bias or {}
        bias = torch.full((self.vocab_size,), -math.inf if allowed else 0.0, dtype=torch.float32)
        bias[allowed] = 0
        bias[list(logit_bias)] += torch.tensor(list(logit_bias.values()), dtype=torch.float32)  # -inf stays -inf
        bias[sampling.banned_ids] = -math.inf
        return upload(bias, self.device)

    def _set_min_tokens(self, slot: int, sampling: SamplingMetadata) -> None:
        if not sampling.min_tokens:
            self.min_lengths[slot].fill_(0)
            return
        self.min_lengths[slot].fill_(sampling.prompt_length + sampling.min_tokens)
        self.constrained[slot].fill_(sampling.constrained)
        self.stop_ids[slot] = sampling.stop_ids[0]
        self.stop_ids[slot, : len(sampling.stop_ids)] = upload(sampling.stop_ids, self.device)

    def _set_bad_phrases(self, slot: int, phrases: Sequence[Sequence[int]]) -> None:
        self.bad_phrase_lens[slot] = 0
        if not phrases:
            return
        padded = [[*reversed(phrase), *[0] * (MAX_BAD_PHRASE_LEN - len(phrase))] for phrase in phrases]
        self.bad_phrases[slot, : len(phrases)] = upload(padded, self.device)
        self.bad_phrase_lens[slot, : len(phrases)] = upload([len(phrase) for phrase in phrases], self.device)
