"""Opens the head that a speculative_config names, and builds its network."""

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.gguf.locate import find_gguf
from surefoot.engine.models.heads.assistant.checkpoint import AssistantCheckpoint
from surefoot.engine.models.heads.assistant.network import AssistantHead
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.dflash.checkpoint import DFlashCheckpoint
from surefoot.engine.models.heads.dflash.network import DFlashHead
from surefoot.engine.models.heads.eagle.checkpoint import EagleCheckpoint
from surefoot.engine.models.heads.eagle.network import EagleHead
from surefoot.engine.models.heads.feature_head import FeatureHead
from surefoot.engine.models.heads.methods import detect_method, wrong_method_error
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
    model = config.model
    if model is None:
        check_takes_mtp_head(target)
        return MtpCheckpoint(target.name, target.mtp_weights(), target)
    if path := find_gguf(model, config.revision):
        if config.method not in (None, "draft_model", "mtp"):
            raise ModelError(
                f"{str(model)!r} is a GGUF file, and EAGLE, DFlash and DSpark heads are read only from their original "
                'files; give the head\'s folder, or "method": "draft_model"'
            )
        if config.method == "draft_model":
            return None
        from surefoot.engine.models.heads.gguf_heads import open_gguf_head  # imported late, as it needs gguf

        return open_gguf_head(str(model), path, target, wants_mtp=config.method == "mtp")

    method = config.method or detect_method(model, config.revision)
    if method == "eagle" or method == "eagle3":
        aux_layers = config.eagle_aux_hidden_state_layer_ids
        return EagleCheckpoint(model, config.revision, target, method, aux_layers, config.rope_theta)
    if method in DFLASH_METHODS:
        return DFlashCheckpoint(model, config.revision, target, method, config.rope_theta)
    if method is None:
        return None
    found = detect_method(model, config.revision)
    if found is not None and found != method:
        raise wrong_method_error(str(model), found, method)
    if found == "mtp":
        return AssistantCheckpoint(model, config.revision, target)
    if method == "mtp":
        files = ModelFiles(model, config.revision)
        check_same_shape(files.name, files.raw_config, target)
        return MtpCheckpoint(files.name, files.mtp_weights(), target)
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
