"""Reads adapter_config.json, and refuses every setting that a merge would not reproduce."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

from surefoot.errors import ModelError, one_line

ADAPTER_CONFIG = "adapter_config.json"
MERGE_ADVICE = "merge it with peft's merge_and_unload, and load the saved model"
_UNSLOTH_MARK = "unsloth"  # Unsloth saves it as the revision, though no base has such a branch

# Any other setting must be empty.
_KNOWN_SETTINGS = {
    # Read below.
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("use_dora", "lora_bias", "modules_to_save", "ensure_weight_tying"),
    # Which layers were trained, which the tensors show too.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("target_modules_to_tie", "modules_to_tie"),
    # peft overrules it by each layer's class, and so does the merge.
    "fan_in_fan_out",
    # These matter only in training, or together with a setting that is refused.
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "merge_weights", "runtime_config"),
    *("eva_config", "megatron_core", "qalora_group_size"),
}
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    # The other methods, such as PiSSA and LoftQ, change the base's weights before training.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class LoraConfig:
    """The settings that a merge depends on, under peft's names."""

    base_model_name_or_path: str | None
    revision: str | None  # of the base
    r: int
    lora_alpha: float
    rank_pattern: dict[re.Pattern[str], int]
    alpha_pattern: dict[re.Pattern[str], float]
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    modules_to_save: tuple[str, ...]
    ensure_weight_tying: bool

    @classmethod
    def parse(cls, name: str, raw: dict[str, Any]) -> Self:
        refused = [key for key, values in _SUPPORTED_VALUES.items() if raw.get(key) not in values]
        refused += [key for key in raw if raw[key] and not _is_known(key)]
        if refused:
            setting = f"{refused[0]} {one_line(repr(raw.get(refused[0])), 60)}"
            raise ModelError(f"the adapter {name!r} has the {setting}, which is not supported; {MERGE_ADVICE}")
        try:
            return cls(
                base_model_name_or_path=_text(raw.get("base_model_name_or_path")),
                revision=None if raw.get("revision") == _UNSLOTH_MARK else _text(raw.get("revision")),
                r=int(raw.get("r", 8)),
                lora_alpha=_finite(raw.get("lora_alpha", 8)),
                rank_pattern={_pattern(key): int(rank) for key, rank in (raw.get("rank_pattern") or {}).items()},
                alpha_pattern={_pattern(key): _finite(x) for key, x in (raw.get("alpha_pattern") or {}).items()},
                use_rslora=bool(raw.get("use_rslora")),
                use_dora=bool(raw.get("use_dora")),
                lora_bias=bool(raw.get("lora_bias")),
                modules_to_save=tuple(map(str, raw.get("modules_to_save") or ())),
                ensure_weight_tying=bool(raw.get("ensure_weight_tying")),
            )
        except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
            raise ModelError(f"{ADAPTER_CONFIG} of {name!r} is malformed ({one_line(error)}); restore it") from None

    def rank(self, module: str) -> int:
        return next((rank for pattern, rank in self.rank_pattern.items() if pattern.match(module)), self.r)

    def scaling(self, module: str) -> float:
        """What multiplies the product of a module's two matrices."""
        alphas = (alpha for pattern, alpha in self.alpha_pattern.items() if pattern.match(module))
        rank = self.rank(module)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def _is_known(key: str) -> bool:
    """Unsloth's own keys only describe how the adapter was trained."""
    return key in _KNOWN_SETTINGS or key in _SUPPORTED_VALUES or key.startswith("unsloth_")


def _pattern(key: str) -> re.Pattern[str]:
    """A key is a regular expression for the last parts of a module's name."""
    return re.compile(rf"(.*\.)?({key})$")


def _text(value: Any) -> str | None:
    return str(value) if value else None


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"an alpha is {value}")
    return float(value)
