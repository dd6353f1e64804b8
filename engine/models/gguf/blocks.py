"""Unpacks GGUF's block types into `QuantizedMatrix`, which holds the same integers and scales.

A type is its block's layout, a `QuantSpec`, and a function from blocks to the matrix's fields. Those functions work on
whole arrays with one long axis, as numpy is many times slower along short ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL
from numpy.typing import NDArray

from surefoot.kernels.quantization import FP4_LEVELS, Offset, QuantizedMatrix, QuantSpec

Array = NDArray[Any]
Blocks = dict[str, Array]  # each field of a run of blocks, as contiguous bytes
Fields = dict[str, Array]  # by the names in `QuantizedMatrix`: bytes that hold int8, or 16-bit floats

_CHUNK_WEIGHTS = 1 << 21  # unpacked at a time, so that the temporaries stay in cache
_F16_SIGN = 0x8000


class BlockType(NamedTuple):
    layout: dict[str, int]  # each field's bytes, in storage order
    spec: QuantSpec
    unpack: Callable[[Blocks], Fields]


def unpack_matrix(block_type: BlockType, rows: Array, dtype: torch.dtype) -> QuantizedMatrix:
    """`rows` is [outputs, bytes], and `dtype` is the float type that the matrix is to stand for."""
    spec = block_type.spec
    layout = np.dtype([(name, f"V{size}") for name, size in block_type.layout.items()])
    blocks = rows.reshape(-1).view(layout)
    chunk_blocks = _CHUNK_WEIGHTS // spec.block_size
    fields: Fields = {}  # each is [blocks, bytes]
    for start in range(0, len(blocks), chunk_blocks):
        chunk = blocks[start : start + chunk_blocks]
        unpacked = block_type.unpack({name: chunk[name].copy().view(np.uint8) for name in block_type.layout})
        for name, values in unpacked.items():
            by_block = values.view(np.int8).reshape(len(chunk), -1)
            if name not in fields:
                fields[name] = np.empty((len(blocks), by_block.shape[1]), np.int8)
            fields[name][start : start + chunk_blocks] = by_block

    tensors = {name: torch.from_numpy(values).view(len(rows), -1) for name, values in fields.items()}
    return QuantizedMatrix(
        spec,
        integers=tensors["integers"].unflatten(1, (-1, spec.group_size)),
        scales=tensors["scales"].view(spec.scale_dtype),
        inputs=tensors["integers"].shape[1],
        dtype=dtype,
        offsets=tensors["offsets"].view(spec.scale_dtype) if "offsets" in tensors else None,
        sub_scales=tensors.get("sub_scales"),
        sub_offsets=tensors.get("sub_offsets"),
    )


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Gives each `bits`-wide field a byte. Each `run` bytes yield all their lowest fields, then all the next."""
    fields_per_byte = 8 // bits
    run_type = np.dtype(f"V{run}")
    spread = np.empty(len(packed) * fields_per_byte, np.uint8)
    for index in range(fields_per_byte):
        field = packed >> (index * bits)
        field &= (1 << bits) - 1
        spread.view(run_type)[index::fields_per_byte] = field.view(run_type)
    return spread


def _join(low: Array, high: Array, low_bits: int) -> Array:
    """Puts `high` above `low`, in place."""
    high *= 1 << low_bits
    low |= high
    return low


def _centred(values: Array, bits: int) -> Array:
    """Subtracts half the range, in place. The bytes wrap around, and so hold int8."""
    values -= 1 << (bits - 1)
    return values


def _negated(halves: Array) -> Array:
    return halves.view(np.uint16) ^ _F16_SIGN


def _five_bits(blocks: Blocks) -> Array:
    return _join(_spread(blocks["q"], 4, 16), np.unpackbits(blocks["h"], bitorder="little"), 4)


def _q8_0(blocks: Blocks) -> Fields:
    return {"integers": blocks["q"], "scales": blocks["d"]}


def _q4_0(blocks: Blocks) -> Fields:
    return {"integers": _centred(_spread(blocks["q"], 4, 16), 4), "scales": blocks["d"]}


def _q4_1(blocks: Blocks) -> Fields:
    return {"integers": _spread(blocks["q"], 4, 16), "scales": blocks["d"], "offsets": _negated(blocks["m"])}


def _q5_0(blocks: Blocks) -> Fields:
    return {"integers": _centred(_five_bits(blocks), 5), "scales": blocks["d"]}


def _q5_1(blocks: Blocks) -> Fields:
    return {"integers": _five_bits(blocks), "scales": blocks["d"], "offsets": _negated(blocks["m"])}


def _iq4_nl(blocks: Blocks) -> Fields:
    return {"integers": _spread(blocks["q"], 4, 16), "scales": blocks["d"]}


def _mxfp4(blocks: Blocks) -> Fields:
    """The scale is 2^(e - 128), to match the doubled levels. As a bfloat16, it is subnormal for the two least e."""
    exponents = blocks["e"].astype(np.uint16)
    scales = np.where(exponents < 2, 0x20 << (exponents & 1), (exponents - 1) << 7)
    return {"integers": _spread(blocks["q"], 4, 16), "scales": scales}


