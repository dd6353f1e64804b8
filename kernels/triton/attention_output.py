"""What follows the softmax in some families' attention. It is applied once to a row, after any merge of its splits."""

import math

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def apply_sinks_and_gates(
    output: tl.tensor,
    lse: tl.tensor,  # the log-sum-exp of each row's scores, in base 2
    sinks: tl.tensor,  # [heads], or None
    gates: tl.tensor,  # [tokens, gate_stride], whose rows start with the gates; or None
    gate_stride: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Scales the output by the share of the softmax that its sink leaves, and by the sigmoid of its gates.

    `lse`, `token`, `head` and `dims` broadcast to the output's shape.
    """
    if sinks is not None:
        output /= 1 + tl.exp2(tl.load(sinks + head) * _LOG2_E - lse)
    if gates is not None:
        output *= tl.sigmoid(tl.load(gates + token.to(tl.int64) * gate_stride + head * DIM + dims, dims < DIM, 0.0))
    return output
