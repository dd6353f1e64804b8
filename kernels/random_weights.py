"""Random matrices in every kind of quantized format, for the tests and for `surefoot selfcheck`."""

import torch
from torch import Tensor

from surefoot.kernels.quantization import FP4_LEVELS, Offset, QuantizedMatrix, QuantSpec

_UNEVEN_LEVELS = (-128, -99, -80, -61, -45, -30, -19, -7, 2, 11, 24, 41, 57, 72, 95, 127)

SAMPLE_SPECS = {
    "q8_0": QuantSpec(8, 32, torch.float16),
    "q4_0": QuantSpec(4, 32, torch.float16),
    "q4_1": QuantSpec(4, 32, torch.float16, is_signed=False, offset=Offset.FLOAT),
    "q5_0": QuantSpec(5, 32, torch.float16),
    "q5_1": QuantSpec(5, 32, torch.float16, is_signed=False, offset=Offset.FLOAT),
    "q2_k": QuantSpec(2, 16, torch.float16, is_signed=False, offset=Offset.FLOAT, groups_per_block=16),
    "q3_k": QuantSpec(3, 16, torch.float16, groups_per_block=16),
    "q4_k": QuantSpec(4, 32, torch.float16, is_signed=False, offset=Offset.FLOAT, groups_per_block=8),
    "q5_k": QuantSpec(5, 32, torch.float16, is_signed=False, offset=Offset.FLOAT, groups_per_block=8),
    "q6_k": QuantSpec(6, 16, torch.float16, groups_per_block=16),
    "iq4_nl": QuantSpec(4, 32, torch.float16, is_signed=False, levels=_UNEVEN_LEVELS),
    "iq4_xs": QuantSpec(4, 32, torch.float16, is_signed=False, levels=_UNEVEN_LEVELS, groups_per_block=8),
    "mxfp4": QuantSpec(4, 32, torch.bfloat16, is_signed=False, levels=FP4_LEVELS),
    "nvfp4": QuantSpec(4, 16, torch.float32, is_signed=False, levels=FP4_LEVELS),
    "awq": QuantSpec(4, 128, torch.float16, is_signed=False, offset=Offset.ZERO_POINT),
    "w4a16": QuantSpec(4, 64, torch.bfloat16),
    "gptq8": QuantSpec(8, 128, torch.float16, offset=Offset.ZERO_POINT),
    "fp8": QuantSpec(8, 128, torch.float32, is_float8=True),
}
"""Each has the structure of the file format that it is named after."""


def random_quantized(spec: QuantSpec, outputs: int, inputs: int, dtype: torch.dtype = torch.float32) -> QuantizedMatrix:
    """A matrix on the CPU that uses the format's whole range of integers. Its weights are below about 1."""
    blocks = -(-inputs // spec.block_size)
    groups = blocks * spec.groups_per_block
    has_sub_scales = spec.groups_per_block > 1
    max_factor = 64 if has_sub_scales else 1

    def integers(*shape: int) -> Tensor:
        return torch.randint(spec.min_integer, spec.min_integer + 2**spec.bits, shape).to(torch.int8)

    def floats(largest: float) -> Tensor:
        return torch.empty(outputs, blocks).uniform_(-largest, largest).to(spec.scale_dtype)

    values = integers(outputs, groups * spec.group_size)
    values[:, inputs:] = 0
    if spec.is_float8:
        values[values.view(torch.float8_e4m3fn).float().isnan()] = 0
    max_value = 448 if spec.is_float8 else max(spec.levels or [2**spec.bits])
    offsets = {Offset.NONE: None, Offset.FLOAT: floats(0.5 / max_factor), Offset.ZERO_POINT: integers(outputs, blocks)}
    sub_scales, sub_offsets = torch.randint(-max_factor, max_factor, (2, outputs, groups), dtype=torch.int8)
    return QuantizedMatrix(
        spec,
        values.unflatten(1, (groups, -1)),
        floats(1 / max_value / max_factor),
        inputs,
        dtype,
        offsets[spec.offset],
        sub_scales if has_sub_scales else None,
        sub_offsets if has_sub_scales and spec.offset is Offset.FLOAT else None,
    )
