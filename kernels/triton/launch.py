"""Launches Triton kernels, and chooses their launch options.

Every launch goes through `launch`, so that a check can intercept it, to compile or record the kernel without running.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import triton

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
"""Whether kernels run in the interpreter, on CPU tensors. Set TRITON_INTERPRET=1 before Triton is first imported."""

compiled_hashes: set[str] = set()
"""The hash of each compiled kernel that has run. Triton compiles a kernel, or loads it from disk, on its first use."""

_WARP_SIZE = 32
_MAX_REGISTERS_PER_THREAD = 255
_MAX_REGISTERS_PER_PROGRAM = 1 << 16
_MAX_LANES = 4096
_LANES_PER_WARP = 256


class Launch(NamedTuple):
    """One call of a kernel."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # the constexpr arguments, and the compiler's options

    def run(self) -> None:
        kernel = self.kernel[self.grid]
        if IS_INTERPRETED:
            # The interpreter runs on numpy, which warns about each inf and NaN.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                kernel(*self.arguments, **self.options)
        else:
            compiled = kernel(*self.arguments, **self.options)
            compiled_hashes.add(compiled.hash)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("handler", default=Launch.run)


@contextmanager
def handled_by(handler: Callable[[Launch], None]) -> Iterator[None]:
    """Within this context, each launch is passed to `handler` instead of being run."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launches a kernel, unless its grid is empty. Tensors must be contiguous.

    Multiplies and adds are not fused, so that penalties round as they do on a CPU.
    """
    if all(grid):
        _handler.get()(Launch(kernel, grid, arguments, {**options, "enable_fp_fusion": False}))


def no_spill_options(num_warps: int) -> dict[str, int]:
    """Launch options that allow a kernel all the registers that fit. Otherwise ptxas may spill to raise occupancy."""
    registers = min(_MAX_REGISTERS_PER_THREAD, _MAX_REGISTERS_PER_PROGRAM // (_WARP_SIZE * num_warps))
    return {"num_warps": num_warps, "maxnreg": registers}


def tile_size(size: int, smallest: int = 1, largest: int = 1 << 20) -> int:
    """`size` rounded up to a power of two, and clamped to these limits."""
    power_of_two = 1 << max(0, size - 1).bit_length()
    return min(largest, max(smallest, power_of_two))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def row_options(vocab: int) -> dict[str, int]:
    """Launch options for a kernel that reads rows of logits.

    They depend on the vocabulary size alone, so the order of a sum never depends on the batch.
    """
    lanes = tile_size(vocab, _WARP_SIZE, _MAX_LANES)
    return {"LANES": lanes, **no_spill_options(max(1, lanes // _LANES_PER_WARP))}
