"""Device functions that several kernels share."""

import triton
import triton.language as tl

from surefoot.kernels.triton.launch import IS_INTERPRETED

INF = tl.constexpr(float("inf"))
_IS_INTERPRETED = tl.constexpr(IS_INTERPRETED)
_BFLOAT16_NAN = tl.constexpr(0x7FC0)


@triton.jit
def program_id64(axis: tl.constexpr) -> tl.tensor:
    """The program id as int64, so that offsets computed from it cannot overflow."""
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def downcast(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """Rounds float32 to the dtype that `pointer` points to."""
    if _IS_INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:
        # The interpreter's cast truncates, so round to nearest even on the bits.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, _BFLOAT16_NAN)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(pointer.dtype.element_ty)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + a @ b in float32, without TF32."""
    if _IS_INTERPRETED:
        # The interpreter multiplies bfloat16's bits as integers, and its float32 rounding depends on a row's place in
        # the tile. Going through float64 avoids both.
        product = tl.dot(a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        result = acc + product.to(tl.float32)
    else:
        result = tl.dot(a, b, acc, input_precision="ieee")
    return result
