"""A training example: one reply of the target, with all that a head learns from it, stored as one file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from surefoot.spec_decode.training.tensor_files import load_tensors, save_tensors

NUM_TOP_TOKENS = 16
"""How many of the target's likeliest tokens are kept for each position of a reply."""

# Each field's tensor name in the file. These are part of the training folder's format, so they must not change.
_STORED_NAMES = {
    "tokens": "tokens",
    "aux_hidden_states": "features",
    "top_token_ids": "likeliest",
    "top_logprobs": "logprobs",
    "bitmasks": "masks",
    "bitmask_indices": "mask_of",
}


@dataclass(frozen=True)
class Example:
    tokens: Tensor  # [length] the prompt, then the reply
    aux_hidden_states: Tensor  # [length - 1, aux layers, hidden]; the target never runs on the last token
    top_token_ids: Tensor  # [reply, NUM_TOP_TOKENS] under the grammar, the likeliest first
    top_logprobs: Tensor  # [reply, NUM_TOP_TOKENS] -inf where the grammar allows fewer tokens
    bitmasks: Tensor  # [distinct masks, ceil(vocab / 32)] int32; the grammar's masks, each stored once
    bitmask_indices: Tensor  # [reply] the row of `bitmasks` under which each token was generated

    @property
    def reply_length(self) -> int:
        return len(self.bitmask_indices)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.reply_length

    def save(self, path: Path) -> None:
        save_tensors({name: getattr(self, field) for field, name in _STORED_NAMES.items()}, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors = load_tensors(path)
        return cls(**{field: tensors[name] for field, name in _STORED_NAMES.items()})
