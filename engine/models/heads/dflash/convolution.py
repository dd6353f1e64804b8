"""DFlash2's layers, which have a short convolution over the block before and after each half."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.engine.models.heads.dflash.config import DFlashConfig
from surefoot.engine.models.layers.base import DecoderLayer
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.layers.stack import LocalLayerStack
from surefoot.errors import ModelError
from surefoot.kernels.paging import CacheSize
from surefoot.kernels.types import PagedBatch

_BEFORE, _AFTER = range(2)


class _Convolutions:
    """The norm and the two causal convolutions around one half of a layer. Each row adds to their weights."""

    def __init__(self, reader: LayerReader, config: DFlashConfig, prefix: str, norm_name: str) -> None:
        hidden_size = config.architecture.hidden_size
        num_groups, remainder = divmod(hidden_size, config.conv_group_size)
        if remainder:
            name = reader.weights.model_name
            raise ModelError(f"the conv_group_size of {name!r} does not divide its hidden_size; restore config.json")
        self.norm = reader.norm(norm_name, hidden_size)
        self._block_size = config.block_size
        base = reader.weights.tensor(f"{prefix}.base_kernel", 2, config.conv_taps, hidden_size)
        # [2, taps, groups, group size]
        self._base = base.to(reader.kernels.device, torch.float32, copy=True).unflatten(2, (num_groups, -1))
        self._projection = reader.linear(f"{prefix}.kernel_projection", 2 * config.conv_taps * num_groups, hidden_size)

    def row_weights(self, normed: Tensor) -> Tensor:
        """[rows, hidden] -> [seqs, block, 2, taps, groups, 1]"""
        return self._projection(normed).view(-1, self._block_size, *self._base.shape[:3], 1)

    def apply(self, side: int, x: Tensor, row_weights: Tensor) -> Tensor:
        """[rows, hidden] -> the same. Nothing before a block's first row is read."""
        blocks = x.view(-1, self._block_size, *self._base.shape[2:])
        out = torch.zeros_like(blocks)
        for tap, base in enumerate(self._base[side]):
            earlier = functional.pad(blocks, (0, 0, 0, 0, tap, 0))[:, : self._block_size]
            out.addcmul_(base + row_weights[:, :, side, tap], earlier)
        return out.view(x.shape)


class ConvolvedLayerStack(LocalLayerStack):
    """Runs each half of a layer by itself, between its convolutions. The layers must come without their norms."""

    def __init__(
        self, reader: LayerReader, config: DFlashConfig, layers: Sequence[DecoderLayer], prefixes: Sequence[str]
    ) -> None:
        super().__init__(reader.kernels, layers)
        self._convolutions = [
            _Convolutions(reader, config, f"{prefix}.{name}", f"{prefix}.{norm_name}")
            for prefix in prefixes
            for name, norm_name in (("attention_conv", "input_layernorm"), ("mlp_conv", "post_attention_layernorm"))
        ]

    def allocate_cache(self, size: CacheSize) -> None:
        super().allocate_cache(size)
        self._halves = [
            (self._kernels.op_list(ops), len(ops))
            for layer, cache in zip(self.layers, self.caches, strict=True)
            for ops in (layer.mixer.ops(cache), layer.feed_forward)
        ]

    def __call__(self, x: Tensor, batch: PagedBatch, start: int, end: int, residual: Tensor | None = None) -> Tensor:
        for index in range(2 * start, 2 * end):
            convolutions = self._convolutions[index]
            op_list, num_ops = self._halves[index]
            normed = self._kernels.rms_norm(x, convolutions.norm)
            row_weights = convolutions.row_weights(normed)
            convolved = convolutions.apply(_BEFORE, normed, row_weights)
            output = op_list(convolved, torch.zeros_like(x), batch, 0, num_ops)
            x = x + convolutions.apply(_AFTER, output, row_weights)
        return x
