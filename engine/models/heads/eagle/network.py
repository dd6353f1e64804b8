"""The networks of EAGLE-1/2 and EAGLE-3."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.heads.eagle.checkpoint import EagleCheckpoint
from surefoot.engine.models.heads.feature_head import FeatureHead, FinalOutput, HeadParts
from surefoot.engine.models.layers.attention import QK_NORM_NAMES, SelfAttention
from surefoot.engine.models.layers.base import DecoderLayer
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.reference.layers import rms_norm


class EagleHead(FeatureHead):
    """An EAGLE-1/2 or EAGLE-3 head, with the options that its config gives."""

    def __init__(
        self, checkpoint: EagleCheckpoint, target: LanguageModel, kernels: Kernels, quant: QuantSpec | None = None
    ) -> None:
        checkpoint.check_tensors()
        config = checkpoint.config
        reader = LayerReader(
            checkpoint.weights, config.architecture, kernels, target.dtype, quant, target.context_length
        )
        is_eagle3 = checkpoint.method == "eagle3"
        make_features = (
            _FusedAuxStates(checkpoint, reader) if config.uses_aux_hidden_states else FinalOutput(target.final_norm)
        )
        make_input = _Eagle3Input(checkpoint, reader) if is_eagle3 else _EagleInput(reader)
        layers = _read_layers(checkpoint, reader, make_input.width)
        final_norm = reader.norm("norm", config.architecture.hidden_size) if is_eagle3 else None
        feedback_norm = final_norm if config.norm_output else None
        parts = HeadParts(make_features, make_input, layers, final_norm, feedback_norm)
        super().__init__(checkpoint, target, reader, parts)


class _FusedAuxStates:
    """Makes the features of EAGLE-3: projects several [rows, target's hidden] states to one [rows, width]."""

    def __init__(self, checkpoint: EagleCheckpoint, reader: LayerReader) -> None:
        config = checkpoint.config
        count = len(checkpoint.aux_layers)
        width = config.target_hidden_size
        self._joint_norm = reader.norm("input_norm", count * width) if config.norm_before_fc else None
        self._norms = [reader.norm(f"fc_norm.{index}", width) for index in range(count)] if config.fc_norm else []
        self._fc = reader.linear("fc", config.architecture.hidden_size, count * width)

    def __call__(self, hidden_states: Sequence[Tensor]) -> Tensor:
        if not self._norms:
            return self._fc(torch.cat(list(hidden_states), dim=1), self._joint_norm)
        if self._joint_norm is not None:
            joined = rms_norm(torch.cat(list(hidden_states), dim=1), self._joint_norm)
            hidden_states = joined.chunk(len(hidden_states), dim=1)
        normed = [rms_norm(state, norm) for state, norm in zip(hidden_states, self._norms, strict=True)]
        return self._fc(torch.cat(normed, dim=1))


class _EagleInput:
    """Makes the first layer's input and residual in EAGLE-1/2. Both are a projection of the embedding and feature."""

    def __init__(self, reader: LayerReader) -> None:
        self.width = reader.architecture.hidden_size
        self._fc = reader.linear("fc", self.width, 2 * self.width)

    def __call__(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(torch.cat([embedded, features], dim=1))
        return x, x


class _Eagle3Input:
    """The same in EAGLE-3. Attention reads the embedding and feature side by side, and the residual is the feature."""

    def __init__(self, checkpoint: EagleCheckpoint, reader: LayerReader) -> None:
        prefix = checkpoint.layer_prefixes[0]
        hidden_size = reader.architecture.hidden_size
        self.width = 2 * hidden_size
        self._embedding_norm = reader.norm(f"{prefix}.input_layernorm", hidden_size)
        self._feature_norm = reader.norm(f"{prefix}.hidden_norm", hidden_size)
        self._norm_before_residual = checkpoint.config.norm_before_residual

    def __call__(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        normed_features = rms_norm(features, self._feature_norm)
        x = torch.cat([rms_norm(embedded, self._embedding_norm), normed_features], dim=1)
        residual = normed_features if self._norm_before_residual else features
        return x, residual


def _read_layers(checkpoint: EagleCheckpoint, reader: LayerReader, input_width: int) -> list[DecoderLayer]:
    """Llama's layers, except that the first one's attention reads `input_width` numbers and has no norm."""
    arch = checkpoint.config.architecture
    layers = []
    for index, prefix in enumerate(checkpoint.layer_prefixes):
        is_first = index == 0
        attention = SelfAttention(
            reader,
            f"{prefix}.self_attn",
            replace(arch.attention_settings(index), qk_norm_names=QK_NORM_NAMES if checkpoint.has_qk_norm else None),
            input_norm=None if is_first else reader.norm(f"{prefix}.input_layernorm", arch.hidden_size),
            inputs=input_width if is_first else arch.hidden_size,
        )
        layers.append(DecoderLayer(attention, arch.read_feed_forward(reader, prefix, index)))
    return layers
