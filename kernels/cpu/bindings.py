"""Loads the compiled libraries and mirrors src/api.h for ctypes."""

import ctypes
import functools
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
PAIRS_CODE = 4
AVX512_BF16 = "avx512bf16"
"""The AVX-512 build, multiplying bfloat16 weights by activations that are rounded to bfloat16."""


class MatrixStruct(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias")),
        *((name, c_int64) for name in ("inputs", "outputs", "dtype", "gated")),
    )


class AttentionStruct(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("keys", "values", "rope", "query_norm", "key_norm")),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_dim", "window", "dtype")),
        ("norm_eps", c_float),
    )


class BatchStruct(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("positions", "slots", "query_start", "block_table")),
        *((name, c_int64) for name in ("tokens", "sequences", "table_width")),
    )


class LayerStruct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.POINTER(MatrixStruct)) for name in ("qkv", "attention_out", "gated_up", "down")),
        ("attention", ctypes.POINTER(AttentionStruct)),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm")),
        *((name, c_float) for name in ("attention_eps", "mlp_eps")),
    )


_C_TYPES = {"p": c_void_p, "l": c_int64, "i": c_int, "f": c_float}
_SIGNATURES = {  # arguments, as keys of _C_TYPES, and the result
    "sf_cpu_has_avx2": ("", c_int),
    "sf_cpu_has_avx512": ("", c_int),
    "sf_cpu_has_bf16": ("", c_int),
    "sf_is_threaded": ("", c_int),
    "sf_packed_bytes": ("p", c_int64),
    "sf_pack": ("pppi", None),
    "sf_embed": ("pppl", None),
    "sf_linear": ("pplppfpppi", c_int),
    "sf_attend": ("ppppi", c_int),
    "sf_run_layers": ("pplpi", c_int),
    "sf_mask": ("pllppi", None),
    "sf_penalize": ("pllppppplppi", None),
    "sf_truncate": ("pllpi", c_int),
    "sf_log_softmax": ("pplli", None),
    "sf_uniform": ("pppl", None),
    "sf_draw": ("pppllpppi", None),
    "sf_find_ngram": ("pplpplll", None),
}


def _load(build: str) -> ctypes.CDLL | None:
    # torch is imported by now, so a build by gcc binds to torch's OpenMP runtime and shares its threads.
    path = next(Path(__file__).parent.glob(f"lib_{build}.*so"), None)
    if path is None:
        return None
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        return None
    for name, (arguments, result) in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_C_TYPES[code] for code in arguments], result
    return library


@functools.cache
def runnable_builds() -> dict[str, ctypes.CDLL]:
    """The installed builds that this processor can run, fastest first."""
    portable = _load("portable")
    if portable is None:
        return {}
    runs = {"avx512": portable.sf_cpu_has_avx512(), "avx2": portable.sf_cpu_has_avx2()}
    builds = {name: _load(name) for name in runs if runs[name]}
    return {**{name: library for name, library in builds.items() if library is not None}, "portable": portable}


def named_builds() -> dict[str, ctypes.CDLL]:
    """With those that run only when they are asked for."""
    builds = runnable_builds()
    return builds | (
        {AVX512_BF16: builds["avx512"]} if "avx512" in builds and builds["avx512"].sf_cpu_has_bf16() else {}
    )


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    """Where a dense tensor starts. The caller keeps it alive for as long as C may use it."""
    if tensor is None:
        return None
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"a CPU kernel needs a contiguous {dtype} tensor, not {tensor.dtype} {tensor.stride()}")
    return tensor.data_ptr()


def check(out_of_memory: int) -> None:
    if out_of_memory:
        raise MemoryError("a CPU kernel ran out of memory; lower max_num_batched_tokens")
