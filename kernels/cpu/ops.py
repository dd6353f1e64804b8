"""The compiled twins of the reference ops. They use as many threads as torch does."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor, int32, int64

from surefoot.kernels.base import Kernels
from surefoot.kernels.cpu.bindings import AVX512_BF16, address, check
from surefoot.kernels.cpu.layers import CPU, CpuAttention, CpuLinear, CpuStack
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.types import Attention, AttentionSpec, Bias, Layer, Linear, Masks, Projection, Stack


class CpuKernels(Kernels):
    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        super().__init__(CPU)
        self.name = name
        self._library = library

    def linear(self, projection: Projection, gate: Projection | None = None) -> Linear:
        return CpuLinear(self._library, projection, gate, self.name == AVX512_BF16)

    def attention(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> Attention:
        return CpuAttention(self._library, spec, num_blocks, dtype)

    def cached_numbers(self, spec: AttentionSpec) -> int:
        padding = -spec.head_dim % BLOCK_SIZE  # of values, to whole sheets
        return spec.kv_heads * (2 * spec.head_dim + padding)

    def stack(self, layers: Sequence[Layer], attentions: Sequence[Attention]) -> Stack:
        return CpuStack(self._library, layers, attentions)

    def mask(self, logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
        self._library.sf_mask(
            address(logits), *logits.shape, address(masks, int32), address(mask_rows, int64), torch.get_num_threads()
        )

    def add_bias(self, logits: Tensor, slots: Tensor, bias: Bias) -> None:
        rows = bias.is_used[slots].nonzero()[:, 0]
        logits.index_add_(0, rows, bias.table.index_select(0, slots[rows]))

    def penalize(
        self,
        logits: Tensor,
        slots: Tensor,
        penalties: Tensor,
        counts: Tensor,
        drafts: Tensor,
        counted: Tensor,
        subject: Masks | None = None,
    ) -> None:
        self._library.sf_penalize(
            address(logits),
            *logits.shape,
            address(slots, int64),
            address(penalties),
            address(counts, int32),
            address(drafts, int64),
            address(counted, torch.bool),
            drafts.shape[1],
            address(subject.words if subject else None, int32),
            address(subject.rows if subject else None, int64),
            torch.get_num_threads(),
        )

    def truncate(self, logits: Tensor, truncation_params: Tensor) -> None:
        check(
            self._library.sf_truncate(
                address(logits), *logits.shape, address(truncation_params), torch.get_num_threads()
            )
        )

    def log_softmax(self, scores: Tensor) -> Tensor:
        out = torch.empty_like(scores)
        self._library.sf_log_softmax(address(out), address(scores), *scores.shape, torch.get_num_threads())
        return out

    def uniform(self, seeds: Tensor, counters: Tensor) -> Tensor:
        out = torch.empty(seeds.shape, dtype=torch.float32)
        self._library.sf_uniform(address(out), address(seeds, int64), address(counters, int64), out.numel())
        return out

    def draw(self, scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
        tokens, faults = torch.empty_like(seeds), torch.empty_like(seeds, dtype=torch.uint8)
        self._library.sf_draw(
            address(tokens, int64),
            address(faults, torch.uint8),
            address(scores),
            *scores.shape,
            address(seeds, int64),
            address(counters, int64),
            address(greedy, torch.bool),
            torch.get_num_threads(),
        )
        return tokens, faults

    def find_ngram(
        self, tokens: Tensor, slots: Tensor, lengths: Tensor, length_bound: int, shortest: int, longest: int
    ) -> Tensor:
        starts = torch.empty_like(slots)
        self._library.sf_find_ngram(
            address(starts, int64),
            address(tokens, int64),
            tokens.shape[1],
            address(slots, int64),
            address(lengths, int64),
            len(slots),
            shortest,
            longest,
        )
        return starts
