"""The history of a chat, which forgets its oldest turns as the context fills."""

import logging
from typing import TYPE_CHECKING

from surefoot.errors import PromptError
from surefoot.sampling.params import SamplingParams

if TYPE_CHECKING:
    from surefoot.engine.inputs.processor import InputProcessor
    from surefoot.engine.inputs.prompts import EncodedPrompt

Message = dict[str, str]

logger = logging.getLogger("surefoot")


class Conversation:
    """The system message, if any, and the turns so far. Raises at once if the chat template refuses such a chat."""

    def __init__(self, processor: "InputProcessor", params: SamplingParams, system: list[Message]) -> None:
        self._processor = processor
        self._params = params
        self._system = system
        self._turns: list[tuple[Message, Message]] = []
        self._encode("Hello", num_turns=0)

    def clear(self) -> None:
        self._turns.clear()

    def add_turn(self, message: str, reply: str) -> None:
        self._turns.append(({"role": "user", "content": message}, {"role": "assistant", "content": reply}))

    def prompt_for(self, message: str) -> "EncodedPrompt":
        """The prompt that answers the message. If it leaves too little room for a reply, old turns are forgotten.

        Half of them go at a time, as each change to the start has the whole prompt read again.
        """
        context = self._processor.max_model_len
        alone = self._encode(message, num_turns=0)
        if len(alone.token_ids) >= context:
            raise PromptError(
                f"the message takes {len(alone.token_ids)} tokens, but the context (--max-model-len) holds {context} "
                "with the reply; shorten it"
            )
        room = min(self._params.max_tokens or context // 4, context // 2)
        num_turns = len(self._turns)
        prompt = self._encode(message, num_turns)
        while num_turns and len(prompt.token_ids) + room > context:
            num_turns //= 2
            prompt = self._encode(message, num_turns)
        if num_dropped := len(self._turns) - num_turns:
            logger.warning(
                "the context is full, so the oldest %d of %d turns are forgotten", num_dropped, len(self._turns)
            )
            del self._turns[:num_dropped]
        return prompt

    def _encode(self, message: str, num_turns: int) -> "EncodedPrompt":
        """The prompt with the latest `num_turns` turns."""
        history = [each for turn in self._turns[len(self._turns) - num_turns :] for each in turn]
        chat = [*self._system, *history, {"role": "user", "content": message}]
        return self._processor.chat_encoder.encode(chat, self._params)
