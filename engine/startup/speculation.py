"""Builds the proposer that a speculative_config asks for."""

import functools

from surefoot.engine.config import EngineConfig
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.eagle.checkpoint import EagleCheckpoint, detect_eagle_method
from surefoot.engine.models.eagle.network import EagleHead
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import ModelError
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.adaptive.tuner import Tuner
from surefoot.spec_decode.config import MAX_TUNED_DRAFT_LEN, SpeculativeConfig
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.drafters.base import Drafter
from surefoot.spec_decode.drafters.draft_model import ModelDrafter
from surefoot.spec_decode.drafters.eagle import EagleDrafter
from surefoot.spec_decode.drafters.ngram import NgramDrafter
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.factory import LookupFactory
from surefoot.spec_decode.proposer import Proposer
from surefoot.structured.tokens.vocabulary import Vocabulary

_DEFAULT_HISTORY_TOKENS = 65_536
# The tuner's first guesses at the number of rows from which a pass is bound by arithmetic rather than by memory.
_GPU_KNEE = 100.0
_CPU_KNEE = 6.0
_MIN_SIZE_RATIO = 0.002  # its first guess at the cost of a drafter with no weights, as a share of the target's


def max_draft_len(config: EngineConfig) -> int:
    """The longest draft that the engine will make: 0 with speculation off."""
    speculative = config.speculative_config
    return 0 if speculative is None else speculative.num_speculative_tokens or MAX_TUNED_DRAFT_LEN


def open_drafter(config: EngineConfig, target: Checkpoint, vocab_size: int) -> Checkpoint | EagleCheckpoint | None:
    """Opens the drafter's checkpoint, if there is one, and checks that it fits the target. It reads no weights."""
    speculative = config.speculative_config
    if speculative is None or speculative.model is None:
        return None
    model = speculative.model
    revision = speculative.revision
    method = speculative.method or detect_eagle_method(model, revision)
    if method == "eagle" or method == "eagle3":
        aux_layers = speculative.eagle_aux_hidden_state_layer_ids
        return EagleCheckpoint(model, revision, target, method, aux_layers, speculative.rope_theta)
    head_method = detect_eagle_method(model, revision) if speculative.method else None
    if head_method:
        raise ModelError(f'{str(model)!r} is an EAGLE head, not a draft model; give "method": "{head_method}"')
    drafter = Checkpoint(model, revision, config.trust_remote_code)
    _check_tokenizer(target, drafter, vocab_size)
    return drafter


def make_proposer(
    config: EngineConfig,
    device_state: DeviceState,
    network: LanguageModel | EagleHead | None,
    size_ratio: float,
    target: Checkpoint,
    vocabulary: Vocabulary,
) -> Proposer | None:
    """Builds the proposer around the drafter's loaded network, whose size is `size_ratio` of the target's."""
    speculative = config.speculative_config
    if speculative is None:
        return None
    history_tokens = speculative.suffix_history_tokens
    if history_tokens is None:  # drafting from earlier replies shares text between requests, as the prefix cache does
        history_tokens = _DEFAULT_HISTORY_TOKENS if config.enable_prefix_caching else 0
    encode = functools.partial(target.tokenizer.encode, add_special_tokens=False, verbose=False)
    lookup_factory = LookupFactory(speculative.lookup_sources, CanonicalTokenizer(encode, vocabulary), history_tokens)
    drafter = _make_drafter(speculative, device_state, network, config.max_num_batched_tokens)
    tuner = None
    if speculative.num_speculative_tokens is None:
        knee = _GPU_KNEE if device_state.device.type == "cuda" else _CPU_KNEE
        tuner = Tuner(knee, max(size_ratio, _MIN_SIZE_RATIO))
    return Proposer(device_state, lookup_factory, drafter, tuner)


def make_draft_buffer(config: EngineConfig, device_state: DeviceState, proposer: Proposer | None) -> DraftBuffer:
    """Makes the draft buffer, with room for draft probabilities only if the drafter samples."""
    if proposer is None or not proposer.drafter.samples_tokens:
        return DraftBuffer(device_state, 0)
    return DraftBuffer(device_state, min(config.max_num_batched_tokens, config.max_num_seqs * max_draft_len(config)))


def _make_drafter(
    config: SpeculativeConfig, device_state: DeviceState, network: LanguageModel | EagleHead | None, step_budget: int
) -> Drafter:
    # The target's last chunk of a prompt and what it accepted, with room to spare.
    max_catch_up_tokens = 2 * step_budget
    if isinstance(network, EagleHead):
        return EagleDrafter(network, device_state, max_catch_up_tokens)
    if network is not None:
        return ModelDrafter(network, device_state, max_catch_up_tokens)
    was_asked_for = config.method == "ngram" or config.sets_ngram_size
    return NgramDrafter(device_state, config.prompt_lookup_min, config.prompt_lookup_max, is_fallback=not was_asked_for)


def _check_tokenizer(target: Checkpoint, drafter: Checkpoint, vocab_size: int) -> None:
    """Refuses a draft model with another vocabulary.

    Added tokens may differ, as they do between a family's releases, since that can only cost a draft token.
    """
    added = target.tokenizer.added_tokens_decoder.keys() | drafter.tokenizer.added_tokens_decoder.keys()

    def base_vocab(checkpoint: Checkpoint) -> dict[str, int]:
        return {text: token for text, token in checkpoint.tokenizer.get_vocab().items() if token not in added}

    if base_vocab(target) != base_vocab(drafter) or drafter.dims.vocab_size < vocab_size:
        raise ModelError(
            f"the drafter {drafter.name!r} has another tokenizer than {target.name!r}; choose a drafter from the same "
            'family, or the "auto" method'
        )
