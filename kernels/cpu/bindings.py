"""Loads the compiled libraries, and mirrors src/api.h for ctypes."""

import ctypes
import functools
from ctypes import c_float, c_int, c_int8, c_int64, c_void_p
from enum import IntEnum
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

STATE_STRIP = 32


class OpKind(IntEnum):
    LINEAR = 0
    ATTENTION = 1
    SHORT_CONV = 2
    DELTA_RULE = 3
    EXPERTS = 4
    NORM = 5
    LAYER_INPUT = 6
    FORK = 7
    JOIN = 8


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class ActivationStruct(ctypes.Structure):
    _fields_ = _fields(c_float, "slope cubic limit offset")


class QuantStruct(ctypes.Structure):
    _fields_ = (
        ("bits", c_int64),
        ("min_integer", c_int64),
        ("group_size", c_int64),
        ("groups_per_block", c_int64),
        ("scale_dtype", c_int64),
        ("offset", c_int64),
        ("is_float8", c_int64),
        ("is_wide", c_int64),
        ("zero", c_int64),
        ("center", c_int64),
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
        ("activation", ActivationStruct),
    )


class AttentionStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "keys values rope query_norm key_norm"),
        *_fields(c_int64, "heads kv_heads head_dim window dtype"),
        ("norm_eps", c_float),
        ("rope_pairs", c_int64),
        *_fields(c_float, "scale soft_cap"),
        *_fields(c_void_p, "sinks query_scales"),
        *_fields(c_int64, "norms_values has_output_gate reuses_kv uses_window_table is_causal"),
    )


class ShortConvStruct(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "inputs weight bias"), *_fields(c_int64, "taps channels uses_window_table"))


class DeltaRuleStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "states saved_positions ring snapshot_states snapshot_inputs"),
        *_fields(c_void_p, "conv decay_rates decay_biases norm"),
        *_fields(c_int64, "num_states key_heads value_heads key_dim value_dim taps ring_length tiles_key_heads"),
        ("norm_eps", c_float),
    )


class RoutingStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "num_experts top_k uses_sigmoid normalizes has_shared_expert"),
        *_fields(c_void_p, "selection_bias expert_scales"),
    )


class ExpertStruct(ctypes.Structure):
    _fields_ = _fields(MatrixStruct, "gate_up down")


class ExpertsStruct(ctypes.Structure):
    _fields_ = (
        ("routing", RoutingStruct),
        ("router", MatrixStruct),
        *_fields(c_void_p, "experts router_norm norm"),
        ("norm_eps", c_float),
    )


class BatchStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "positions slots query_start block_table"),
        *_fields(c_int64, "tokens sequences table_width"),
        *_fields(c_void_p, "window_table confirmed_lengths snapshot_table layer_inputs"),
    )


class OpStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "kind width"),
        ("layer", c_void_p),
        ("num_matrices", c_int64),
        ("norm", c_void_p),
        ("norm_eps", c_float),
        ("adds_residual", c_int64),
        ("scale", c_float),
        ("layer_index", c_int64),
        ("activation", ActivationStruct),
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
    "sf_run_op": ("ppppi", c_int),
    "sf_run_ops": ("ppplpi", c_int),
    "sf_route": ("ppplp", None),
    "sf_soft_cap": ("plfi", None),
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
