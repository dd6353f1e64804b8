"""The model families that run on our own decoder. Any other model runs on the transformers backend."""

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.llama import Llama
from surefoot.engine.models.mistral import Mistral
from surefoot.engine.models.qwen2 import Qwen2
from surefoot.engine.models.qwen3 import Qwen3

FAMILIES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
"""By the model_type in config.json."""


def family_names(conjunction: str = "and") -> str:
    """The families as a list for a message: "A, B and C"."""
    *others, last = (family.family_name for family in FAMILIES.values())
    return f"{', '.join(others)} {conjunction} {last}"
