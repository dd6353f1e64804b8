"""Chooses the device and the backend from the `device` and `kernels` options."""

import functools
import importlib.util
import logging

import torch

from surefoot.errors import OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.cpu.bindings import named_builds
from surefoot.kernels.cpu.ops import CpuKernels
from surefoot.kernels.reference.ops import ReferenceKernels

_REBUILD_ADVICE = "reinstall surefoot with a C compiler that has OpenMP, such as gcc"
_MIN_COMPUTE_CAPABILITY = (8, 0)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("surefoot").warning(message)


def pick_device(name: str, kernels: str = "auto") -> torch.device:
    """Resolves the `device` option. "auto" is a GPU if there is one, unless `kernels` names a CPU build."""
    kind, colon, index = name.partition(":")
    if name == "auto":
        kind = "cuda" if kernels in ("auto", "triton", "reference") and torch.cuda.is_available() else "cpu"
    if kind == "cpu" and not colon:
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise OptionError(f"device cannot be {name!r}; give auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise OptionError(f"torch finds no device {name!r}; use device cpu, or install a CUDA build of torch")
    return torch.device(kind, int(index or torch.cuda.current_device()))


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_unavailable_reason(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on this device, or None if they can."""
    if not has_triton():
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _MIN_COMPUTE_CAPABILITY:
        return "the GPU's compute capability is below 8.0"
    return None


def select_kernels(device: torch.device, choice: str = "auto", batch_invariant: bool = False) -> Kernels:
    """Makes a backend. `choice` is "reference", "triton", the name of a CPU build, or "auto" for the fastest."""
    if choice == "auto":
        choice = _fastest_backend(device)
    if choice == "triton":
        return _triton_kernels(device, batch_invariant)
    if choice == "reference":
        if batch_invariant:
            raise OptionError("the reference kernels are not batch invariant; use compiled ones, or drop that option")
        return ReferenceKernels(device)
    return _cpu_kernels(device, choice)


def _fastest_backend(device: torch.device) -> str:
    """Warns if only the reference is left."""
    if device.type == "cuda":
        reason = triton_unavailable_reason(device)
        if reason is None:
            return "triton"
        _warn_once(f"{reason}, so the slow reference path is in use")
    elif device.type == "cpu":
        if builds := named_builds():
            return next(iter(builds))
        _warn_once(f"the CPU kernels are not built, so the slow reference path is in use; {_REBUILD_ADVICE}")
    return "reference"


def _triton_kernels(device: torch.device, batch_invariant: bool) -> Kernels:
    if reason := triton_unavailable_reason(device):
        raise OptionError(f"the triton kernels cannot run, as {reason}; set kernels to auto")
    from surefoot.kernels.triton.launch import IS_INTERPRETED  # imported late, as a CPU seldom needs Triton
    from surefoot.kernels.triton.ops import TritonKernels

    if device.type == "cpu" and not IS_INTERPRETED:
        raise OptionError("the triton kernels run on a CPU only if TRITON_INTERPRET=1 is set; set kernels to auto")
    return TritonKernels(device, batch_invariant)


def _cpu_kernels(device: torch.device, build: str) -> Kernels:
    builds = named_builds() if device.type == "cpu" else {}
    if build not in builds:
        usable = ", ".join(["auto", *(builds if device.type == "cpu" else ["triton"]), "reference"])
        raise OptionError(
            f"the {build} kernels cannot run on this {device.type} device; set kernels to one of {usable}"
        )
    if not builds[build].sf_is_threaded():
        _warn_once(f"the CPU kernels were built without OpenMP and use one core; {_REBUILD_ADVICE}")
    return CpuKernels(build, builds[build])
