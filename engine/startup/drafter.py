"""Opens, loads and builds the drafter on the device that a speculative_config asks for."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

from surefoot.engine.config import EngineConfig
from surefoot.engine.models.gguf.locate import find_gguf
from surefoot.engine.models.heads.assistant.checkpoint import AssistantCheckpoint
from surefoot.engine.models.heads.assistant.network import AssistantHead
from surefoot.engine.models.heads.dflash.network import DFlashHead
from surefoot.engine.models.heads.feature_head import FeatureHead
from surefoot.engine.models.heads.loading import Head, open_head, open_own_head
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.opening import open_checkpoint
from surefoot.engine.startup.model_loader import DrafterFiles, check_can_run
from surefoot.errors import ModelError, OptionError
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.config import SpeculativeConfig
from surefoot.spec_decode.drafters.assistant import AssistantDrafter
from surefoot.spec_decode.drafters.base import Drafter
from surefoot.spec_decode.drafters.block import BlockDrafter
from surefoot.spec_decode.drafters.draft_model import DraftModel, ModelDrafter
from surefoot.spec_decode.drafters.eagle import EagleDrafter
from surefoot.spec_decode.drafters.ngram import NgramDrafter

T = TypeVar("T")

logger = logging.getLogger("surefoot")


def open_drafter(config: EngineConfig, target: Checkpoint) -> DrafterFiles | None:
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


def with_own_head(target: Checkpoint, build: Callable[[DrafterFiles | None], T]) -> T:
    """Calls `build` with the MTP head in the target's checkpoint, or with None if there is no such head.

    No one asked for that head. So if it is faulty or does not fit in memory, `build` is called again without it.
    """
    try:
        head = open_own_head(target)
        built = None if head is None else build(head)
    except (ModelError, OptionError) as error:
        cause = str(error).partition("; ")[0]
    else:
        if built is None:
            return build(None)
        logger.warning(
            'drafting with the MTP head in %r; "use_mtp": false in speculative_config leaves it out', target.name
        )
        return built
    gc.collect()  # the first attempt's tensors
    built = build(None)
    logger.warning("speculating without the MTP head of %r: %s", target.name, cause)
    return built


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
