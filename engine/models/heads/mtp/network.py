"""The network of Qwen3.5's MTP head: one full-attention layer of the target's kind, aligned as an EAGLE head is."""

import torch
from torch import Tensor

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.heads.feature_head import FeatureHead, FinalOutput, HeadParts
from surefoot.engine.models.heads.mtp.checkpoint import MtpCheckpoint
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.reference.layers import rms_norm


class MtpHead(FeatureHead):
    """Drafts from the target's normed output, and feeds back its own normed output."""

    def __init__(
        self, checkpoint: MtpCheckpoint, target: LanguageModel, kernels: Kernels, quant: QuantSpec | None = None
    ) -> None:
        arch = checkpoint.architecture
        reader = LayerReader(checkpoint.weights, arch, kernels, target.dtype, quant, target.context_length)
        make_input = _MtpInput(reader)
        layer = arch.read_layer(reader, "layers.0", max(arch.attention_layers))
        final_norm = reader.norm("norm", arch.hidden_size)
        parts = HeadParts(FinalOutput(target.final_norm), make_input, [layer], final_norm, feedback_norm=final_norm)
        super().__init__(checkpoint, target, reader, parts)


class _MtpInput:
    """Makes the layer's input, which is its residual too: a projection of the normed embedding and feature."""

    def __init__(self, reader: LayerReader) -> None:
        width = reader.architecture.hidden_size
        self._embedding_norm = reader.norm("pre_fc_norm_embedding", width)
        self._feature_norm = reader.norm("pre_fc_norm_hidden", width)
        self._fc = reader.linear("fc", width, 2 * width)

    def __call__(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(
            torch.cat([rms_norm(embedded, self._embedding_norm), rms_norm(features, self._feature_norm)], dim=1)
        )
        return x, x
