"""The built-in prompts for training a head, for users who have few of their own.

A resumed run makes its prompts again from the seed. So the texts, and the order of all random draws, must not change.
"""

from collections.abc import Iterator
from random import Random
from typing import Any

from surefoot.spec_decode.training.prompts.calls import call_prompt
from surefoot.spec_decode.training.prompts.chat import chat_prompt
from surefoot.spec_decode.training.prompts.extraction import extraction_prompt

__all__ = ["generated_prompts"]


def generated_prompts(seed: int) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Yields, without end, a user message and the JSON Schema of its reply, or None if the reply is free text."""
    rng = Random(seed)
    while True:
        [make_prompt] = rng.choices([call_prompt, extraction_prompt, chat_prompt], weights=[62, 20, 18])
        yield make_prompt(rng)
