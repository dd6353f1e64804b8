"""The GGUF architectures that run. Any other is refused."""

from surefoot.engine.models.gguf.families.base import GGUFFamily
from surefoot.engine.models.gguf.families.gemma import GGUFGemma2, GGUFGemma3
from surefoot.engine.models.gguf.families.gemma4 import GGUFGemma4
from surefoot.engine.models.gguf.families.gpt_oss import GGUFGptOss
from surefoot.engine.models.gguf.families.lfm2 import GGUFLfm2, GGUFLfm2Moe
from surefoot.engine.models.gguf.families.llama import GGUFLlama, GGUFMistral3
from surefoot.engine.models.gguf.families.qwen import GGUFQwen2, GGUFQwen3, GGUFQwen3Moe
from surefoot.engine.models.gguf.families.qwen3_5 import GGUFQwen35, GGUFQwen35Moe
from surefoot.engine.models.gguf.header import Header
from surefoot.errors import ModelError

GGUF_FAMILIES: dict[str, type[GGUFFamily]] = {
    "llama": GGUFLlama,
    "mistral3": GGUFMistral3,
    "qwen2": GGUFQwen2,
    "qwen3": GGUFQwen3,
    "qwen3vl": GGUFQwen3,
    "qwen3moe": GGUFQwen3Moe,
    "qwen3vlmoe": GGUFQwen3Moe,
    "qwen35": GGUFQwen35,
    "qwen35moe": GGUFQwen35Moe,
    "gemma2": GGUFGemma2,
    "gemma3": GGUFGemma3,
    "gemma4": GGUFGemma4,
    "gpt-oss": GGUFGptOss,
    "lfm2": GGUFLfm2,
    "lfm2moe": GGUFLfm2Moe,
}
"""By general.architecture."""

ASSISTANT_ARCHITECTURE = "gemma4-assistant"


def read_family(header: Header, only_mtp: bool = False) -> GGUFFamily:
    """Refuses a file that holds something other than a language model of a known architecture."""
    name = header.metadata.file_name
    file_kind = header.metadata.get("general.type", str, "model")
    if file_kind == "mmproj" or header.metadata.get("general.architecture", str, "") == "clip":
        raise ModelError(f"{name!r} is a vision or audio projector, not a model; give the model's own GGUF file")
    if file_kind == "adapter":
        raise ModelError(f"{name!r} is a LoRA adapter, not a model; merge it into its base with llama-export-lora")
    if file_kind != "model":
        raise ModelError(f"{name!r} is of the type {file_kind[:80]!r}, not a model; give the model's own GGUF file")
    architecture = header.metadata.get("general.architecture", str)
    if architecture == ASSISTANT_ARCHITECTURE:
        raise ModelError(f"{name!r} is a Gemma 4 assistant, not a model; give it as the model in speculative_config")
    check_architecture(name, architecture)
    return GGUF_FAMILIES[architecture](header, architecture, only_mtp)


def check_architecture(name: str, architecture: str) -> None:
    if architecture not in (*GGUF_FAMILIES, ASSISTANT_ARCHITECTURE):
        raise ModelError(
            f"{name!r} has the architecture {architecture[:80]!r}, and GGUF files run only for "
            f"{', '.join(GGUF_FAMILIES)}; use the model's safetensors"
        )
