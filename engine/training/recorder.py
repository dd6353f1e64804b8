"""Generates replies with the target, and turns each into a training example."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.models.hidden_states import PagedHiddenStates
from surefoot.engine.outputs import Logprob
from surefoot.engine.training.prompt_set import TrainingPrompt
from surefoot.errors import SurefootError
from surefoot.kernels.types import PagedBatch
from surefoot.sampling.params import SamplingParams
from surefoot.spec_decode.training.examples import NUM_TOP_TOKENS, Example
from surefoot.structured.tokens.bitmask import mask_words


class Recorder:
    """Generates greedy replies, and records the target's aux hidden states, top tokens and masks along them.

    It takes over an engine that has no proposer, as that engine's `HiddenStateSink`.
    """

    def __init__(
        self, engine: Engine, aux_hidden_state_layers: Sequence[int], hidden_size: int, max_tokens: int
    ) -> None:
        self.aux_hidden_state_layers = aux_hidden_state_layers
        self._engine = engine
        self._hidden_size = hidden_size
        self._max_tokens = max_tokens
        self._running: dict[SequenceState, TrainingPrompt] = {}
        self._finished_hidden_states: dict[SequenceState, Tensor] = {}
        num_blocks = engine.scheduler.pool.size + 1  # with the block for padding
        width = len(aux_hidden_state_layers) * hidden_size
        self._paged_hidden_states = PagedHiddenStates(num_blocks, width, torch.bfloat16, engine.device)
        engine.runner.hidden_state_sink = self
        engine.on_finish.append(self._copy_hidden_states)

    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch) -> None:
        self._paged_hidden_states.write(torch.cat(list(aux_hidden_states), dim=1), batch)

    def record(self, prompts: Iterator[TrainingPrompt]) -> Iterator[tuple[TrainingPrompt, Example | SurefootError]]:
        """Yields each prompt with its example, or with the error that stopped it, in the order that they finish.

        A prompt is taken only when the engine has room for it, so `prompts` may end at a deadline.
        """
        while True:
            while len(self._running) < self._engine.config.max_num_seqs:
                prompt = next(prompts, None)
                if prompt is None:
                    break
                try:
                    self._add(prompt)
                except SurefootError as error:
                    yield prompt, error
            if not self._running:
                return
            self._engine.step()
            finished = [seq for seq in self._running if seq.output.finish_reason is not None]
            for seq in finished:
                prompt = self._running.pop(seq)
                aux_hidden_states = self._finished_hidden_states.pop(seq, None)
                if seq.request.error is not None:
                    yield prompt, seq.request.error
                else:
                    assert aux_hidden_states is not None
                    yield prompt, self._example(seq, aux_hidden_states)

    def _add(self, prompt: TrainingPrompt) -> None:
        row = prompt.row
        params = SamplingParams(
            temperature=0,
            max_tokens=self._max_tokens,
            logprobs=NUM_TOP_TOKENS,
            logprobs_mode="processed_logprobs",
            structured_outputs=None if row.schema is None else {"json": row.schema},
        )
        [seq] = self._engine.add(self._engine.processor.chat_encoder.encode(row.messages, params), params)
        self._running[seq] = prompt

    def _copy_hidden_states(self, seq: SequenceState) -> None:
        """Copies a finished sequence's aux hidden states to the host, before its blocks are freed."""
        block_ids = [block.id for block in seq.blocks]
        rows = self._paged_hidden_states.blocks[block_ids].flatten(0, 1)[: len(seq.tokens) - 1]
        self._finished_hidden_states[seq] = rows.unflatten(1, (-1, self._hidden_size)).cpu()

    def _example(self, seq: SequenceState, aux_hidden_states: Tensor) -> Example:
        assert seq.output.logprobs is not None
        top_token_ids, top_logprobs = _top_tokens(seq.output.logprobs)
        index_of_bitmask: dict[bytes, int] = {}
        indices = [index_of_bitmask.setdefault(bitmask, len(index_of_bitmask)) for bitmask in self._bitmasks(seq)]
        return Example(
            tokens=torch.tensor(seq.tokens),
            aux_hidden_states=aux_hidden_states,
            top_token_ids=top_token_ids,
            top_logprobs=top_logprobs,
            bitmasks=torch.tensor(np.stack([np.frombuffer(bitmask, np.int32) for bitmask in index_of_bitmask])),
            bitmask_indices=torch.tensor(indices),
        )

    def _bitmasks(self, seq: SequenceState) -> Iterator[bytes]:
        """Yields the grammar's bitmask before each token of the reply, by replaying it through a new matcher."""
        processor = self._engine.processor
        prompt = EncodedPrompt(None, seq.request.prompt_token_ids)
        request = processor.process(prompt, seq.sampling.params)
        request.attach_matchers(max_mask_seconds=None)
        [replayed] = request.seqs
        matcher = replayed.matcher
        if matcher is None:
            allow_all = np.full(mask_words(processor.vocabulary.size), -1, np.int32).tobytes()
            yield from [allow_all] * len(seq.output.token_ids)
            return
        for token in seq.output.token_ids:
            yield matcher.compute_mask().mask.tobytes()
            if token not in seq.sampling.stop_ids:
                matcher.consume_token(token)


def _top_tokens(tables: Sequence[Mapping[int, Logprob]]) -> tuple[Tensor, Tensor]:
    """Returns [positions, NUM_TOP_TOKENS] token ids and logprobs in order of rank, padded with 0 and -inf."""
    token_ids = []
    logprobs = []
    for table in tables:
        ranked = sorted(table.items(), key=lambda item: item[1].rank)
        num_padding = NUM_TOP_TOKENS - len(ranked)
        token_ids.append([token for token, _ in ranked] + [0] * num_padding)
        logprobs.append([entry.logprob for _, entry in ranked] + [-math.inf] * num_padding)
    return torch.tensor(token_ids), torch.tensor(logprobs)
