"""Builds the proposer that a speculative_config asks for."""

import functools
from collections.abc import Callable, Sequence

from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.adaptive.planner import Planner
from surefoot.spec_decode.adaptive.tuner import Tuner
from surefoot.spec_decode.config import MAX_TUNED_DRAFT_LEN, SpeculativeConfig
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.drafters.base import Drafter
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.factory import LookupFactory
from surefoot.spec_decode.plan import Group, Mode
from surefoot.spec_decode.proposer import Proposer
from surefoot.structured.tokens.vocabulary import Vocabulary

_DEFAULT_HISTORY_TOKENS = 65_536
# The tuner's first guesses at the number of rows from which a pass is bound by arithmetic rather than by memory.
_GPU_KNEE = 250.0
_CPU_KNEE = 6.0
_MIN_SIZE_RATIO = 0.002  # its first guess at the cost of a drafter with no weights, as a share of the target's


def max_draft_len(config: EngineConfig) -> int:
    """The longest draft that the engine will make: 0 with speculation off."""
    speculative = config.speculative_config
    return 0 if speculative is None else speculative.num_speculative_tokens or MAX_TUNED_DRAFT_LEN


def make_proposer(
    config: EngineConfig,
    device_state: DeviceState,
    drafter: Drafter,
    size_ratio: float,
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
) -> Proposer:
    """Builds the proposer around a drafter whose weights are `size_ratio` of the target's."""
    speculative = config.speculative_config
    assert speculative is not None
    history_tokens = speculative.suffix_history_tokens
    if history_tokens is None:  # drafting from earlier replies shares text between requests, as the prefix cache does
        history_tokens = _DEFAULT_HISTORY_TOKENS if config.enable_prefix_caching else 0
    canonical_tokenizer = CanonicalTokenizer(_plain_encoder(tokenizer), vocabulary)
    lookup_factory = LookupFactory(speculative.lookup_sources, canonical_tokenizer, history_tokens)

    overlaps_host = device_state.timeline.overlaps_host
    is_async = bool(config.async_scheduling)
    is_fixed_length = speculative.num_speculative_tokens is not None
    knee = _GPU_KNEE if overlaps_host else _CPU_KNEE
    tuner = Tuner(knee, max(size_ratio, _MIN_SIZE_RATIO), drafter.prior_acceptance, drafter.block)
    modes = functools.cache(
        functools.partial(_allowed_modes, speculative, drafter.is_fallback, overlaps_host, is_async)
    )
    planner = Planner(tuner, modes, max_draft_len(config), is_fixed_length, overlaps_host, is_async)
    return Proposer(device_state, lookup_factory, drafter, tuner, planner, is_fixed_length)


def _allowed_modes(
    config: SpeculativeConfig, is_fallback: bool, overlaps_host: bool, is_async: bool, group: Group
) -> list[Mode]:
    """The modes among which the planner may choose for a group, the likeliest first."""
    is_fixed_length = config.num_speculative_tokens is not None
    if not (config.mask_drafts or group.has_prediction):
        modes = [Mode.DEVICE]
    elif group.has_prediction or config.asks_for_suffix or not (overlaps_host or is_async):
        modes = [Mode.HOST]  # a lookup drafter was asked for by name, or the host loses nothing by waiting
    elif not (group.is_constrained or config.lookup_sources):
        modes = [Mode.DEVICE]  # the host has neither masks nor lookups to add
    elif group.is_constrained or (is_fallback and not is_async):
        modes = [Mode.HOST, Mode.DEVICE]
    else:
        modes = [Mode.DEVICE, Mode.HOST]
    if not is_fixed_length:
        return [*modes, Mode.OFF]
    return modes if is_async else modes[:1]  # so that synchronous steps draft alike in every run


def _plain_encoder(tokenizer: PreTrainedTokenizerBase) -> Callable[[str], Sequence[int]]:
    """Encodes without special tokens. For a short text, transformers' wrapper takes longer than the tokenizer does."""
    encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return encode
    encode("")  # turns off any truncation and padding that the tokenizer was saved with
    return lambda text: backend.encode(text, add_special_tokens=False).ids


def make_draft_buffer(config: EngineConfig, device_state: DeviceState, proposer: Proposer | None) -> DraftBuffer:
    """Makes the draft buffer, with room for draft probabilities only if the drafter samples."""
    if proposer is None or not proposer.drafter.samples_tokens:
        return DraftBuffer(device_state, 0)
    return DraftBuffer(device_state, min(config.max_num_batched_tokens, config.max_num_seqs * max_draft_len(config)))
