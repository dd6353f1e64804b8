"""Opens the head that a speculative_config names, and builds its network."""

from pathlib import Path

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.gguf.locate import find_gguf
from surefoot.engine.models.heads.assistant.checkpoint import AssistantCheckpoint, AssistantFiles
from surefoot.engine.models.heads.assistant.network import AssistantHead
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.dflash.checkpoint import DFlashCheckpoint
from surefoot.engine.models.heads.dflash.network import DFlashHead
from surefoot.engine.models.heads.eagle.checkpoint import EagleCheckpoint
from surefoot.engine.models.heads.eagle.network import EagleHead
from surefoot.engine.models.heads.feature_head import FeatureHead
from surefoot.engine.models.heads.kinds import detect_kind, wrong_method_error
from surefoot.engine.models.heads.mtp.checkpoint import (
    MtpCheckpoint,
    check_same_shape,
    check_takes_mtp_head,
    takes_mtp_head,
)
from surefoot.engine.models.heads.mtp.network import MtpHead
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.errors import ModelError
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import QuantSpec
from surefoot.spec_decode.config import DFLASH_METHODS, SpeculativeConfig

Head = FeatureHead | DFlashHead | AssistantHead


def open_head(config: SpeculativeConfig, target: Checkpoint) -> HeadCheckpoint | None:
    """Opens the head of a config that `uses_model`. Returns None if the config names a draft model."""
    if config.model is None:
        check_takes_mtp_head(target)
        return MtpCheckpoint(target.name, target.mtp_weights(), target)
    name = str(config.model)
    if path := find_gguf(name, config.revision):
        return _open_in_gguf(name, path, config.method, target)
    return _open_in_folder(name, config, target)


def _open_in_gguf(name: str, path: Path, method: str | None, target: Checkpoint) -> HeadCheckpoint | None:
    from surefoot.engine.models.heads.gguf_heads import open_gguf_head  # imported late, as it needs gguf

    if method not in (None, "draft_model", "mtp"):
        raise ModelError(
            f"{name!r} is a GGUF file, and DFlash, DSpark and EAGLE heads are read only from their original files; "
            'give the head\'s folder, or "method": "draft_model"'
        )
    head = open_gguf_head(name, path, target, wants_mtp=method == "mtp")
    if head is not None and method == "draft_model":
        raise ModelError(f'{name!r} holds a head, and no whole model; give the method "mtp", not "draft_model"')
    return head


def _open_in_folder(name: str, config: SpeculativeConfig, target: Checkpoint) -> HeadCheckpoint | None:
    """Opens the head in a folder or a hub repository, if it holds one."""
    revision = config.revision
    method = config.method or detect_kind(name, revision)
    if method == "eagle" or method == "eagle3":
        return EagleCheckpoint(
            name, revision, target, method, config.eagle_aux_hidden_state_layer_ids, config.rope_theta
        )
    if method in DFLASH_METHODS:
        return DFlashCheckpoint(name, revision, target, method, config.rope_theta)
    kind = detect_kind(name, revision)
    if kind == "assistant" and method != "draft_model":
        return AssistantFiles(name, revision, target)
    if kind is not None:
        raise wrong_method_error(name, kind, str(method))
    if method == "mtp":  # a whole model, of which only the head is read
        files = ModelFiles(name, revision)
        check_same_shape(name, files.raw_config, target)
        return MtpCheckpoint(name, files.mtp_weights(), target)
    return None


def open_own_head(target: Checkpoint) -> MtpCheckpoint | None:
    """Opens the MTP head that the target's checkpoint carries, if it has one."""
    if not takes_mtp_head(target):
        return None
    weights = target.mtp_weights()
    return MtpCheckpoint(target.name, weights, target) if weights.names else None


def load_head(checkpoint: HeadCheckpoint, target: LanguageModel, kernels: Kernels, quant: QuantSpec | None) -> Head:
    match checkpoint:
        case EagleCheckpoint():
            return EagleHead(checkpoint, target, kernels, quant)
        case MtpCheckpoint():
            return MtpHead(checkpoint, target, kernels, quant)
        case DFlashCheckpoint():
            return DFlashHead(checkpoint, target, kernels, quant)
    assert isinstance(checkpoint, AssistantCheckpoint)
    return AssistantHead(checkpoint, target, kernels, quant)
