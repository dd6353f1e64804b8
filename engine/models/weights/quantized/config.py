"""Reads a checkpoint's `quantization_config`, and refuses what cannot be run exactly.

Each layer's format is told from its own tensors. So the config's patterns of layer names are never matched, and it only
lists the settings that some layer may have.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from math import gcd
from typing import Any

from surefoot.errors import ModelError, one_line
from surefoot.kernels.quantization import GROUP_SIZES

Settings = dict[str, Any]

SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
"""The files in which older checkpoints keep their settings, and the method that each implies."""

_INTEGER_BITS = (2, 4, 8)  # other widths straddle words
_TRANSFORM_KEYS = ("transform_config", "rotation", "rotation_config", "spinquant_config", "hadamard_config")
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
)
_AUTO_ROUND_PACKINGS = ("auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:gptqmodel", "auto_round")
_MODELOPT_ALGORITHMS = (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")


@dataclass
class QuantConfig:
    """What a checkpoint's tensors do not tell about themselves."""

    bits: set[int] = field(default_factory=set)  # the widths that packed integers may have
    # The (outputs, inputs) that may share a scale. A whole row or a whole matrix always may.
    block_shapes: set[tuple[int, int]] = field(default_factory=set)
    zero_points_are_less_one: bool = False  # as GPTQ's first format stores them
    zero_points_borrow: bool = False  # the ones were subtracted from whole words, so a 0 borrowed from its neighbour
    needs_zero_points: bool = False  # no layer is symmetric
    needs_group_index: bool = False  # every layer's columns were grouped in the order of their activations
    rounds_activations: bool = False
    rounds_kv_cache: bool = False


class _UnsupportedError(Exception):
    """Completes "is quantized ..."."""


def stated_settings(raw_config: Settings) -> Any:
    """The quantization settings in config.json, if it has any."""
    text_config = raw_config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    return raw_config.get("quantization_config") or nested or raw_config.get("compression_config")


def check_quantization_config(name: str, raw_config: Settings) -> None:
    """Refuses what config.json alone shows cannot run, so that the weights need not be fetched."""
    if settings := stated_settings(raw_config):
        parse_settings(name, settings)