def _q2_k(blocks: Blocks) -> Fields:
    return {
        "integers": _spread(blocks["q"], 2, 32),
        "scales": blocks["d"],
        "offsets": blocks["dmin"],
        "sub_scales": blocks["s"] & 15,
        "sub_offsets": blocks["s"] >> 4,
    }


def _q3_k(blocks: Blocks) -> Fields:
    integers = _join(_spread(blocks["q"], 2, 32), _spread(blocks["h"], 1, 32), 2)
    sub_scales = _join(_spread(blocks["s_low"], 4, 8), _spread(blocks["s_high"], 2, 4), 4)
    return {"integers": _centred(integers, 3), "scales": blocks["d"], "sub_scales": _centred(sub_scales, 6)}


def _six_bit_factors(first_four: Array, last_nibbles: Array) -> Array:
    """A block's eight factors. The last four keep their two high bits on top of the first four."""
    last_four = _join(last_nibbles, first_four >> 6, 4)
    return np.stack([(first_four & 63).view(np.uint32), last_four.view(np.uint32)], axis=1)


def _q4_k(blocks: Blocks) -> Fields:
    return {
        "integers": _spread(blocks["q"], 4, 32),
        "scales": blocks["d"],
        "offsets": blocks["dmin"],
        "sub_scales": _six_bit_factors(blocks["s"], blocks["sm"] & 15),
        "sub_offsets": _six_bit_factors(blocks["m"], blocks["sm"] >> 4),
    }


def _q5_k(blocks: Blocks) -> Fields:
    fields = _q4_k(blocks)
    return {**fields, "integers": _join(fields["integers"], _spread(blocks["h"], 1, 32), 4)}


def _q6_k(blocks: Blocks) -> Fields:
    integers = _join(_spread(blocks["q"], 4, 64), _spread(blocks["h"], 2, 32), 4)
    return {"integers": _centred(integers, 6), "scales": blocks["d"], "sub_scales": blocks["s"]}


def _iq4_xs(blocks: Blocks) -> Fields:
    sub_scales = _join(_spread(blocks["s_low"], 4, 1), _spread(blocks["s_high"], 2, 1), 4)
    return {"integers": _spread(blocks["q"], 4, 16), "scales": blocks["d"], "sub_scales": _centred(sub_scales, 6)}


def _signed(bits: int, group_size: int, groups_per_block: int = 1) -> QuantSpec:
    return QuantSpec(bits, group_size, torch.float16, groups_per_block=groups_per_block)


def _with_offset(bits: int, group_size: int, groups_per_block: int = 1) -> QuantSpec:
    return QuantSpec(bits, group_size, torch.float16, False, Offset.FLOAT, groups_per_block)


def _with_levels(levels: tuple[int, ...], scale_dtype: torch.dtype, groups_per_block: int = 1) -> QuantSpec:
    return QuantSpec(4, 32, scale_dtype, is_signed=False, groups_per_block=groups_per_block, levels=levels)


_K_SCALES = {"d": 2, "dmin": 2, "s": 4, "m": 4, "sm": 4}

BLOCK_TYPES = {
    Type.Q8_0: BlockType({"d": 2, "q": 32}, _signed(8, 32), _q8_0),
    Type.Q4_0: BlockType({"d": 2, "q": 16}, _signed(4, 32), _q4_0),
    Type.Q4_1: BlockType({"d": 2, "m": 2, "q": 16}, _with_offset(4, 32), _q4_1),
    Type.Q5_0: BlockType({"d": 2, "h": 4, "q": 16}, _signed(5, 32), _q5_0),
    Type.Q5_1: BlockType({"d": 2, "m": 2, "h": 4, "q": 16}, _with_offset(5, 32), _q5_1),
    Type.Q2_K: BlockType({"s": 16, "q": 64, "d": 2, "dmin": 2}, _with_offset(2, 16, 16), _q2_k),
    Type.Q3_K: BlockType({"h": 32, "q": 64, "s_low": 8, "s_high": 4, "d": 2}, _signed(3, 16, 16), _q3_k),
    Type.Q4_K: BlockType({**_K_SCALES, "q": 128}, _with_offset(4, 32, 8), _q4_k),
    Type.Q5_K: BlockType({**_K_SCALES, "h": 32, "q": 128}, _with_offset(5, 32, 8), _q5_k),
    Type.Q6_K: BlockType({"q": 128, "h": 64, "s": 16, "d": 2}, _signed(6, 16, 16), _q6_k),
    Type.IQ4_NL: BlockType({"d": 2, "q": 16}, _with_levels(IQ4_NL.kvalues, torch.float16), _iq4_nl),
    Type.IQ4_XS: BlockType(
        {"d": 2, "s_high": 2, "s_low": 4, "q": 128}, _with_levels(IQ4_NL.kvalues, torch.float16, 8), _iq4_xs
    ),
    Type.MXFP4: BlockType({"e": 1, "q": 16}, _with_levels(FP4_LEVELS, torch.bfloat16), _mxfp4),
}
"""The types that stay packed."""
