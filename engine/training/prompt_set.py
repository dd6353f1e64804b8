"""The prompts of a training run, and which of them are held out for evaluation."""

import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from surefoot.spec_decode.training.prompts import generated_prompts
from surefoot.spec_decode.training.workspace import Split
from surefoot.workloads import Row

# One prompt in so many is held out.
_OWN_HELD_OUT_PERIOD = 8
_GENERATED_HELD_OUT_PERIOD = 40
_MAX_HELD_OUT = 200  # of each kind


class TrainingPrompt(NamedTuple):
    split: Split
    number: int  # among the user's prompts, or among the built-in ones
    row: Row


class PromptSet:
    """The user's own prompts, then the built-in ones, which are made as they are needed.

    The order depends only on the arguments, because a resumed run finds a prompt's example by its number.
    """

    def __init__(self, rows: Sequence[Row], num_generated: int, seed: int) -> None:
        # Without repeats, which could be both trained on and held out.
        distinct = list({json.dumps([row.messages, row.schema]): row for row in rows}.values())
        # Shuffled, so that any part of a long file is like the whole.
        self._own = random.Random(seed).sample(distinct, len(distinct))
        self._num_generated = num_generated
        self._seed = seed

    def digest(self) -> str:
        """Identifies the user's prompts. It is stored in the training folder, so it must not change."""
        contents = json.dumps([(row.messages, row.schema) for row in self._own])
        return hashlib.sha256(contents.encode()).hexdigest()

    def __iter__(self) -> Iterator[TrainingPrompt]:
        for number, row in enumerate(self._own):
            is_held_out = _is_held_out(number, _OWN_HELD_OUT_PERIOD)
            yield TrainingPrompt("own-held-out" if is_held_out else "own", number, row)
        for number, (text, schema) in enumerate(islice(generated_prompts(self._seed), self._num_generated)):
            row = Row(f"generated-{number}", "generated", [{"role": "user", "content": text}], schema)
            is_held_out = _is_held_out(number, _GENERATED_HELD_OUT_PERIOD)
            yield TrainingPrompt("generated-held-out" if is_held_out else "generated", number, row)


def _is_held_out(number: int, period: int) -> bool:
    return number % period == period - 1 and number < period * _MAX_HELD_OUT
