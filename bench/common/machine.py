"""What this machine is, and what it can do."""

import contextlib
import ctypes
import mmap
import platform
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


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def describe() -> str:
    return f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def particulars(device_option: str, kernels_option: str) -> dict[str, Any]:
    """What an engine with these options runs on."""
    device = pick_device(device_option, kernels_option)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor_name(),
        "kernels": select_kernels(device, kernels_option).name,
        "threads": torch.get_num_threads(),
        "cpu": processor_name(),
        "logical_cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
    }


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def peak_memory() -> int:
    """The most bytes that this process has had resident, mapped files included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    """Times bare C loops, compiled here, one of which reads a buffer far larger than any cache. torch's own ops are
    slower, and would flatter the engine."""

    def __init__(self, size: int = 3 << 30) -> None:
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._buffer = torch.frombuffer(mapping, dtype=torch.float32).fill_(1)
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("limits.c"), f"{folder}/limits.so"
            subprocess.run(
                ["cc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True
            )
            loops = ctypes.CDLL(library)
        self._read, self._multiply = loops.read_memory, loops.multiply_add
        self._multiply.argtypes, self._multiply.restype = [ctypes.c_int64, ctypes.c_int], ctypes.c_int64
        self._read.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int, ctypes.c_int]

    def bytes_per_second(self) -> float:
        """The best of several numbers of streams, with and without prefetching."""
        address, size, threads = self._buffer.data_ptr(), self._buffer.nbytes, torch.get_num_threads()
        ways = [(1, 0), (4, 0), (8, 0), (2, 2048), (4, 2048), (8, 1024)]
        return size / min(seconds(partial(self._read, address, size, *way, threads)) for way in ways)

    def operations_per_second(self) -> float:
        """In float32."""
        start = time.perf_counter()
        return int(self._multiply(20_000_000, torch.get_num_threads())) / (time.perf_counter() - start)
