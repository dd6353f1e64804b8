"""The one place where a device and a back end are chosen."""

import functools
import importlib.util
import logging

import torch

from surefoot.errors import OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.cpu.bindings import named_builds
from surefoot.kernels.cpu.ops import CpuKernels

_REBUILD = "reinstall surefoot with a C compiler that has OpenMP, such as gcc"


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("surefoot").warning(message)


def pick_device(name: str, kernels: str = "auto") -> torch.device:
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


def triton_lack(device: torch.device) -> str | None:
    """What keeps the Triton kernels from this device."""
    if not has_triton():
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU's compute capability is below 8.0"
    return None


def _triton_kernels(device: torch.device, batch_invariant: bool) -> Kernels:
    if lack := triton_lack(device):
        raise OptionError(f"the triton kernels cannot run, as {lack}; set kernels to auto")
    from surefoot.kernels.triton.launch import IS_INTERPRETED  # late, as a CPU seldom needs Triton
    from surefoot.kernels.triton.ops import TritonKernels

    if device.type == "cpu" and not IS_INTERPRETED:
        raise OptionError("the triton kernels run on a CPU only if TRITON_INTERPRET=1 is set; set kernels to auto")
    return TritonKernels(device, batch_invariant)


def select_kernels(device: torch.device, choice: str = "auto", batch_invariant: bool = False) -> Kernels:
    """`choice` is "reference", "triton", the name of a CPU build, or "auto" for the fastest that runs on `device`."""
    builds = named_builds() if device.type == "cpu" else {}
    if choice == "auto":
        choice = "triton" if device.type == "cuda" and not triton_lack(device) else next(iter(builds), "reference")
        if choice == "reference" and device.type == "cpu":
            _warn_once(f"the CPU kernels are not built, so the slow reference path is in use; {_REBUILD}")
        elif choice == "reference" and device.type == "cuda":
            _warn_once(f"{triton_lack(device)}, so the slow reference path is in use")
    if choice == "triton":
        return _triton_kernels(device, batch_invariant)
    if choice == "reference":
        if batch_invariant:
            raise OptionError("the reference kernels are not batch invariant; use compiled ones, or drop that option")
        return Kernels(device)
    if choice not in builds:
        usable = ", ".join(["auto", *(builds if device.type == "cpu" else ["triton"]), "reference"])
        raise OptionError(
            f"the {choice} kernels cannot run on this {device.type} device; set kernels to one of {usable}"
        )
    if not builds[choice].sf_is_threaded():
        _warn_once(f"the CPU kernels were built without OpenMP and use one core; {_REBUILD}")
    return CpuKernels(choice, builds[choice])
