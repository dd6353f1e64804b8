"""An MTP head's weights, from the target's own checkpoint or from another copy of that model."""

from typing import Any

from surefoot.engine.models.families.qwen3_5 import Qwen35
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.compatibility import another_target_error
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError


class MtpCheckpoint(HeadCheckpoint):
    """The tensors of an MTP head. It has no config of its own, as its layer is one of the target's kind."""

    architecture: Qwen35

    def __init__(self, name: str, weights: WeightSource, target: Checkpoint) -> None:
        """`weights` has the tensors under `mtp.`, without that prefix."""
        check_takes_mtp_head(target)
        assert isinstance(target.architecture, Qwen35)
        if not weights.names:
            raise ModelError(
                f"{name!r} has no MTP head, which transformers and some quantizers drop when they save a model; add "
                '"model" to speculative_config, with the original checkpoint or an MTP file in GGUF'
            )
        if any(tensor.startswith("layers.1.") for tensor in weights.names):
            raise ModelError(f"the MTP head of {name!r} has several layers, which is not supported; use another method")
        self.name = name
        self._source = weights
        self.target = target
        self.architecture = target.architecture
        self.draft_vocab_size = target.dims.vocab_size
        self.aux_layers = (target.dims.num_layers,)

    def _open_weights(self) -> WeightSource:
        return self._source

    def _unused_tensor_error(self, name: str) -> ModelError:
        return ModelError(f"the MTP head of {self.name!r} has no place for the tensor {name!r}; use another method")


def takes_mtp_head(target: Checkpoint) -> bool:
    """Whether the target is of a family whose MTP head can run."""
    return target.is_native and isinstance(target.architecture, Qwen35) and bool(target.architecture.attention_layers)


def check_takes_mtp_head(target: Checkpoint) -> None:
    if not takes_mtp_head(target):
        raise ModelError(
            f"MTP heads run only for Qwen3.5 and its successors, and {target.name!r} is not one; for Gemma 4, add its "
            'assistant to speculative_config as "model", and otherwise use another method'
        )


def check_same_shape(name: str, raw_config: dict[str, Any], target: Checkpoint) -> None:
    """Refuses to take the head of a checkpoint whose config describes another model than the target."""
    check_takes_mtp_head(target)
    text_config = raw_config.get("text_config")
    stated = text_config if isinstance(text_config, dict) else raw_config
    dims = target.dims
    sizes = {"hidden_size": dims.hidden_size, "vocab_size": dims.vocab_size, "num_hidden_layers": dims.num_layers}
    for key, size in sizes.items():
        if stated.get(key, size) != size:
            raise another_target_error(name, target, f"its {key} is {stated[key]!r}, not {size}")
