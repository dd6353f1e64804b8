"""What a job's record holds of the model and the options: all that could change a row's result."""

import hashlib
from pathlib import Path
from typing import Any

from surefoot.engine.config import EngineConfig
from surefoot.errors import ModelError
from surefoot.sampling.params import SamplingParams

_ENGINE_OPTIONS = {
    "allow_control_tokens",
    "chat_template",
    "default_chat_template_kwargs",
    "dtype",
    "generation_config",
    "override_generation_config",
    "quantization",
    "reasoning_parser",
    "revision",
    "tokenizer",
    "tool_call_parser",
}
_OPTIONS_FOR_SPEED = {"speculation", "prediction", "cache_salt"}
_MODEL_FILES = ("*.safetensors", "*.gguf", "*.bin", "*.jinja", "config.json", "adapter_config.json", "tokenizer*")
_NUM_SAMPLES = 64
_SAMPLE_BYTES = 1 << 14


def model_identity(model: str) -> str:
    """A hub name as it is. For files, a digest of samples of them: they may be moved, but not replaced."""
    path = Path(model).expanduser()
    digest = hashlib.sha256()
    try:
        in_folder = {file for pattern in _MODEL_FILES for file in path.glob(pattern) if file.is_file()}
        files = [path] if path.is_file() else sorted(in_folder)
        for file in files:
            size = file.stat().st_size
            digest.update(b"%d:" % size)
            with file.open("rb") as content:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                    content.seek(offset)
                    digest.update(content.read(_SAMPLE_BYTES))
    except OSError as error:
        raise ModelError(f"cannot read the model {model!r} ({error.strerror}); check the path") from None
    return f"sha256:{digest.hexdigest()}" if files else model


def options_identity(config: EngineConfig, params: SamplingParams) -> dict[str, Any]:
    """The options that were given and that bear on the output. Those for speed and memory may change between runs."""
    engine_options = config.model_dump(mode="json", include=_ENGINE_OPTIONS, exclude_defaults=True)
    return engine_options | params.model_dump(mode="json", exclude=_OPTIONS_FOR_SPEED, exclude_unset=True)
