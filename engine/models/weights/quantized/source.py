"""Presents each quantized layer of a safetensors checkpoint as one `weight`."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from surefoot.engine.models.weights.hub import HubError
from surefoot.engine.models.weights.quantized import awq_gptq, scaled
from surefoot.engine.models.weights.quantized.config import (
    SIDE_FILES,
    QuantConfig,
    Settings,
    method_of,
    parse_settings,
    stated_settings,
)
from surefoot.engine.models.weights.quantized.layer import BadLayerError, StoredLayer
from surefoot.engine.models.weights.quantized.mxfp4 import SplitExpertsSource
from surefoot.engine.models.weights.safetensors_source import SafetensorsSource
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError
from surefoot.kernels.weights import Matrix

_QUANTIZED_NAMES = (awq_gptq.TENSOR_NAMES | scaled.TENSOR_NAMES) - {"weight"}
# No dense model has these.
_SURE_SIGNS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_proj_blocks")
_STACKED_SCALE = re.compile(r"\.experts\.\w+_proj_(weight_)?scale(_inv)?$")
# Calibration for rounding that is not done here.
_ACTIVATION_NAMES = {"input_scale", "input_zero_point", "input_global_scale", "activation_scale", "input_scale_ub"}
_ACTIVATION_NAMES |= {"output_scale", "output_zero_point", "q_scale", "q_zero_point", "prob_scale"}
_KV_CACHE_NAMES = {"k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point"}
# By method: the settings without which config.json needs its side file.
_ESSENTIAL_SETTINGS = {"gptq": {"bits", "group_size"}, "awq": {"bits", "group_size"}, "modelopt": {"quant_algo"}}
_LAYOUT_SETTINGS = {"checkpoint_format", "format", "version", "quant_algo"}  # any one of them names the layout


def with_quantized_layers(
    stored: SafetensorsSource, raw_config: Settings, read_json: Callable[[str], Settings | None]
) -> WeightSource:
    """Wraps the tensors of a quantized checkpoint, and returns any others as they are.

    `read_json` reads one of the model's files. It is called only for a quantized checkpoint.
    """
    check_no_stacked_scales(stored.model_name, stored.names)
    settings = stated_settings(raw_config)
    sign = min((name for name in stored.names if name.endswith(_SURE_SIGNS)), default=None)
    if not settings and sign is None:
        return stored
    settings = _with_side_file(settings, read_json)
    if not settings:
        raise ModelError(
            f"{stored.model_name!r} has the quantized tensor {sign!r}, but no quantization_config; restore the "
            f"config.json that was saved with these weights, or their {' or '.join(SIDE_FILES)}"
        )
    config = parse_settings(stored.model_name, settings)
    return QuantizedSource(SplitExpertsSource(stored) if method_of(settings) == "mxfp4" else stored, config)


def check_no_stacked_scales(model_name: str, tensor_names: Iterable[str]) -> None:
    """Refuses experts that are quantized in one stack, unless in MXFP4. The index of the shards is enough to tell."""
    if name := min(filter(_STACKED_SCALE.search, tensor_names), default=None):
        raise ModelError(
            f"{model_name!r} has its experts stacked and quantized (as in {name!r}), which is not supported; use its "
            "16-bit original, or a GGUF, AWQ or GPTQ version"
        )


def auto_gptq_names(read_json: Callable[[str], Settings | None]) -> list[str]:
    """The names that AutoGPTQ gives its weights in place of model.safetensors, if the model is one of its own."""
    settings = read_json("quantize_config.json")
    if settings is None:
        return []
    default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    stem = PurePosixPath(str(settings.get("model_file_base_name") or default)).name
    return [f"{stem}.safetensors", f"{stem}.safetensors.index.json"]


def warn_of_skipped_rounding(source: WeightSource) -> None:
    if isinstance(source, QuantizedSource) and source.skipped_rounding:
        message = (
            "%r was made to run with quantized %s. Its scheme is applied only to the weights, so results may differ "
            "slightly from other engines'"
        )
        logging.getLogger("surefoot").warning(message, source.model_name, " and ".join(source.skipped_rounding))


def _with_side_file(settings: Any, read_json: Callable[[str], Settings | None]) -> Any:
    """Fills in the settings that only a file beside config.json has."""
    if settings and not isinstance(settings, dict):
        return settings
    for filename, method in SIDE_FILES.items():
        if settings and method_of(settings) != method:
            continue
        is_enough = bool(settings) and _ESSENTIAL_SETTINGS[method] <= settings.keys()
        if is_enough and _LAYOUT_SETTINGS & settings.keys():
            break
        try:
            if side_settings := read_json(filename):
                return {"quant_method": method} | side_settings | (settings or {})
        except HubError as error:  # with no hub, config.json alone decides, as it always does in transformers
            if not is_enough or error.status is not None:
                raise
    return settings


class QuantizedSource(WeightSource):
    """Decodes a layer whenever it is loaded, choosing the decoder from that layer's own tensors."""

    def __init__(self, stored: SafetensorsSource | SplitExpertsSource, config: QuantConfig) -> None:
        self._stored = stored
        self._config = config
        by_prefix: dict[str, set[str]] = defaultdict(set)  # the last parts of the tensors' names
        for name in stored.names:
            prefix, _, last = name.rpartition(".")
            by_prefix[prefix].add(last)

        self._layers: dict[str, set[str]] = {}  # the quantized ones
        names = set(stored.names)
        for prefix, parts in sorted(by_prefix.items()):
            names -= {f"{prefix}.{part}" for part in parts & (_ACTIVATION_NAMES | _KV_CACHE_NAMES)}
            if parts & _QUANTIZED_NAMES:
                self._layers[prefix] = parts - _ACTIVATION_NAMES - _KV_CACHE_NAMES - {"bias"}
                self._check_parts(prefix)
                names -= {f"{prefix}.{part}" for part in self._layers[prefix]}
                names.add(f"{prefix}.weight")
        super().__init__(stored.model_name, names)

        all_parts = set().union(*by_prefix.values())
        self.skipped_rounding: list[str] = []  # what the checkpoint would have rounded, besides its weights
        if config.rounds_activations or all_parts & _ACTIVATION_NAMES:
            self.skipped_rounding.append("activations")
        if config.rounds_kv_cache or all_parts & _KV_CACHE_NAMES:
            self.skipped_rounding.append("KV cache")

    def _check_parts(self, prefix: str) -> None:
        """Refuses a tensor that no decoder would read, as it may change the layer's output."""
        parts = self._layers[prefix]
        if not parts & {"qweight", "weight", "weight_packed"}:
            raise self._bad_layer_error(prefix, f"it has the tensor {min(parts)}, but no weights")
        known = awq_gptq.TENSOR_NAMES if "qweight" in parts else scaled.TENSOR_NAMES
        if unknown := parts - known:
            raise self._bad_layer_error(prefix, f"its tensor {min(unknown)} is not part of a supported format")
        for rivals in ({"weight", "weight_packed"}, {"weight_scale", "weight_scale_inv"}):
            if rivals <= parts:
                raise self._bad_layer_error(prefix, f"it has both {' and '.join(sorted(rivals))}")

    @property
    def nbytes(self) -> int:
        return self._stored.nbytes + self._widening_nbytes

    @cached_property
    def packed_nbytes(self) -> int:
        names = (f"{prefix}.{part}" for prefix, parts in self._layers.items() for part in parts)
        return self._stored.nbytes_of(names) + self._widening_nbytes

    @cached_property
    def _widening_nbytes(self) -> int:
        """What NVFP4's scales grow by. Each is stored in one byte, and takes four once the global scale is in it."""
        layers = (prefix for prefix, parts in self._layers.items() if parts & {"weight_global_scale", "weight_scale_2"})
        names = (f"{prefix}.weight_scale" for prefix in layers)
        return 3 * self._stored.nbytes_of(name for name in names if name in self._stored)

    def load(self, name: str) -> Matrix:
        prefix, _, last = name.rpartition(".")
        if last == "weight" and prefix in self._layers:
            tensors = {part: self._stored.load(f"{prefix}.{part}") for part in self._layers[prefix]}
            decode = awq_gptq.decode if "qweight" in tensors else scaled.decode
            try:
                return decode(StoredLayer(tensors, self._config))
            except BadLayerError as error:
                raise self._bad_layer_error(prefix, str(error)) from None
        tensor = self._stored.load(name)
        is_float = tensor.is_floating_point()
        if (is_float and tensor.itemsize == 1) or (last == "weight" and not is_float):
            raise self._bad_layer_error(prefix, f"its {last} is {tensor.dtype}, but it has no weight_scale")
        return tensor

    def _bad_layer_error(self, prefix: str, cause: str) -> ModelError:
        return ModelError(
            f"cannot read the quantized layer {prefix!r} of {self._stored.model_name!r}: {cause}; download it again, "
            "or use another version of the model"
        )
