"""A target and two heads that do no arithmetic. Each follows a script, and charges its modelled time.

A hidden state, and a row of logits, is one number. The target's is the token that is to be drawn.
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
from surefoot.engine.selfcheck.timing.engines import DSPARK_BLOCK_SIZE, HEAD_AGREEMENT, HEAD_SIZE_RATIOS
from surefoot.engine.selfcheck.timing.recording import RecordedReply, Script
from surefoot.engine.startup import speculation
from surefoot.engine.startup.build import assemble_engine, make_device_state
from surefoot.engine.startup.drafter import make_drafter
from surefoot.engine.worker.model_runner import ModelRunner
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.types import Masks, PagedBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.drafters.block import BlockDrafter
from surefoot.spec_decode.drafters.eagle import EagleDrafter, EagleNetwork
from surefoot.spec_decode.drafters.sampling import SamplingDrafter
from surefoot.spec_decode.types import BlockShape, DraftLogits, DraftTokens, HiddenStateSink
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
    aux_hidden_state_layers = ()

    def __init__(self, timeline: ModelledTimeline) -> None:
        self._timeline = timeline

    def allocate_cache(self, size: CacheSize) -> None:
        return

    def _charge_layers(self, cost: Cost, batch: PagedBatch) -> None:
        last_rows = batch.query_start.unique()[1:] - 1
        self._timeline.charge(cost, len(batch.positions), int(batch.positions[last_rows].sum()))


class _Target(_Network):
    def __init__(self, timeline: ModelledTimeline, script: Script) -> None:
        super().__init__(timeline)
        self._script = script

    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        self._charge_layers(device.TARGET_LAYERS, batch)
        if sink is not None:
            sink.write([], batch)
        return self._script.tokens(batch.slots, batch.positions + 1)[:, None].float()

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        self._timeline.charge(device.TARGET_LOGITS, len(hidden))
        return hidden


class _EagleHead(_Network):
    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch) -> None:
        return

    def features(self, batch: PagedBatch) -> None:
        return

    def feedback(self, hidden: Tensor) -> None:
        return

    def forward(self, tokens: Tensor, features: None, batch: PagedBatch) -> Tensor:
        self._charge_layers(device.HEAD_LAYER, batch)
        return torch.zeros(len(tokens), 1)

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        self._timeline.charge(device.HEAD_LOGITS, len(hidden))
        return hidden


class _DSparkHead(_Network):
    block = BlockShape(DSPARK_BLOCK_SIZE, DSPARK_BLOCK_SIZE)
    draft_vocab_size = 1

    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch) -> None:
        self._timeline.charge(device.DSPARK_CONTEXT, len(batch.positions))

    def forward(self, anchors: Tensor, batch: PagedBatch) -> Tensor:
        self._charge_layers(device.DSPARK_LAYERS, batch)
        return torch.zeros(len(anchors), DSPARK_BLOCK_SIZE, 1)

    def base_logits(self, hidden: Tensor) -> Tensor:
        self._timeline.charge(device.DSPARK_LOGITS, len(hidden))
        return hidden

    def logits(self, hidden: Tensor, base_logits: Tensor, previous_tokens: Tensor, masks: Masks | None) -> DraftLogits:
        self._timeline.charge(device.DSPARK_DRAW, len(hidden))
        return DraftLogits(base_logits)


def _head_drafter(method: str | None, state: DeviceState, script: Script, step_budget: int) -> SamplingDrafter:
    """The real drafter around a modelled head. It draws the script's guesses, and gives no confidence."""
    timeline = cast(ModelledTimeline, state.timeline)
    drafter: SamplingDrafter
    if method == "dspark":
        drafter = BlockDrafter(_DSparkHead(timeline), state, step_budget)
    else:
        drafter = EagleDrafter(cast(EagleNetwork, _EagleHead(timeline)), state, 2 * step_budget)

    def draw_stage(flags: PipelineFlags, rows: LogitRows) -> DraftTokens:
        drafter.logits(rows)  # for its cost
        tokens = script.guesses(rows, HEAD_AGREEMENT)
        if rows.masks is not None:  # a forbidden guess gives way to the first allowed token
            words = rows.masks.words.numpy().view(np.uint32)
            for row, (token, mask_index) in enumerate(zip(tokens.tolist(), rows.masks.rows.tolist(), strict=True)):
                if not allows(words[mask_index], token):
                    tokens[row] = int(np.unpackbits(words[mask_index].view(np.uint8), bitorder="little").argmax())
        return DraftTokens(tokens, torch.ones_like(tokens, dtype=torch.bool))

    drafter.draw_stage = draw_stage  # type: ignore[method-assign]
    return drafter


def start_modelled_engine(
    speculative: dict[str, Any] | None, tokenizer: Any, vocabulary: Vocabulary, replies: Sequence[RecordedReply]
) -> Engine:
    """Starts an engine with a GPU's defaults. A config that names any model gets the modelled head of its method."""
    options: dict[str, Any] = {"speculative_config": speculative}
    config = EngineConfig(**options).with_device_defaults(is_gpu=True)
    timeline = ModelledTimeline()
    kernels = _ScriptedKernels(timeline.device)
    state = make_device_state(config, kernels, timeline, timeline.capture, _CONTEXT_LENGTH, vocabulary.size)
    script = Script(replies, tokenizer.eos_token_id, state.slot_state)
    proposer = None
    if config.speculative_config is not None:
        method = config.speculative_config.method
        drafter = make_drafter(config.speculative_config, state, None, config.max_num_batched_tokens)
        size_ratio = 0.0
        if config.speculative_config.uses_model:
            drafter = _head_drafter(method, state, script, config.max_num_batched_tokens)
            size_ratio = HEAD_SIZE_RATIOS["dspark" if method == "dspark" else "head"]
        proposer = speculation.make_proposer(config, state, drafter, size_ratio, tokenizer, vocabulary)
    drafts = speculation.make_draft_buffer(config, state, proposer)
    target = cast(LanguageModel, _Target(timeline, script))
    runner = ModelRunner(target, state, drafts, proposer, config.max_num_batched_tokens)
    runner.allocate_cache(CacheSize(_NUM_BLOCKS))
    stop_ids = frozenset([tokenizer.eos_token_id])
    return assemble_engine(config, runner, tokenizer, vocabulary, stop_ids, _CONTEXT_LENGTH, CacheSize(_NUM_BLOCKS))
