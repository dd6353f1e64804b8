"""Decodes the layers of compressed-tensors, FP8 and ModelOpt: `weight` or `weight_packed`, and a grid of scales."""

import torch
from torch import Tensor

from surefoot.engine.models.weights.quantized.layer import (
    FLOAT_DTYPES,
    BadLayerError,
    StoredLayer,
    build_matrix,
    ceil_div,
    integer_matrix,
    unpack,
)
from surefoot.kernels.quantization import FP4_LEVELS, QuantizedMatrix

TENSOR_NAMES = frozenset(
    {
        "weight",
        "weight_packed",
        "weight_shape",
        "weight_scale",
        "weight_scale_inv",  # it multiplies too, despite its name
        "weight_zero_point",
        "weight_g_idx",
        "weight_global_scale",  # NVFP4 as compressed-tensors writes it: this divides the scales
        "weight_scale_2",  # NVFP4 as ModelOpt writes it: this multiplies them
    }
)
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # a byte e stands for 2^(e - 127)
_CODE_DTYPES = (torch.int32, torch.int8, torch.uint8, torch.float8_e4m3fn)


def decode(layer: StoredLayer) -> QuantizedMatrix:
    """The dtype of the codes tells the format."""
    codes = layer.get("weight_packed" if "weight_packed" in layer else "weight", _CODE_DTYPES, [None, None])
    if codes.dtype == torch.int32:
        return _decode_packed_integers(layer, codes)
    if codes.dtype == torch.int8:
        return _decode_integers(layer, codes.view(torch.uint8) + 128, bits=8)
    for name in ("weight_zero_point", "weight_g_idx"):
        if name in layer and layer.tensors[name].float().any():
            raise BadLayerError(f"it has a {name}, which its float weights have no use for")
    return _decode_float4(layer, codes) if codes.dtype == torch.uint8 else _decode_float8(layer, codes)


def _decode_packed_integers(layer: StoredLayer, words: Tensor) -> QuantizedMatrix:
    outputs, inputs = layer.get("weight_shape", [torch.int64, torch.int32], [2]).tolist()
    if outputs != len(words):
        raise BadLayerError(f"its weight_shape gives {outputs} rows, and its weight_packed has {len(words)}")
    bits = layer.bits("weight_packed", inputs, words=words.shape[1])
    return _decode_integers(layer, unpack(words, bits)[:, :inputs], bits)


def _decode_integers(layer: StoredLayer, fields: Tensor, bits: int) -> QuantizedMatrix:
    """`fields` is [outputs, inputs] uint8: the signed integers plus 2^(bits - 1)."""
    scales, block = _read_scales(layer, fields.shape)
    order = layer.column_order("weight_g_idx", fields.shape[1], group_size=block[1])
    return integer_matrix(fields, _read_zero_points(layer, scales.shape, bits), bits, scales, block, order)


def _read_zero_points(layer: StoredLayer, grid: torch.Size, bits: int) -> Tensor | None:
    """A uint8 for each scale, shifted as the fields are. They are stored packed along the outputs, or a byte each."""
    name = "weight_zero_point"
    if name not in layer and not layer.config.needs_zero_points:
        return None
    stored = layer.get(name, [torch.int32, torch.int8])
    if stored.dtype == torch.int32:
        words = layer.get(name, [torch.int32], [ceil_div(grid[0] * bits, 32), grid[1]])
        return unpack(words.T, bits)[:, : grid[0]].T
    if _as_grid(stored).shape != grid:
        raise layer.misfit(name)
    shifted = _as_grid(stored).int() + (1 << (bits - 1))
    if shifted.min() < 0 or shifted.max() >= 1 << bits:
        raise BadLayerError(f"its {name} does not fit in {bits} bits")
    return shifted.to(torch.uint8)


def _decode_float8(layer: StoredLayer, codes: Tensor) -> QuantizedMatrix:
    integers = codes.view(torch.int8)
    if integers.max() == 0x7F or codes.view(torch.uint8).max() == 0xFF:
        raise BadLayerError("it has a weight that is NaN")
    scales, block = _read_scales(layer, codes.shape)
    return build_matrix(integers, scales.float(), block, bits=8, is_float8=True)


def _decode_float4(layer: StoredLayer, pairs: Tensor) -> QuantizedMatrix:
    codes = unpack(pairs, 4).view(torch.int8)
    scales, block = _read_scales(layer, codes.shape)
    is_mxfp4 = layer.tensors[_scale_name(layer)].dtype in _EXPONENT_DTYPES
    if not is_mxfp4 and "weight_global_scale" not in layer and "weight_scale_2" not in layer:
        raise BadLayerError("it lacks NVFP4's global scale, weight_global_scale or weight_scale_2")
    halves = scales / 2  # the levels are doubled
    return build_matrix(codes, halves, block, bits=4, is_signed=False, levels=FP4_LEVELS)


def _scale_name(layer: StoredLayer) -> str:
    return "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"


def _read_scales(layer: StoredLayer, shape: torch.Size) -> tuple[Tensor, tuple[int, int]]:
    """The grid of scales, with any global scale folded in, and the shape of the block that each one covers."""
    name = _scale_name(layer)
    scales = _as_grid(layer.get(name, [*FLOAT_DTYPES, torch.float8_e4m3fn, *_EXPONENT_DTYPES]))
    block = layer.block_shape(name, scales.shape, shape)
    if scales.dtype in _EXPONENT_DTYPES:
        scales = scales.view(torch.float8_e8m0fnu).float().bfloat16()  # which has the same exponents
    elif scales.dtype == torch.float8_e4m3fn:
        scales = scales.float()
    if "weight_global_scale" in layer:
        scales = scales.float() / _read_number(layer, "weight_global_scale")
    if "weight_scale_2" in layer:
        scales = scales.float() * _read_number(layer, "weight_scale_2")
    return scales, block


def _read_number(layer: StoredLayer, name: str) -> Tensor:
    number = layer.get(name, FLOAT_DTYPES)
    if number.numel() != 1:
        raise layer.misfit(name)
    if not number.isfinite().all():
        raise BadLayerError(f"its {name} is not finite")
    return number.float().view(1, 1)


def _as_grid(tensor: Tensor) -> Tensor:
    """One number, or one for each row, may be stored with fewer than two dimensions."""
    return tensor.reshape(-1, 1) if tensor.ndim < 2 else tensor
