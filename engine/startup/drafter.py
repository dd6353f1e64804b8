"""Opens, loads and builds the drafter on the device that a speculative_config asks for."""

import logging

from surefoot.engine.config import EngineConfig
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.gguf.locate import find_gguf
from surefoot.engine.models.heads.assistant.checkpoint import AssistantCheckpoint
from surefoot.engine.models.heads.assistant.network import AssistantHead
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.dflash.network import DFlashHead
from surefoot.engine.models.heads.feature_head import FeatureHead
from surefoot.engine.models.heads.loading import Head, open_head, open_own_head
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.opening import open_checkpoint
from surefoot.engine.startup.model_loader import ModelLoader, check_can_run
from surefoot.errors import ModelError, OptionError
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.config import SpeculativeConfig
from surefoot.spec_decode.drafters.assistant import AssistantDrafter
from surefoot.spec_decode.drafters.base import Drafter
from surefoot.spec_decode.drafters.block import BlockDrafter
from surefoot.spec_decode.drafters.draft_model import DraftModel, ModelDrafter
from surefoot.spec_decode.drafters.eagle import EagleDrafter
from surefoot.spec_decode.drafters.ngram import NgramDrafter

logger = logging.getLogger("surefoot")


def open_drafter(config: EngineConfig, target: Checkpoint) -> Checkpoint | HeadCheckpoint | None:
    """Opens the draft model or the head that was asked for, and checks that it fits the target."""
    speculative = config.speculative_config
    if speculative is None or not speculative.uses_model:
        return None
    head = open_head(speculative, target)
    if isinstance(head, AssistantCheckpoint) and config.tensor_parallel_size > 1:
        raise OptionError(
            f"{head.name!r} reads the target's KV cache, which tensor parallelism divides between the ranks; use one "
            "rank, or another drafter"
        )
    if head is not None:
        return head
    assert speculative.model is not None
    # The `tokenizer` option covers a GGUF drafter too, as its file may have a splitting rule that is not known.
    tokenizer = config.tokenizer if find_gguf(speculative.model, speculative.revision) else None
    drafter = open_checkpoint(speculative.model, speculative.revision, config.trust_remote_code, tokenizer)
    _check_tokenizer(target, drafter)
    check_can_run(drafter)
    return drafter


def load_own_head(
    loader: ModelLoader, target: Checkpoint, model: LanguageModel
) -> tuple[HeadCheckpoint, DraftModel | Head] | tuple[None, None]:
    """Loads the MTP head in the target's checkpoint, if the config is `auto` and there is one.

    No one asked for it, so a head that cannot be used is no reason to refuse the target.
    """
    speculative = loader.config.speculative_config
    if speculative is None or not speculative.takes_own_head:
        return None, None
    try:
        files = open_own_head(target)
        if files is None:
            return None, None
        head = loader.load_drafter(files, model)
    except ModelError as error:
        logger.warning("speculating without the MTP head of %r: %s", target.name, str(error).partition("; ")[0])
        return None, None
    logger.warning(
        'drafting with the MTP head in %r; to leave it out, set the speculative method to "suffix"', target.name
    )
    return files, head


def make_drafter(
    config: SpeculativeConfig, device_state: DeviceState, network: DraftModel | Head | None, step_budget: int
) -> Drafter:
    """Builds the drafter on the device around its loaded network, if it has one."""
    # The target's last chunk of a prompt and what it accepted, with room to spare.
    max_catch_up_tokens = 2 * step_budget
    if isinstance(network, FeatureHead):
        return EagleDrafter(network, device_state, max_catch_up_tokens)
    if isinstance(network, DFlashHead):
        return BlockDrafter(network, device_state, step_budget)
    if isinstance(network, AssistantHead):
        return AssistantDrafter(network, device_state)
    if network is not None:
        return ModelDrafter(network, device_state, max_catch_up_tokens)
    was_asked_for = config.method == "ngram" or config.sets_ngram_size
    return NgramDrafter(device_state, config.prompt_lookup_min, config.prompt_lookup_max, is_fallback=not was_asked_for)


def _check_tokenizer(target: Checkpoint, drafter: Checkpoint) -> None:
    """Refuses a draft model with another vocabulary.

    Added tokens may differ, as they do between a family's releases, since that can only cost a draft token. For
    the same reason the drafter may have no rows for the target's last ids.
    """
    added = target.tokenizer.added_tokens_decoder.keys() | drafter.tokenizer.added_tokens_decoder.keys()

    def base_vocab(checkpoint: Checkpoint) -> dict[str, int]:
        return {text: token for text, token in checkpoint.tokenizer.get_vocab().items() if token not in added}

    if base_vocab(target) != base_vocab(drafter):
        raise ModelError(
            f"the drafter {drafter.name!r} has another tokenizer than {target.name!r}; choose a drafter from the same "
            'family, or the "auto" method'
        )
