"""A reply of the target, with all that a head is trained on, as one file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from surefoot.errors import OptionError, one_line

LIKELIEST = 16
"""Tokens of the target's distribution that are kept for each position."""


@dataclass(frozen=True)
class Example:
    tokens: Tensor  # [length] the prompt, then the reply
    features: Tensor  # [length - 1, taps, hidden]
    likeliest: Tensor  # [reply, LIKELIEST] under the grammar
    logprobs: Tensor  # [reply, LIKELIEST]
    masks: Tensor  # [distinct masks, ceil(vocab / 32)] int32
    mask_of: Tensor  # [reply]

    @property
    def reply_length(self) -> int:
        return len(self.mask_of)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.reply_length

    def save(self, path: Path) -> None:
        save_whole(vars(self), path)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_saved(path))


def save_whole(tensors: dict[str, Tensor], path: Path) -> None:
    """A run that is stopped leaves the old file or the new one, never a part."""
    partial = path.with_suffix(".partial")
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial)
        partial.replace(path)
    except (SafetensorError, OSError) as error:
        raise OptionError(f"cannot write {str(path)!r} ({one_line(error)}); free some space, and resume") from None


def load_saved(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise OptionError(f"{str(path)!r} is damaged ({one_line(error)}); delete it, and resume") from None
