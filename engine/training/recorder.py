"""Has the target write replies, and keeps what a head needs to learn them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.prompts import EncodedPrompt, encode_chat
from surefoot.engine.models.hidden_states import PagedHiddenStates
from surefoot.errors import SurefootError
from surefoot.kernels.types import PagedBatch
from surefoot.sampling.params import SamplingParams
from surefoot.spec_decode.training.examples import LIKELIEST, Example
from surefoot.structured.tokens.bitmask import mask_words
from surefoot.workloads import Row

Key = TypeVar("Key")


@dataclass
class _Open(Generic[Key]):
    key: Key
    features: Tensor | None = None


class Recorder(Generic[Key]):
    """Takes over an engine that has no proposer. Replies are greedy."""

    def __init__(self, engine: Engine, taps: Sequence[int], hidden_size: int, max_tokens: int) -> None:
        self.taps = taps
        self._engine = engine
        self._max_tokens = max_tokens
        self._open: dict[SequenceState, _Open[Key]] = {}
        device, blocks = engine.device, engine.scheduler.pool.size + 1  # with the spare
        self._features = PagedHiddenStates(blocks, len(taps) * hidden_size, torch.bfloat16, device)
        engine.runner.sink = self
        engine.on_finish.append(self._keep_features)

    def write(self, tapped: Sequence[Tensor], batch: PagedBatch) -> None:
        self._features.write(torch.cat(list(tapped), dim=1), batch)

    def record(self, rows: Iterator[tuple[Key, Row]]) -> Iterator[tuple[Key, Example | SurefootError]]:
        """A row is taken only when there is room for it, so `rows` may end at a deadline."""
        engine = self._engine
        while True:
            while len(self._open) < engine.config.max_num_seqs:
                if (entry := next(rows, None)) is None:
                    break
                try:
                    self._add(*entry)
                except SurefootError as error:
                    yield entry[0], error
            if not self._open:
                return
            engine.step()
            for reply in [reply for reply in self._open if reply.output.finish_reason is not None]:
                opened = self._open.pop(reply)
                yield opened.key, reply.request.error or self._example(reply, opened)

    def _add(self, key: Key, row: Row) -> None:
        params = SamplingParams(
            temperature=0,
            max_tokens=self._max_tokens,
            logprobs=LIKELIEST,
            logprobs_mode="processed_logprobs",
            structured_outputs=None if row.schema is None else {"json": row.schema},
        )
        [reply] = self._engine.add(encode_chat(self._engine.tokenizer, row.messages, params), params)
        self._open[reply] = _Open(key)

    def _keep_features(self, reply: SequenceState) -> None:
        features = self._features.blocks[[block.id for block in reply.blocks]].flatten(0, 1)
        self._open[reply].features = features[: len(reply.tokens) - 1].unflatten(1, (len(self.taps), -1)).cpu()

    def _example(self, reply: SequenceState, opened: _Open[Key]) -> Example:
        assert opened.features is not None
        assert reply.output.logprobs is not None
        ranked = [sorted(table.items(), key=lambda entry: entry[1].rank) for table in reply.output.logprobs]
        padding = [LIKELIEST - len(row) for row in ranked]
        distinct: dict[bytes, int] = {}
        mask_of = [distinct.setdefault(mask, len(distinct)) for mask in self._masks_along(reply)]
        return Example(
            tokens=torch.tensor(reply.tokens),
            features=opened.features,
            likeliest=torch.tensor(
                [[token for token, _ in row] + [0] * n for row, n in zip(ranked, padding, strict=True)]
            ),
            logprobs=torch.tensor(
                [[entry.logprob for _, entry in row] + [-math.inf] * n for row, n in zip(ranked, padding, strict=True)]
            ),
            masks=torch.tensor(np.stack([np.frombuffer(mask, np.int32) for mask in distinct])),
            mask_of=torch.tensor(mask_of),
        )

    def _masks_along(self, reply: SequenceState) -> Iterator[bytes]:
        """The grammar's mask before each token, from a new matcher that walks the reply again."""
        processor = self._engine.processor
        prompt = EncodedPrompt(None, reply.request.prompt_token_ids)
        [twin] = processor.process(prompt, reply.sampling.params).attach_matchers()
        everything = b"\xff" * 4 * mask_words(processor.vocabulary.size)
        for token in reply.output.token_ids:
            yield everything if twin.matcher is None else twin.matcher.compute_mask().mask.tobytes()
            if twin.matcher is not None and token not in reply.sampling.stop_ids:
                twin.matcher.consume_token(token)
