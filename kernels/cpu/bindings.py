"""Loads the compiled libraries, and mirrors src/api.h for ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_float, c_int, c_int8, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from surefoot.kernels.quantization import Offset

AVX512_BF16 = "avx512bf16"
"""Names the AVX-512 build in the mode that multiplies bfloat16 weights by activations rounded to bfloat16."""

# The values of sf_dtype.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
INT8_CODE = 3
BFLOAT16_PAIRS_CODE = 4
QUANTIZED_CODE = 5

# The values of sf_offset.
OFFSET_CODES = {Offset.NONE: 0, Offset.FLOAT: 1, Offset.ZERO_POINT: 2}

# The values of sf_op_kind.
LINEAR_OP_CODE = 0
ATTENTION_OP_CODE = 1


class QuantStruct(ctypes.Structure):
    _fields_ = (
        ("bits", c_int64),
        ("min_integer", c_int64),
        ("group_size", c_int64),
        ("groups_per_block", c_int64),
        ("scale_dtype", c_int64),
        ("offset", c_int64),
        ("is_float8", c_int64),
        ("unpacked_bits", c_int64),
        ("zero", c_int64),
        ("has_levels", c_int64),
        ("levels", c_int8 * 16),
    )


class MatrixStruct(ctypes.Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("dtype", c_int64),
        ("gated", c_int64),
        ("quant", QuantStruct),
    )


class AttentionStruct(ctypes.Structure):
    _fields_ = (
        ("keys", c_void_p),
        ("values", c_void_p),
        ("rope", c_void_p),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("window", c_int64),
        ("dtype", c_int64),
        ("norm_eps", c_float),
    )


class BatchStruct(ctypes.Structure):
    _fields_ = (
        ("positions", c_void_p),
        ("slots", c_void_p),
        ("query_start", c_void_p),
        ("block_table", c_void_p),
        ("tokens", c_int64),
        ("sequences", c_int64),
        ("table_width", c_int64),
    )


class OpStruct(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        ("attention", POINTER(AttentionStruct)),
        ("matrices", POINTER(MatrixStruct)),
        ("num_matrices", c_int64),
        ("norm", c_void_p),
        ("norm_eps", c_float),
        ("adds_residual", c_int64),
    )


_C_TYPES = {"p": c_void_p, "l": c_int64, "i": c_int, "f": c_float}
_SIGNATURES = {  # each function's arguments, as keys of _C_TYPES, and its result
    "sf_cpu_has_avx2": ("", c_int),
    "sf_cpu_has_avx512": ("", c_int),
    "sf_cpu_has_bf16": ("", c_int),
    "sf_cpu_has_neon_dot": ("", c_int),
    "sf_is_threaded": ("", c_int),
    "sf_packed_bytes": ("p", c_int64),
    "sf_pack": ("pppi", None),
    "sf_pack_quantized": ("ppi", None),
    "sf_embed": ("pppl", None),
    "sf_linear": ("pplppfpppi", c_int),
    "sf_attend": ("ppppi", c_int),
    "sf_run_ops": ("ppplpi", c_int),
    "sf_mask": ("pllppi", None),
    "sf_penalize": ("pllppppplppi", None),
    "sf_truncate": ("pllpi", c_int),
    "sf_log_softmax": ("pplli", None),
    "sf_uniform": ("pppl", None),
    "sf_draw": ("pppllpppi", None),
    "sf_find_ngram": ("pplpplll", None),
}


def _load(build: str) -> ctypes.CDLL | None:
    """Loads one build's library, or returns None if it is absent or cannot be loaded."""
    path = next(Path(__file__).parent.glob(f"lib_{build}.*so"), None)
    if path is None:
        return None
    try:
        # torch is already imported, so a build by gcc binds to torch's OpenMP runtime and shares its threads.
        library = ctypes.CDLL(str(path))
    except OSError:
        return None
    for name, (arguments, result) in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [_C_TYPES[code] for code in arguments]
        function.restype = result
    return library


@functools.cache
def runnable_builds() -> dict[str, ctypes.CDLL]:
    """The installed builds that this processor can run, fastest first."""
    portable = _load("portable")
    if portable is None:
        return {}
    is_supported = {
        "avx512": portable.sf_cpu_has_avx512(),
        "avx2": portable.sf_cpu_has_avx2(),
        "neon": portable.sf_cpu_has_neon_dot(),
    }
    libraries = {name: _load(name) for name in is_supported if is_supported[name]}
    libraries["portable"] = portable
    return {name: library for name, library in libraries.items() if library is not None}


def named_builds() -> dict[str, ctypes.CDLL]:
    """The builds that the `kernels` option can name: the runnable ones, then one that "auto" never picks."""
    builds = dict(runnable_builds())
    if "avx512" in builds and builds["avx512"].sf_cpu_has_bf16():
        builds[AVX512_BF16] = builds["avx512"]
    return builds


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    """The address of a contiguous tensor's data. The caller keeps the tensor alive for as long as C may use it."""
    if tensor is None:
        return None
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"a CPU kernel needs a contiguous {dtype} tensor, not {tensor.dtype} {tensor.stride()}")
    return tensor.data_ptr()


def check_status(status: int) -> None:
    """Raises if a C function has reported that it ran out of memory."""
    if status:
        raise MemoryError("a CPU kernel ran out of memory; lower max_num_batched_tokens")
