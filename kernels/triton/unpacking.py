"""Device functions that dequantize the records of packing.py, in registers.

`records` is a vector of pointers, to the first word of each row's record. Every load is of whole words, which Triton
can copy ahead of the arithmetic, and the compiler merges the loads that a tile's slices have in common.
"""

import triton
import triton.language as tl

from surefoot.kernels.triton import packing
from surefoot.kernels.triton.arithmetic import and_or, select_bytes

PANEL_ROWS = tl.constexpr(packing.PANEL_ROWS)
TILE_INPUTS = tl.constexpr(packing.TILE_INPUTS)
SLICE_INPUTS = tl.constexpr(packing.SLICE_INPUTS)

_FLOAT8_FIELDS = tl.constexpr(0x87F00000 - (1 << 32))  # the sign, exponent and mantissa, where a float32 has them
_FLOAT8_REBIAS = tl.constexpr(2.0**120)  # float32's exponent has a bias of 127, and float8's one of 7


@triton.jit
def _word(records: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    """[rows] int32: the record's bytes from offset AT to the end of that word."""
    return tl.load(records + AT // 4 * PANEL_ROWS) >> (AT % 4 * 8)


@triton.jit
def _int8(records: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    return (_word(records, AT) << 24 >> 24).to(tl.float32)


@triton.jit
def _float(records: tl.tensor, AT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    word = _word(records, AT)
    if LAYOUT.scale_bytes == 4:
        value = word.to(tl.float32, bitcast=True)
    elif LAYOUT.scale_is_bfloat16:
        value = (word << 16).to(tl.float32, bitcast=True)
    else:
        value = word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return value


@triton.jit
def _low_bits(records: tl.tensor, FIRST: tl.constexpr, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """[rows, SLICE_INPUTS] int32: the words with the slice's low bits, shifted right so that those start at PLACE."""
    bit: tl.constexpr = FIRST // SLICE_INPUTS * LAYOUT.low_bits
    word = bit // 32 * SLICE_INPUTS + tl.arange(0, SLICE_INPUTS)
    return tl.load(records[:, None] + word[None, :] * PANEL_ROWS) >> (bit % 32 - PLACE)


@triton.jit
def _add_plane(
    bits: tl.tensor,
    records: tl.tensor,
    positions: tl.tensor,
    AT: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    PLACE: tl.constexpr,
) -> tl.tensor:
    """Sets WIDTH bits from PLACE on, in each of the slice's `bits`, from the plane at AT."""
    fields = _word(records, AT + FIRST * WIDTH // 8)[:, None] >> (positions * WIDTH)[None, :]
    return and_or(fields << PLACE, (2**WIDTH - 1) * 2**PLACE, bits)


@triton.jit
def _bias(PLACE: tl.constexpr) -> tl.tensor:
    """The bits of the float32 2^(23 - PLACE), in which bit PLACE is worth 1.

    Setting an integer's bits there adds it to the float. That avoids a conversion, which has an eighth of the
    throughput of an add.
    """
    return tl.full([], (127 + 23 - PLACE) << 23, tl.int32)


@triton.jit
def _unbias(bits: tl.tensor, zero: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """The integer that was set in `_bias(PLACE)`, less `zero`, as float32."""
    return bits.to(tl.float32, bitcast=True) - (zero + 2 ** (23 - PLACE))


@triton.jit
def _integers(records: tl.tensor, positions: tl.tensor, FIRST: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    # An integer stays where it lies in its half of the word, which saves a shift for each weight.
    place: tl.constexpr = FIRST // SLICE_INPUTS * LAYOUT.low_bits % 16
    bits = _bias(place)
    if LAYOUT.low_bits > 0:
        bits = and_or(_low_bits(records, FIRST, place, LAYOUT), (2**LAYOUT.low_bits - 1) * 2**place, bits)
    if LAYOUT.bits & 2:
        bits = _add_plane(bits, records, positions, LAYOUT.two_bits_at, 2, FIRST, place + LAYOUT.low_bits)
    if LAYOUT.bits & 1:
        bits = _add_plane(bits, records, positions, LAYOUT.one_bit_at, 1, FIRST, place + LAYOUT.bits - 1)
    zero = tl.full([records.shape[0]], -LAYOUT.min_integer, tl.float32)
    if LAYOUT.has_zero_points:
        zero += _int8(records, LAYOUT.offsets_at + FIRST // LAYOUT.block_size)
    return _unbias(bits, zero[:, None], place)


@triton.jit
def _eight_levels(selectors: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    table = tl.full([], TABLE, tl.int64)
    return select_bytes(table.to(tl.int32), (table >> 32).to(tl.int32), selectors)


@triton.jit
def _levels(records: tl.tensor, FIRST: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Looks up the four integers in the slice's half of each word at once. The other three slices share that work."""
    byte: tl.constexpr = FIRST // SLICE_INPUTS % 4
    integers = _low_bits(records, FIRST, 4 * byte, LAYOUT)
    low = _eight_levels(integers & 0x7777, LAYOUT.low_levels)
    high = _eight_levels(integers & 0x7777, LAYOUT.high_levels)
    levels = select_bytes(low, high, and_or(integers >> 1, 0x4444, 0x3210))  # by each integer's top bit
    place: tl.constexpr = byte % 2 * 8
    return _unbias(and_or(levels >> (byte // 2 * 16), 0xFF * 2**place, _bias(place)), 128.0, place)


@triton.jit
def _float8s(records: tl.tensor, FIRST: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Converts by moving bits, as sm_80 has no float8 type."""
    bits = (_low_bits(records, FIRST, 0, LAYOUT) << 24 >> 4) & _FLOAT8_FIELDS
    return bits.to(tl.float32, bitcast=True) * _FLOAT8_REBIAS


@triton.jit
def _factor(
    records: tl.tensor, AT: tl.constexpr, SUB_AT: tl.constexpr, FIRST: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """[rows, 1] float32: the scale or the offset of the group that has input FIRST."""
    factor = _float(records, AT + FIRST // LAYOUT.block_size * LAYOUT.scale_bytes, LAYOUT)
    if LAYOUT.has_sub_scales:
        factor *= _int8(records, SUB_AT + FIRST // LAYOUT.group_size)
    return factor[:, None]


@triton.jit
def dequantize_slice(records: tl.tensor, positions: tl.tensor, FIRST: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """[rows, SLICE_INPUTS] float32: the weights from input FIRST of the records' tile.

    `positions` counts from 0 to SLICE_INPUTS. It must come from a load: Triton dequantizes in the tensor cores' own
    layout only what it can trace back to loads and constants, and would send the rest through shared memory.
    """
    if LAYOUT.is_float8:
        values = _float8s(records, FIRST, LAYOUT)
    elif LAYOUT.has_levels:
        values = _levels(records, FIRST, LAYOUT)
    else:
        values = _integers(records, positions, FIRST, LAYOUT)
    scale = _factor(records, LAYOUT.scales_at, LAYOUT.sub_scales_at, FIRST, LAYOUT)
    if LAYOUT.has_float_offsets:
        offset = _factor(records, LAYOUT.offsets_at, LAYOUT.sub_offsets_at, FIRST, LAYOUT)
        weights = tl.fma(values, tl.broadcast_to(scale, values.shape), tl.broadcast_to(-offset, values.shape))
    else:
        weights = values * scale
    return weights
