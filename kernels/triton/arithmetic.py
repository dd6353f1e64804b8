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


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Its error is absolute, at about 2e-7. Triton's own is a library call, which the interpreter lacks."""
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def and_or(a: tl.tensor, MASK: tl.constexpr, b: tl.tensor) -> tl.tensor:
    """a & MASK | b for int32, in one instruction. The compiler takes two if `b` is a constant too."""
    if _IS_INTERPRETED:
        result = a & MASK | b
    else:
        operands = [a, tl.full([], MASK, tl.int32), b]
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    return result


@triton.jit
def select_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Four of the 8 bytes of two int32s, as an int32. Each low nibble of `selectors` names one, from 0 to 7."""
    if _IS_INTERPRETED:
        source = high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)
        result = tl.zeros_like(selectors)
        for byte in tl.static_range(4):
            result |= (source >> (selectors >> 4 * byte & 7) * 8 & 0xFF).to(tl.int32) << 8 * byte
    else:
        operands = [low, high, selectors]
        result = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    return result
