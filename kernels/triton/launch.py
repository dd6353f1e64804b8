"""Every kernel is launched from here, so that a launch can be compiled or recorded instead."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import triton

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
"""Whether kernels run on CPU tensors. TRITON_INTERPRET=1 must be set before Triton is first imported."""

builds: set[str] = set()
"""Those that have run. Triton compiles or loads each on its first use."""

_MOST_REGISTERS, _REGISTER_FILE = 255, 1 << 16  # of a thread, and of a program


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        if not IS_INTERPRETED:
            builds.add(self.kernel[self.grid](*self.arguments, **self.options).hash)
            return
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # numpy's, about each inf and NaN
            self.kernel[self.grid](*self.arguments, **self.options)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("handler", default=Launch.run)


@contextmanager
def handled_by(handler: Callable[[Launch], None]) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Tensors must be contiguous. Multiplies and adds are not fused, so that penalties round as they do on a CPU."""
    if all(grid):
        _handler.get()(Launch(kernel, grid, arguments, {**options, "enable_fp_fusion": False}))


def unspilt(warps: int) -> dict[str, int]:
    """Options that allow a kernel all the registers that fit. Left to itself, ptxas may spill to fit more programs."""
    return {"num_warps": warps, "maxnreg": min(_MOST_REGISTERS, _REGISTER_FILE // (32 * warps))}


def tile(size: int, smallest: int = 1, largest: int = 1 << 20) -> int:
    """The power of two that covers `size`, within these limits."""
    return min(largest, max(smallest, 1 << max(0, size - 1).bit_length()))


def tiles(size: int, each: int) -> int:
    return -(-size // each)


def row_options(vocab: int) -> dict[str, int]:
    """For a kernel that walks rows of logits. They depend on the vocabulary alone, so no sum depends on the batch."""
    lanes = tile(vocab, 32, 4096)
    return {"LANES": lanes, **unspilt(max(1, lanes // 256))}
