"""A target and a head that do no arithmetic. Each follows a script, and charges its modelled time.

A hidden state, and a row of logits, is one number: the token that is to be drawn.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from surefoot.bench.modelled import device
from surefoot.bench.modelled.device import Cost, ModelledTimeline
from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.selfcheck.timing.engines import HEAD_AGREEMENT, HEAD_SIZE_RATIO
from surefoot.engine.selfcheck.timing.recording import RecordedReply, Script
from surefoot.engine.startup import speculation
from surefoot.engine.startup.build import assemble_engine, make_device_state
from surefoot.engine.startup.drafter import make_drafter
from surefoot.engine.worker.model_runner import ModelRunner
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.types import Masks, PagedBatch
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.drafters.eagle import EagleDrafter, EagleNetwork
from surefoot.spec_decode.types import DraftTokens
from surefoot.structured.tokens.bitmask import allows
from surefoot.structured.tokens.vocabulary import Vocabulary

_CONTEXT_LENGTH = 2048
_NUM_BLOCKS = 16_384


class _ScriptedKernels(ReferenceKernels):
    def adjust(self, *_: Any) -> None:
        return

    def truncate(self, logits: Tensor, truncation_params: Tensor) -> None:
        return

    def draw(self, scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
        return scores[:, 0].long(), torch.zeros(len(scores), dtype=torch.uint8)


class _Network:
    context_length = _CONTEXT_LENGTH
    width = 1
    cache_cost = CacheCost()
    layers_cost: Cost
    logits_cost: Cost

    def __init__(self, script: Script, timeline: ModelledTimeline) -> None:
        self._script = script
        self._timeline = timeline

    def allocate_cache(self, size: CacheSize) -> None:
        return

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        self._timeline.charge(self.logits_cost, len(hidden))
        return hidden

    def _charge_layers(self, batch: PagedBatch) -> None:
        last_rows = batch.query_start.unique()[1:] - 1
        self._timeline.charge(self.layers_cost, len(batch.positions), int(batch.positions[last_rows].sum()))


class _Target(_Network):
    layers_cost = device.TARGET_LAYERS
    logits_cost = device.TARGET_LOGITS

    def forward(self, tokens: Tensor, batch: PagedBatch, sink: object = None) -> Tensor:
        self._charge_layers(batch)
        return self._script.tokens(batch, lookahead=1)[:, None].float()


class _Head(_Network):
    layers_cost = device.HEAD_LAYER
    logits_cost = device.HEAD_LOGITS

    def features(self, batch: PagedBatch) -> None:
        return

    def feedback(self, hidden: Tensor) -> None:
        return

    def forward(self, tokens: Tensor, features: None, batch: PagedBatch) -> Tensor:
        self._charge_layers(batch)
        return self._script.guesses(batch, lookahead=2, agreement=HEAD_AGREEMENT)[:, None].float()


class _HeadDrafter(EagleDrafter):
    def draw_stage(self, flags: PipelineFlags, rows: LogitRows) -> DraftTokens:
        """Takes the head's guess, or the first allowed token if the mask forbids that. It gives no confidence."""
        tokens = self.network.logits(self.last_hidden[rows.slots], None)[:, 0].long()
        if rows.masks is not None:
            words = rows.masks.words.numpy().view(np.uint32)
            for row, (token, mask_index) in enumerate(zip(tokens.tolist(), rows.masks.rows.tolist(), strict=True)):
                if not allows(words[mask_index], token):
                    tokens[row] = int(np.unpackbits(words[mask_index].view(np.uint8), bitorder="little").argmax())
        return DraftTokens(tokens, torch.ones_like(tokens, dtype=torch.bool))


def start_modelled_engine(
    speculative: dict[str, Any] | None, tokenizer: Any, vocabulary: Vocabulary, replies: Sequence[RecordedReply]
) -> Engine:
    """Starts an engine with a GPU's defaults. A config that names any model gets the modelled head."""
    options: dict[str, Any] = {"speculative_config": speculative}
    config = EngineConfig(**options).with_device_defaults(is_gpu=True)
    timeline = ModelledTimeline()
    kernels = _ScriptedKernels(timeline.device)
    state = make_device_state(config, kernels, timeline, timeline.capture, _CONTEXT_LENGTH, vocabulary.size)
    script = Script(replies, tokenizer.eos_token_id, state.slot_state)
    proposer = None
    if config.speculative_config is not None:
        has_head = config.speculative_config.uses_model
        drafter = make_drafter(config.speculative_config, state, None, config.max_num_batched_tokens)
        if has_head:
            head = cast(EagleNetwork, _Head(script, timeline))
            drafter = _HeadDrafter(head, state, 2 * config.max_num_batched_tokens)
        size_ratio = HEAD_SIZE_RATIO if has_head else 0
        proposer = speculation.make_proposer(config, state, drafter, size_ratio, tokenizer, vocabulary)
    drafts = speculation.make_draft_buffer(config, state, proposer)
    target = cast(LanguageModel, _Target(script, timeline))
    runner = ModelRunner(target, state, drafts, proposer, config.max_num_batched_tokens)
    runner.allocate_cache(CacheSize(_NUM_BLOCKS))
    stop_ids = frozenset([tokenizer.eos_token_id])
    return assemble_engine(config, runner, tokenizer, vocabulary, stop_ids, _CONTEXT_LENGTH, CacheSize(_NUM_BLOCKS))
