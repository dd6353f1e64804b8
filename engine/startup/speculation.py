"""Builds the proposer that a speculative_config asks for."""

import functools

from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.eagle.checkpoint import HeadCheckpoint, looks_like_head
from surefoot.engine.models.eagle.network import EagleHead
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import ModelError
from surefoot.spec_decode.adaptive.tuner import Tuner
from surefoot.spec_decode.combiner import Combiner
from surefoot.spec_decode.config import SpeculativeConfig
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.drafters.base import Drafter
from surefoot.spec_decode.drafters.draft_model import ModelDrafter
from surefoot.spec_decode.drafters.eagle import EagleDrafter
from surefoot.spec_decode.drafters.ngram import NgramDrafter
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.factory import LookupFactory
from surefoot.structured.tokens.vocabulary import Vocabulary

_HISTORY_TOKENS = 65_536
_KNEES = {"cuda": 100.0}  # as PassCost takes it
_CPU_KNEE = 6.0


def open_drafter(config: EngineConfig, target: Checkpoint, vocab_size: int) -> Checkpoint | HeadCheckpoint | None:
    speculative = config.speculative_config
    if speculative is None or speculative.model is None:
        return None
    model, revision = speculative.model, speculative.revision
    method = speculative.method or looks_like_head(model, revision)
    if method == "eagle" or method == "eagle3":
        taps = speculative.eagle_aux_hidden_state_layer_ids
        return HeadCheckpoint(model, revision, target, method, taps, speculative.rope_theta)
    if stated := speculative.method and looks_like_head(model, revision):
        raise ModelError(f'{str(model)!r} is an EAGLE head, not a draft model; give "method": "{stated}"')
    drafter = Checkpoint(model, revision, config.trust_remote_code)
    _check_tokenizer(target, drafter, vocab_size)
    return drafter


def _check_tokenizer(target: Checkpoint, drafter: Checkpoint, vocab_size: int) -> None:
    """Added tokens may differ, as they do between a family's releases: that can only cost a draft."""
    added = target.tokenizer.added_tokens_decoder.keys() | drafter.tokenizer.added_tokens_decoder.keys()
    ours, theirs = ({t: i for t, i in c.tokenizer.get_vocab().items() if i not in added} for c in (target, drafter))
    if ours != theirs or drafter.dims.vocab_size < vocab_size:
        raise ModelError(
            f"the drafter {drafter.name!r} has another tokenizer than {target.name!r}; choose a drafter from the same "
            'family, or the "auto" method'
        )


def make_drafter(
    config: SpeculativeConfig, network: LanguageModel | EagleHead | None, device_state: DeviceState, token_budget: int
) -> Drafter:
    row_budget = 2 * token_budget  # the target's last chunk of a prompt, and what it accepted, with room to spare
    if isinstance(network, EagleHead):
        return EagleDrafter(network, device_state, row_budget)
    if network is not None:
        return ModelDrafter(network, device_state, row_budget)
    is_stand_in = config.method != "ngram" and not config.sets_lookup
    return NgramDrafter(device_state, config.prompt_lookup_min, config.prompt_lookup_max, is_stand_in)


def make_proposer(
    config: SpeculativeConfig,
    drafter: Drafter,
    drafter_size: float,
    device_state: DeviceState,
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
    shares_text: bool,
) -> Combiner:
    """`drafter_size` is its weights as a share of the target's. An engine that `shares_text` between requests, through
    its prefix cache, by default also drafts from earlier replies."""
    spelling = CanonicalTokenizer(
        functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False), vocabulary
    )
    history = _HISTORY_TOKENS * shares_text if config.suffix_history_tokens is None else config.suffix_history_tokens
    knee = _KNEES.get(device_state.state.device.type, _CPU_KNEE)
    tuner = None if config.num_speculative_tokens else Tuner(knee, max(drafter_size, 0.002))
    return Combiner(device_state, LookupFactory(config.lookup_sources, spelling, history), drafter, tuner)