def parse_settings(name: str, settings: Any) -> QuantConfig:
    try:
        return _parse(settings)
    except _UnsupportedError as error:
        raise ModelError(
            f"{name!r} is quantized {error}, which is not supported; use its 16-bit original, or a GGUF, AWQ, FP8 or "
            "4-bit GPTQ version"
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise ModelError(f"the quantization_config of {name!r} is malformed ({cause}); restore it") from None


def method_of(settings: Settings) -> str | None:
    if method := settings.get("quant_method"):
        return str(method).lower().replace("_", "-").removeprefix("intel/")
    if "quant_algo" in settings:
        return "modelopt"
    return "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else None


def _parse(settings: Settings) -> QuantConfig:
    method = method_of(settings)
    if method is None:
        raise _UnsupportedError("with no quant_method in its config")
    _require("quant_method", method, _PARSERS)
    for key in _TRANSFORM_KEYS:
        if settings.get(key):
            raise _UnsupportedError(f"with a transform of its activations ({key})")
    config = QuantConfig()
    _PARSERS[method](settings, config)
    return config


def _require(setting: str, value: Any, supported: Collection[Any]) -> None:
    if value not in supported:
        raise _UnsupportedError(f"with the {setting} {one_line(repr(value), 60)}")


def _add_bits(config: QuantConfig, bits: Any, supported: Collection[int] = _INTEGER_BITS) -> None:
    if bits not in supported:
        raise _UnsupportedError(f"to {int(bits)} bits")
    config.bits.add(int(bits))


def _add_block(config: QuantConfig, outputs: int, inputs: int | None) -> None:
    if inputs in (None, -1, 0):  # one group for each row
        return
    if min(outputs, inputs) < 1 or gcd(inputs, max(GROUP_SIZES)) not in GROUP_SIZES:
        raise _UnsupportedError(f"in blocks of {outputs} by {inputs} weights")
    config.block_shapes.add((int(outputs), inputs))


def _parse_awq(settings: Settings, config: QuantConfig) -> None:
    version = settings.get("version") or settings.get("checkpoint_format") or settings.get("format") or "gemm"
    _require("AWQ version", str(version).lower(), ["gemm"])
    if str(settings.get("backend")).lower() == "llm-awq":  # other backends only name a kernel
        raise _UnsupportedError("with the AWQ backend 'llm-awq'")
    _add_bits(config, settings.get("bits", settings.get("w_bit", 4)), [4])
    _add_block(config, 1, settings.get("group_size", settings.get("q_group_size", 128)))
    for override in (settings.get("dynamic") or {}).values():
        _add_block(config, 1, (override or {}).get("group_size"))


def _parse_gptq(settings: Settings, config: QuantConfig) -> None:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    _require("GPTQ format", "marlin" if settings.get("is_marlin_format") else layout, ["gptq", "gptq_v2"])
    _require("pack_dtype", settings.get("pack_dtype") or "int32", ["int32"])
    if settings.get("adapter"):
        raise _UnsupportedError("with an adapter that corrects its rounding (EoRA)")
    defaults = {"bits": 4, "group_size": 128} | settings
    overrides = (settings.get("dynamic") or {}).items()
    layers = [defaults, *(defaults | override for pattern, override in overrides if not pattern.startswith("-:"))]
    for layer in layers:
        _add_bits(config, layer["bits"])
        _add_block(config, 1, layer["group_size"])
    config.zero_points_are_less_one = layout == "gptq"
    config.zero_points_borrow = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
    config.needs_group_index = all(layer.get("desc_act") and not layer.get("static_groups") for layer in layers)


def _parse_auto_round(settings: Settings, config: QuantConfig) -> None:
    # Older releases name the packing `backend`.
    backend = settings.get("backend", "auto")
    packing = settings.get("packing_format", "auto_round:auto_gptq" if backend == "auto" else backend)
    _require("AutoRound packing_format", packing, _AUTO_ROUND_PACKINGS)
    defaults: Settings = {"bits": 4, "group_size": 128, "data_type": "int"} | settings
    for layer in (defaults, *(defaults | override for override in (settings.get("extra_config") or {}).values())):
        if layer["bits"] < 16:
            _require("AutoRound data_type", layer["data_type"], ["int", "int_sym", "int_asym"])
            _add_bits(config, layer["bits"])
            _add_block(config, 1, layer["group_size"])
            config.rounds_activations |= (layer.get("act_bits") or 16) < 16
    config.zero_points_are_less_one = packing == "auto_round:auto_gptq"


def _parse_compressed_tensors(settings: Settings, config: QuantConfig) -> None:
    _require("sparsity format", (settings.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    if settings.get("moe_sparsity_config"):
        raise _UnsupportedError("with sparsity among its experts (moe_sparsity_config)")
    schemes = []
    for group in (settings.get("config_groups") or {}).values():
        config.rounds_activations |= bool(group.get("input_activations") or group.get("output_activations"))
        if scheme := group.get("weights"):
            layout = group.get("format") or settings.get("format")
            _require("compressed-tensors format", layout, (*_COMPRESSED_FORMATS, "mixed-precision"))
            if layout in ("pack-quantized", "mixed-precision"):
                _add_bits(config, scheme.get("num_bits", 8))
            _add_block(config, *(scheme.get("block_structure") or (1, scheme.get("group_size"))))
            schemes.append(scheme)
    config.needs_zero_points = all(scheme.get("symmetric") is False for scheme in schemes)
    config.needs_group_index = all(scheme.get("actorder") in ("group", "dynamic", True) for scheme in schemes)
    config.rounds_kv_cache = bool(settings.get("kv_cache_scheme"))


def _parse_fp8(settings: Settings, config: QuantConfig) -> None:
    _require("FP8 fmt", settings.get("fmt") or "e4m3", ["e4m3", "float8_e4m3fn"])
    _require("expert_dtype", settings.get("expert_dtype") or "fp8", ["fp8"])
    # GPTQModel writes this method too, and may store scales that divide.
    if "weight_scale_semantics" in settings:
        raise _UnsupportedError("with FP8 scales of another meaning (weight_scale_semantics)")
    if block := settings.get("weight_block_size"):
        _add_block(config, *block)
    config.rounds_activations = True


def _parse_modelopt(settings: Settings, config: QuantConfig) -> None:
    settings = settings.get("quantization") or settings  # hf_quant_config.json nests them
    algorithm = settings.get("quant_algo")
    for layer in settings["quantized_layers"].values() if algorithm == "MIXED_PRECISION" else [settings]:
        algorithm = layer.get("quant_algo")
        _require("ModelOpt quant_algo", algorithm, _MODELOPT_ALGORITHMS)
        if str(algorithm).endswith("NVFP4"):
            _add_block(config, 1, layer.get("group_size") or 16)
        config.rounds_activations |= algorithm not in (None, "W4A16_NVFP4")
    config.rounds_kv_cache = bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))


def _parse_mxfp4(settings: Settings, config: QuantConfig) -> None:
    _add_block(config, 1, 32)


_PARSERS: dict[str, Callable[[Settings, QuantConfig], None]] = {
    "awq": _parse_awq,
    "gptq": _parse_gptq,
    "auto-round": _parse_auto_round,
    "compressed-tensors": _parse_compressed_tensors,
    "fp8": _parse_fp8,
    "fbgemm-fp8": _parse_fp8,
    "modelopt": _parse_modelopt,
    "mxfp4": _parse_mxfp4,
}
