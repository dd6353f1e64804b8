"""Small pieces that several kernels share."""

import triton
import triton.language as tl

from surefoot.kernels.triton.launch import IS_INTERPRETED

INF = tl.constexpr(float("inf"))
_IS_INTERPRETED = tl.constexpr(IS_INTERPRETED)


@triton.jit
def program(axis: tl.constexpr) -> tl.tensor:
    """In 64 bits, as every offset that is made from it must be."""
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def narrow(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """float32, rounded to the type that `like` points to."""
    if _IS_INTERPRETED and like.dtype.element_ty == tl.bfloat16:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        narrowed = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = x.to(like.dtype.element_ty)
    return narrowed


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    # The interpreter would multiply bfloat16's bits as integers, and round a float32 row by its place in the tile.
    if _IS_INTERPRETED:
        wide = tl.dot(a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        total = sums + wide.to(tl.float32)
    else:
        total = tl.dot(a, b, sums, input_precision="ieee")
    return total


@triton.jit
def lane_maxima(scores: tl.tensor, vocab: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The highest score in each lane of a row, with NaN as +inf."""
    maxima = tl.full([LANES], -INF, tl.float32)
    for first in range(0, vocab, LANES):
        ids = first + tl.arange(0, LANES)
        x = tl.load(scores + ids, ids < vocab, -INF)
        maxima = tl.maximum(maxima, tl.where(x == x, x, INF))
    return maxima


@triton.jit
def normaliser(scores: tl.tensor, vocab: tl.tensor, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's maximum, and the sum of exp(score - maximum), which is NaN if the row has no softmax."""
    top = tl.max(lane_maxima(scores, vocab, LANES))
    sums = tl.zeros([LANES], tl.float32)
    for first in range(0, vocab, LANES):
        ids = first + tl.arange(0, LANES)
        sums += tl.exp(tl.load(scores + ids, ids < vocab, -INF) - top)
    return top, tl.sum(sums)
