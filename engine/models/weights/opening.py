"""Opens a model, its tokenizer or its weights by name, whatever their format.

What is slow to import is imported late: a folder of safetensors needs no gguf package, and the other tensor-parallel
ranks need no transformers.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.engine.models.gguf.locate import find_gguf
from surefoot.engine.models.weights.adapter.files import AdapterFiles
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.engine.models.weights.source import WeightSource

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from surefoot.engine.models.weights.checkpoint import Checkpoint


def open_checkpoint(
    name: str | Path, revision: str | None = None, trust_remote_code: bool = False, tokenizer: str | Path | None = None
) -> "Checkpoint":
    """Reads a model's config and tokenizer. `tokenizer` names one to use in place of the model's own."""
    from surefoot.engine.models.weights.adapter.checkpoint import AdapterCheckpoint
    from surefoot.engine.models.weights.checkpoint import Checkpoint

    other_tokenizer = None if tokenizer is None else open_tokenizer(tokenizer, trust_remote_code)
    path = find_gguf(name, revision)
    if path is None:
        if (adapter_config := AdapterFiles(name, revision).read_config()) is not None:
            return AdapterCheckpoint(name, revision, trust_remote_code, other_tokenizer, adapter_config)
        return Checkpoint(name, revision, trust_remote_code, other_tokenizer)
    from surefoot.engine.models.gguf.checkpoint import GGUFCheckpoint

    return GGUFCheckpoint(str(name), path, other_tokenizer)


def open_tokenizer(name: str | Path, trust_remote_code: bool = False) -> "PreTrainedTokenizerBase":
    """The tokenizer in a folder, a hub repository or a GGUF file. It needs no model beside it."""
    from surefoot.engine.models.weights.tokenizer_files import load_named_tokenizer

    path = find_gguf(name, None, for_tokenizer=True)
    if path is None:
        return load_named_tokenizer(name, trust_remote_code)
    from surefoot.engine.models.gguf.header import read_header
    from surefoot.engine.models.gguf.tokenizer import build_tokenizer

    tokenizer = build_tokenizer(read_header(path).metadata)
    tokenizer.name_or_path = str(name)
    return tokenizer


def open_weights(path: Path) -> WeightSource:
    """The weights in a folder or a GGUF file on this machine."""
    if path.is_dir():
        return ModelFiles(path, None).weights
    from surefoot.engine.models.gguf.header import read_header
    from surefoot.engine.models.gguf.source import GGUFSource

    return GGUFSource(str(path), read_header(path))
