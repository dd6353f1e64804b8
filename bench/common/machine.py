"""Describes this machine, and measures its memory bandwidth and arithmetic rate."""

import contextlib
import ctypes
import mmap
import platform
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from surefoot.kernels.select import pick_device, select_kernels

# Ways to read memory: (streams for each thread, bytes to prefetch ahead). The fastest depends on the processor.
_READ_PATTERNS = ((1, 0), (4, 0), (8, 0), (2, 2048), (4, 2048), (8, 1024))
_MULTIPLY_ADD_ROUNDS = 20_000_000


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe_machine() -> str:
    """One line for the top of a script's output."""
    return f"{_processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def machine_info(device_option: str, kernels_option: str) -> dict[str, Any]:
    """What an engine with these options runs on: the `machine` object of the JSON."""
    device = pick_device(device_option, kernels_option)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor_name(),
        "kernels": select_kernels(device, kernels_option).name,
        "threads": torch.get_num_threads(),
        "cpu": _processor_name(),
        "logical_cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
    }


def time_call(function: Callable[[], object]) -> float:
    """Returns the seconds that one call takes."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_memory() -> int:
    """The most bytes that this process has had resident, mapped files included."""
    status = Path("/proc/self/status")  # on Linux, getrusage also counts the peak of the process that started this one
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    return peak_memory_of(resource.getrusage(resource.RUSAGE_SELF))


def peak_memory_of(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class HardwareProbe:
    """Measures read bandwidth and arithmetic rate with the bare loops in limits.c, which it compiles for this machine.

    torch's own ops are slower, so limits measured with them would flatter the engine. The buffer must be far larger
    than any processor cache.
    """

    def __init__(self, buffer_bytes: int = 3 << 30) -> None:
        mapping = mmap.mmap(-1, buffer_bytes, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._buffer = torch.frombuffer(mapping, dtype=torch.float32).fill_(1)
        self._loops = _compile_loops()

    def bytes_per_second(self) -> float:
        """The read bandwidth, with the fastest of several access patterns."""
        size = self._buffer.nbytes
        read = partial(self._loops.read_memory, self._buffer.data_ptr(), size)
        threads = torch.get_num_threads()
        return size / min(time_call(partial(read, streams, ahead, threads)) for streams, ahead in _READ_PATTERNS)

    def operations_per_second(self, integers: bool = False) -> float:
        """The rate of multiplications and additions, of float32s or of 8-bit integers.

        The integers' rate is measured only with AVX2 or AVX-512, and is 0 elsewhere.
        """
        loop = self._loops.multiply_add_integers if integers else self._loops.multiply_add
        start = time.perf_counter()
        operations: int = loop(_MULTIPLY_ADD_ROUNDS, torch.get_num_threads())
        return operations / (time.perf_counter() - start)


def _compile_loops() -> ctypes.CDLL:
    source = Path(__file__).with_name("limits.c")
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        loops = ctypes.CDLL(library)
    loops.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int, ctypes.c_int]
    for loop in (loops.multiply_add, loops.multiply_add_integers):
        loop.argtypes = [ctypes.c_int64, ctypes.c_int]
        loop.restype = ctypes.c_int64
    return loops
