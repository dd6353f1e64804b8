"""The options of `surefoot train-head`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from surefoot.errors import OptionError
from surefoot.options import Options
from surefoot.spec_decode.config import MAX_DRAFT_LEN

Method = Literal["eagle3", "dspark"]

DSPARK_BLOCK_SIZE = 7


class TrainingSettings(Options):
    """How to train a head. Each field is a flag, and its docstring is the flag's help."""

    method: Method = "eagle3"
    """The kind of head. EAGLE-3 drafts one token a pass, and DSpark up to 7."""
    minutes: float = Field(default=60, gt=0)
    """Total time for generating replies and training the head, earlier runs included."""
    generated: int = Field(default=100_000, ge=0)
    """Most built-in prompts to add after your own, as time allows."""
    max_tokens: int = Field(default=128, ge=2)
    """Most tokens in each reply."""
    draft_vocab_size: int = Field(default=16_384, ge=1)
    """Size of the head's vocabulary. A smaller one drafts faster."""
    epochs: int = Field(default=12, ge=1)
    """Most passes over the replies."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """The peak learning rate of AdamW."""
    num_speculative_tokens: int = Field(default=5, ge=1, le=MAX_DRAFT_LEN)
    """The draft length at which held-out acceptance is measured."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the built-in prompts, the initial weights and the order of examples."""
    keep_work: bool = False
    """Keep the replies and the optimizer's state, so that a run with more minutes can resume from them."""

    @model_validator(mode="after")
    def _check_draft_length(self) -> Self:
        if self.method == "dspark" and self.num_speculative_tokens > DSPARK_BLOCK_SIZE:
            raise OptionError(
                f"a DSpark head drafts at most {DSPARK_BLOCK_SIZE} tokens; lower --num-speculative-tokens"
            )
        return self
