"""Replies that a real model gave, for a model with random weights to repeat.

A benchmark that steers its target to them gets the drafts, masks and acceptance rates of real text.
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor

from surefoot.engine.models.generated import tiny_models
from surefoot.files import read_text
from surefoot.sampling.noise import sample_seed
from surefoot.sampling.pipeline import LogitRows
from surefoot.sampling.slot_state import SlotState

BUILT_IN_RECORDING = Path(__file__).with_name("replies.jsonl")
"""SmolLM2-1.7B-Instruct's replies to the built-in workload, from `python -m surefoot.bench.scripted record`."""

_LEARNT_TOKENS = 3000  # of a generated tokenizer: enough to make most of the recording's words whole tokens
_WORD_TOKENS = slice(300, 12_000)  # of a BPE vocabulary: past the single bytes, and still common


class RecordedReply(NamedTuple):
    prompt: list[int]
    reply: list[int]  # with the stop token, if it ended with one
    schema: Any  # None for free text


def read_recording(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in read_text(path, "recording").splitlines() if line.strip()]


def as_recorded(rows: Sequence[dict[str, Any]]) -> list[RecordedReply]:
    """The replies in the tokens of the model that gave them."""
    return [RecordedReply(row["prompt_ids"], row["reply_ids"], row.get("schema")) for row in rows]


def with_own_tokenizer(rows: Sequence[dict[str, Any]], max_size: int) -> tuple[Any, list[RecordedReply]]:
    """Trains a tokenizer on the recording, so that nothing is downloaded. Returns it, and the replies in its tokens."""
    texts = [row[key] for row in rows for key in ("prompt_text", "reply_text")]
    tokenizer = tiny_models.byte_tokenizer(min(max_size, _LEARNT_TOKENS), texts)
    replies = []
    for row in rows:
        reply = [*tokenizer.encode(row["reply_text"]), tokenizer.eos_token_id]
        replies.append(RecordedReply(tokenizer.encode(row["prompt_text"]), reply, row.get("schema")))
    return tokenizer, replies


def padded_tokenizer(tokenizer: Any, size: int) -> Any:
    """Adds made-up words to a byte-level BPE tokenizer, so that its masks cost what a larger one's do.

    No merge leads to them, so texts keep their tokens.
    """
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    vocab = saved["model"]["vocab"]
    words = sorted(vocab, key=vocab.get)[_WORD_TOKENS]
    rng = random.Random(0)
    while len(vocab) < size:
        vocab.setdefault(rng.choice(words) + rng.choice(words).lstrip("Ġ"), len(vocab))  # Ġ stands for a space
    backend = Tokenizer.from_str(json.dumps(saved))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokenizer.eos_token)


class Script:
    """Tells, on the device, which token a sequence is to have at a position.

    A request picks its reply by its seed, which is the reply's index. Past the reply's end the script has stop tokens.
    """

    def __init__(self, replies: Sequence[RecordedReply], stop_token: int, slot_state: SlotState) -> None:
        by_seed = sorted((sample_seed(index, 0), reply.prompt + reply.reply) for index, reply in enumerate(replies))
        length = 1 + max(len(tokens) for _, tokens in by_seed)
        table = [tokens + [stop_token] * (length - len(tokens)) for _, tokens in by_seed]
        self._seeds = torch.tensor([seed for seed, _ in by_seed], device=slot_state.device)
        self._tokens = torch.tensor(table, device=slot_state.device)  # [replies, positions]
        self._slot_state = slot_state

    def tokens(self, slots: Tensor, positions: Tensor) -> Tensor:
        """[rows]: the token at each position."""
        num_replies, length = self._tokens.shape
        rows = torch.searchsorted(self._seeds, self._slot_state.seeds[slots]).clamp(max=num_replies - 1)
        return self._tokens[rows, positions.clamp(max=length - 1)]

    def guesses(self, rows: LogitRows, agreement: float) -> Tensor:
        """Each row's draft token, of which only a share `agreement` is right. A wrong one is a neighbouring id."""
        positions = self._slot_state.lengths[rows.slots] + rows.offsets
        tokens = self.tokens(rows.slots, positions)
        return tokens ^ (hash32(tokens, positions) >= agreement * 2**32)


def hash32(tokens: Tensor, positions: Tensor) -> Tensor:
    """A multiplicative hash of each token and its position, spread evenly over [0, 2**32)."""
    return (tokens * 40_503 + positions) * 2_654_435_761 % 2**32
