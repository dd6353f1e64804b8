"""What the routes do with the model, apart from HTTP. These methods block, and are run in worker threads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.inputs.prompts import EncodedPrompt, encode_prompt, encode_text, with_schema
from surefoot.engine.server import sampling_params
from surefoot.engine.server.chat_encoder import ChatRequestEncoder
from surefoot.engine.server.choices import ChatChoice, Choice, CompletionChoice
from surefoot.engine.server.protocol import (
    ChatRequest,
    CompletionRequest,
    Detokenize,
    GenerationRequest,
    Json,
    TokenizeChat,
    TokenizeText,
)
from surefoot.engine.server.response_writer import PreparedRequest
from surefoot.errors import OptionError, PromptError
from surefoot.sampling.params import SamplingParams


def prompts_of(body: CompletionRequest) -> Sequence[Any]:
    is_list = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    return body.prompt if is_list else [body.prompt]


class Service:
    def __init__(self, processor: InputProcessor, name: str, defaults: Mapping[str, Any]) -> None:
        """`defaults` are sampling options, for requests that leave them out."""
        self.name, self.processor, self._defaults = name, processor, defaults
        self._tokenizer, self._chats = processor.tokenizer, ChatRequestEncoder(processor.tokenizer)

    def chat(self, body: ChatRequest) -> PreparedRequest:
        params = sampling_params.split(sampling_params.chat_params(body, self._defaults))
        return self._job(body, [self._chats.encode(body, params[0])], params, lambda at, r: ChatChoice(at, r, body))

    def completion(self, body: CompletionRequest) -> PreparedRequest:
        params = sampling_params.split(sampling_params.completion_params(body, self._defaults))
        prompts = [
            encode_text(self._tokenizer, with_schema(prompt, params[0]), body.add_special_tokens)
            if isinstance(prompt, str)
            else encode_prompt(self._tokenizer, prompt, params[0])
            for prompt in prompts_of(body)
        ]

        def choice(index: int, reply: SequenceState) -> Choice:
            request = reply.request
            echo = (request.prompt or self._decoded(request.prompt_token_ids)) if body.echo else None
            return CompletionChoice(index, reply, body, echo)

        return self._job(body, prompts, params, choice)

    def _job(
        self,
        body: GenerationRequest,
        prompts: Sequence[EncodedPrompt],
        params: Sequence[SamplingParams],
        choice: Callable[[int, SequenceState], Choice],
    ) -> PreparedRequest:
        arrivals: list[PendingRequest] = []
        for prompt in prompts:
            arrivals += (self.processor.process(self._truncated(prompt, body, each), each) for each in params)
        replies = (reply for arrival in arrivals for reply in arrival.replies)
        return PreparedRequest(body, self.name, arrivals, [choice(index, reply) for index, reply in enumerate(replies)])

    def _truncated(self, prompt: EncodedPrompt, body: GenerationRequest, params: SamplingParams) -> EncodedPrompt:
        if (kept := body.truncate_prompt_tokens) == 0:
            raise OptionError("truncate_prompt_tokens cannot be 0; give a length, or -1 for as much as fits")
        if kept == -1 and (kept := self.processor.max_model_len - (params.max_tokens or 1)) < 1:
            raise OptionError("max_tokens fills the context, so truncate_prompt_tokens leaves no prompt; lower it")
        if kept is None or kept >= len(prompt.token_ids):
            return prompt
        return replace(prompt, text=None, token_ids=prompt.token_ids[-kept:])

    def tokenize(self, body: TokenizeText | TokenizeChat) -> Json:
        if isinstance(body, TokenizeText):
            tokens = encode_text(self._tokenizer, body.prompt, body.add_special_tokens).token_ids
        else:
            tokens = self._chats.encode(body, None).token_ids
        names = self._tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self.processor.max_model_len,
            "tokens": tokens,
            "token_strs": names,
        }

    def detokenize(self, body: Detokenize) -> Json:
        if (highest := max(body.tokens, default=0)) >= (size := self.processor.vocabulary.size):
            raise PromptError(f"tokens has the id {highest}; use ids from 0 to {size - 1}")
        return {"prompt": self._decoded(body.tokens)}

    def _decoded(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
