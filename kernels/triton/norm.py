"""The RMS norm, fused with a residual add before it or after it."""

import torch
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import downcast, program_id64
from surefoot.kernels.triton.launch import WARP_SIZE, launch, no_spill_options, specializing, tile_size
from surefoot.kernels.types import Norm

_LANES_PER_WARP = 512
_MAX_WARPS = 16


@specializing("out", "total", "x", "residual", "weight", "width")
def rms_norm_kernel(
    out: tl.tensor,  # [rows, width]
    total: tl.tensor,  # [rows, width] out, with `adds_residual`: x + residual
    x: tl.tensor,
    residual: tl.tensor,
    adds_residual: tl.tensor,  # not a constexpr: with one build, the norm's bits cannot depend on who did the add
    weight: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Normalizes one row, and rounds it to the dtype of `out`."""
    cols = tl.arange(0, LANES)
    offsets = program_id64(0) * width + cols
    values = tl.load(x + offsets, cols < width, 0.0)
    if adds_residual != 0:
        values += tl.load(residual + offsets, cols < width, 0.0)
        tl.store(total + offsets, values, cols < width)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(out + offsets, downcast(values * scale * tl.load(weight + cols, cols < width, 0.0), out), cols < width)


@specializing("out", "x", "residual", "weight", "width")
def add_norm_kernel(
    out: tl.tensor,  # [rows, width]
    x: tl.tensor,
    residual: tl.tensor,
    adds_residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    width: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Computes (residual + norm(x)) * scale for one row."""
    cols = tl.arange(0, LANES)
    offsets = program_id64(0) * width + cols
    values = tl.load(x + offsets, cols < width, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values *= tl.load(weight + cols, cols < width, 0.0)
    if adds_residual != 0:
        values += tl.load(residual + offsets, cols < width, 0.0)
    tl.store(out + offsets, values * scale, cols < width)


def _row_options(width: int) -> dict[str, int]:
    """Launch options for a program that holds a whole row."""
    lanes = tile_size(width, WARP_SIZE)
    return {"LANES": lanes, **no_spill_options(tile_size(lanes // _LANES_PER_WARP, 1, _MAX_WARPS))}


def rms_norm(x: Tensor, residual: Tensor | None, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns norm(x + residual) in `dtype`, and x + residual. Without a residual, that sum is `x` itself."""
    rows, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    total = x if residual is None else torch.empty_like(x)
    launch(
        rms_norm_kernel,
        (rows,),
        *(out, total, x, x if residual is None else residual, int(residual is not None), *norm, width),
        **_row_options(width),
    )
    return out, total


def add_norm(x: Tensor, norm: Norm, residual: Tensor | None, scale: float) -> Tensor:
    """`Kernels.rms_norm`."""
    rows, width = x.shape
    out = x.new_empty((rows, width), dtype=torch.float32)
    added = out if residual is None else residual.contiguous()
    launch(
        add_norm_kernel,
        (rows,),
        *(out, x.contiguous(), added, int(residual is not None), *norm, float(scale), width),
        **_row_options(width),
    )
    return out
