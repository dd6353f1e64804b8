"""Launches Triton kernels, and chooses their launch options.

Every launch goes through `launch`, so that a check can intercept it, to compile or record the kernel without running.

A build is one compiled variant of a kernel. Builds depend on the model, and on a few classes of batch size that a
warm-up can list, so none has to be compiled in the middle of serving.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import BaseBackend
from triton.language import constexpr
from triton.runtime.jit import JITFunction, create_function_from_signature

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
"""Whether kernels run in the interpreter, on CPU tensors. Set TRITON_INTERPRET=1 before Triton is first imported."""

compiled_hashes: set[str] = set()
"""The hash of each compiled kernel that has run. Triton compiles a kernel, or loads it from disk, on its first use."""

WARP_SIZE = 32
_MAX_REGISTERS_PER_THREAD = 255
_REGISTERS_PER_MULTIPROCESSOR = 1 << 16


def specializing(*names: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` for a kernel that Triton may specialize only on these arguments, and on its constexprs.

    By default Triton makes a new build whenever an integer is 1 or a multiple of 16, or a pointer is 16-byte aligned.
    Vector loads need that knowledge, so name the large buffers and the model's sizes. Do not name a batch's sizes, or
    its index tensors, which may be slices of one upload.
    """

    def decorate(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters
        if unknown := set(names) - set(parameters):
            raise TypeError(f"{function.__name__} has no arguments {sorted(unknown)}")
        at_run_time = [name for name, parameter in parameters.items() if parameter.annotation is not constexpr]
        return triton.jit(function, do_not_specialize=[name for name in at_run_time if name not in names])

    return decorate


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


def build_key(launch: Launch) -> Hashable:
    """Identifies the build that a launch would use, by Triton's own rules. It needs no GPU, and compiles nothing."""
    _, specialization, options = _binder(launch.kernel)(*launch.arguments, **launch.options)
    return launch.kernel.__name__, tuple(specialization), tuple(options.items())


@functools.cache
def _binder(kernel: Any) -> Any:
    """The function with which Triton turns a call's arguments into the key of its cache of builds."""
    if not isinstance(kernel, JITFunction):  # the interpreter's kernels only keep the decorator's arguments
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, BaseBackend)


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


def no_spill_options(num_warps: int, resident: int = 1) -> dict[str, int]:
    """Launch options that allow a kernel all the registers that fit, with `resident` programs on a multiprocessor.

    Otherwise ptxas may spill to raise occupancy.
    """
    registers = min(_MAX_REGISTERS_PER_THREAD, _REGISTERS_PER_MULTIPROCESSOR // (WARP_SIZE * num_warps * resident))
    return {"num_warps": num_warps, "maxnreg": registers}


def tile_size(size: int, smallest: int = 1, largest: int = 1 << 20) -> int:
    """`size` rounded up to a power of two, and clamped to these limits."""
    power_of_two = 1 << max(0, size - 1).bit_length()
    return min(largest, max(smallest, power_of_two))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
