"""Decodes the layers of AWQ, GPTQ and AutoRound, which store `qweight`, `qzeros` and `scales` with inputs first."""

import torch
from torch import Tensor

from surefoot.engine.models.weights.quantized.config import QuantConfig
from surefoot.engine.models.weights.quantized.layer import FLOAT_DTYPES, StoredLayer, integer_matrix, unpack
from surefoot.kernels.quantization import QuantizedMatrix

TENSOR_NAMES = frozenset({"qweight", "qzeros", "scales", "g_idx"})
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs lies
_CHUNK_COLUMNS = 16  # transposed and unpacked at a time, so that the temporaries stay in cache


def decode(layer: StoredLayer) -> QuantizedMatrix:
    """GPTQ packs `qweight` along the inputs, and AWQ along the outputs."""
    scales = layer.get("scales", FLOAT_DTYPES, [None, None]).T  # [outputs, groups]
    outputs, groups = scales.shape
    qweight = layer.get("qweight", [torch.int32], [None, None])
    qzeros = layer.get("qzeros", [torch.int32], [groups, None])
    bits = layer.bits("qzeros", outputs, words=qzeros.shape[1])
    if qweight.shape[1] == outputs:
        fields = unpack(qweight.T, bits)
        zero_points = _gptq_zero_points(qzeros, bits, layer.config)[:, :outputs].T
    elif qweight.shape[1] * 8 == outputs and bits == 4:
        fields = _unpack_awq(qweight)
        zero_points = _unpack_awq(qzeros)
    else:
        raise layer.misfit("qweight")
    block = layer.block_shape("scales", scales.shape, fields.shape)
    order = layer.column_order("g_idx", fields.shape[1], group_size=block[1])
    return integer_matrix(fields, zero_points, bits, scales, block, order)


def _unpack_awq(packed: Tensor) -> Tensor:
    """[n, outputs / 8] int32 -> [outputs, n] uint8."""
    fields = packed.new_empty((packed.shape[1], 8, len(packed)), dtype=torch.uint8)
    for columns, rows in zip(packed.split(_CHUNK_COLUMNS, dim=1), fields.split(_CHUNK_COLUMNS), strict=True):
        words = columns.contiguous().T.contiguous()
        for output, nibble in enumerate(_AWQ_NIBBLES):
            rows[:, output] = words >> 4 * nibble  # the cast keeps the low byte
        rows &= 15
    return fields.flatten(0, 1)


def _gptq_zero_points(qzeros: Tensor, bits: int, config: QuantConfig) -> Tensor:
    """[groups, words] int32 -> [groups, outputs] uint8."""
    if not config.zero_points_are_less_one:
        return unpack(qzeros, bits)
    if config.zero_points_borrow:
        one_in_each_field = sum(1 << shift for shift in range(0, 32, bits))
        return unpack(qzeros + one_in_each_field, bits)
    return unpack(qzeros, bits).add_(1).bitwise_and_(2**bits - 1)
