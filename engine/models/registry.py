"""The model families that run on our own decoder. Any other model runs on the transformers backend."""

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.families.gemma import Gemma2, Gemma3
from surefoot.engine.models.families.gemma4 import Gemma4
from surefoot.engine.models.families.gpt_oss import GptOss
from surefoot.engine.models.families.lfm2 import Lfm2, Lfm2Moe
from surefoot.engine.models.families.llama import Llama
from surefoot.engine.models.families.mistral import Ministral3, Mistral
from surefoot.engine.models.families.mixtral import Mixtral
from surefoot.engine.models.families.qwen2 import Qwen2
from surefoot.engine.models.families.qwen3 import Qwen3
from surefoot.engine.models.families.qwen3_5 import Qwen35, Qwen35Moe
from surefoot.engine.models.families.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral3": Ministral3,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_vl_text": Qwen3,  # without images, the three positions of its RoPE are all the token's own
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl_moe_text": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "gpt_oss": GptOss,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
}
"""By the model_type in config.json, or in its text_config."""

MULTIMODAL_TYPES = frozenset(
    {"mistral3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified", "lfm2_vl"}
)
"""The models that, given only text, are just their text part. Others may treat a prompt in a way of their own."""


def family_names(conjunction: str = "and") -> str:
    """The families as a list for a message: "A, B and C"."""
    *others, last = dict.fromkeys(family.family_name for family in FAMILIES.values())
    return f"{', '.join(others)} {conjunction} {last}"
