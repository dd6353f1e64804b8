"""Every kernel is launched from here, so that a launch can be compiled or recorded instead."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import triton

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
"""Whether kernels run on CPU tensors. TRITON_INTERPRET=1 must be set before Triton is first imported."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        if not IS_INTERPRETED:
            self.kernel[self.grid](*self.arguments, **self.options)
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
    """Tensors must be contiguous. Multiplies and adds are not fused, so that scores round as they do on a CPU."""
    if all(grid):
        _handler.get()(Launch(kernel, grid, arguments, {**options, "enable_fp_fusion": False}))


def tile(size: int, smallest: int = 1, largest: int = 1 << 20) -> int:
    """The power of two that covers `size`, within these limits."""
    return min(largest, max(smallest, 1 << max(0, size - 1).bit_length()))


def tiles(size: int, each: int) -> int:
    return -(-size // each)


def row_options(vocab: int) -> dict[str, int]:
    """For a kernel that walks rows of logits. They depend on the vocabulary alone, so no sum depends on the batch."""
    lanes = tile(vocab, 32, 4096)
    return {"LANES": lanes, "num_warps": max(1, lanes // 256)}
