"""Opens a drafter's GGUF file, if it holds a head."""

from copy import deepcopy
from pathlib import Path

from transformers import PreTrainedConfig

from surefoot.engine.models.gguf.families.gemma4 import GGUFGemma4Assistant
from surefoot.engine.models.gguf.families.parts import LayerTensor
from surefoot.engine.models.gguf.families.registry import ASSISTANT_ARCHITECTURE, read_family
from surefoot.engine.models.gguf.header import Header, read_header
from surefoot.engine.models.gguf.source import GGUFSource
from surefoot.engine.models.heads.assistant.architecture import Gemma4Assistant
from surefoot.engine.models.heads.assistant.checkpoint import AssistantCheckpoint
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.mtp.checkpoint import MtpCheckpoint, check_same_shape
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.source import WeightSource


class _GGUFAssistantCheckpoint(AssistantCheckpoint):
    def __init__(self, name: str, header: Header, target: Checkpoint) -> None:
        family = GGUFGemma4Assistant(header, ASSISTANT_ARCHITECTURE)
        self.name = name
        self._source = GGUFSource(name, header, family)
        self._fit(target, PreTrainedConfig(**deepcopy(family.config)), family.config["backbone_hidden_size"])
        architecture = family.adjust(self.architecture, self.weights)
        assert isinstance(architecture, Gemma4Assistant)
        self.architecture = architecture

    def _open_weights(self) -> WeightSource:
        return self._source


def open_gguf_head(name: str, path: Path, target: Checkpoint, wants_mtp: bool) -> HeadCheckpoint | None:
    """Returns None for a whole model, unless its MTP head is wanted."""
    header = read_header(path)
    if header.metadata.get("general.architecture", str, "") == ASSISTANT_ARCHITECTURE:
        return _GGUFAssistantCheckpoint(name, header, target)
    layers = {tensor.layer for tensor in map(LayerTensor.parse, header.tensors) if tensor}
    if not (wants_mtp or (layers and 0 not in layers)):
        return None
    family = read_family(header, only_mtp=True)
    check_same_shape(name, family.config, target)
    return MtpCheckpoint(name, GGUFSource(name, header, family), target)
