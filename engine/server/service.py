"""What the routes do with the model, apart from HTTP: tokenizing, and preparing requests for the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.prompts import EncodedPrompt, encode_prompt, encode_text
from surefoot.engine.server.chat_encoder import ChatRequestEncoder
from surefoot.engine.server.choices import ChatChoiceWriter, ChoiceWriter, CompletionChoiceWriter
from surefoot.engine.server.protocol import (
    ChatRequest,
    CompletionRequest,
    Detokenize,
    GenerationRequest,
    Json,
    TokenizeChat,
    TokenizeText,
)
from surefoot.engine.server.response_writer import ResponseWriter
from surefoot.engine.server.sampling_params import chat_params, completion_params
from surefoot.errors import OptionError, PromptError
from surefoot.sampling.params import SamplingParams


@dataclass(frozen=True)
class PreparedRequest:
    """An HTTP request that is ready for the engine."""

    requests: Sequence[PendingRequest]  # one for each prompt, or `n` for each if decoding is greedy
    writer: ResponseWriter
    stream: bool  # the client asked for server-sent events
    wants_deltas: bool  # the engine should post output as it comes, rather than at the end


class Service:
    """Serves one model. The methods block, so they are run in worker threads, and never touch the engine's state.

    `defaults` are sampling options, for requests that leave them out.
    """

    def __init__(self, engine: Engine, model_name: str, defaults: Mapping[str, Any]) -> None:
        self.model_name = model_name
        self.max_model_len = engine.max_model_len
        self._defaults = defaults
        self._processor = engine.processor
        self._tokenizer = engine.tokenizer
        self._chat_encoder = ChatRequestEncoder(engine.tokenizer, engine.config.allow_control_tokens)

    def prepare_chat(self, body: ChatRequest) -> PreparedRequest:
        all_params = chat_params(body, self._defaults)
        prompt = self._chat_encoder.encode(body, all_params[0])
        return self._prepare(body, [prompt], all_params, partial(ChatChoiceWriter, body=body))

    def prepare_completion(self, body: CompletionRequest) -> PreparedRequest:
        all_params = completion_params(body, self._defaults)
        prompts = [
            encode_prompt(self._tokenizer, prompt, all_params[0], add_special_tokens=body.add_special_tokens)
            for prompt in body.prompts
        ]

        def make_choice(index: int, seq: SequenceState) -> ChoiceWriter:
            echo = None
            if body.echo:
                echo = seq.request.prompt or self._decode(seq.request.prompt_token_ids)
            return CompletionChoiceWriter(index, seq, body, echo)

        return self._prepare(body, prompts, all_params, make_choice)

    def tokenize(self, body: TokenizeText | TokenizeChat) -> Json:
        if isinstance(body, TokenizeText):
            token_ids = encode_text(self._tokenizer, body.prompt, body.add_special_tokens).token_ids
        else:
            token_ids = self._chat_encoder.encode(body, None).token_ids
        return {
            "count": len(token_ids),
            "max_model_len": self.max_model_len,
            "tokens": token_ids,
            "token_strs": self._tokenizer.convert_ids_to_tokens(token_ids) if body.return_token_strs else None,
        }

    def detokenize(self, body: Detokenize) -> Json:
        highest = max(body.tokens, default=0)
        vocab_size = self._processor.vocabulary.size
        if highest >= vocab_size:
            raise PromptError(f"tokens has the id {highest}; use ids from 0 to {vocab_size - 1}")
        return {"prompt": self._decode(body.tokens)}

    def _prepare(
        self,
        body: GenerationRequest,
        prompts: Sequence[EncodedPrompt],
        all_params: Sequence[SamplingParams],
        make_choice: Callable[[int, SequenceState], ChoiceWriter],
    ) -> PreparedRequest:
        requests = [
            self._processor.process(self._truncated(prompt, body.truncate_prompt_tokens, params), params)
            for prompt in prompts
            for params in all_params
        ]
        seqs = [seq for request in requests for seq in request.seqs]
        choices = [make_choice(index, seq) for index, seq in enumerate(seqs)]
        # The prompt's logprobs go in the first chunk, and may not be complete until the sequences have finished.
        wants_deltas = body.stream and all_params[0].prompt_logprobs is None
        return PreparedRequest(
            requests, ResponseWriter(body, self.model_name, seqs, choices), body.stream, wants_deltas
        )

    def _truncated(self, prompt: EncodedPrompt, num_kept: int | None, params: SamplingParams) -> EncodedPrompt:
        """The prompt's last `num_kept` tokens. -1 keeps as many as leave room for `max_tokens`."""
        if num_kept == 0:
            raise OptionError("truncate_prompt_tokens cannot be 0; give a length, or -1 for as much as fits")
        if num_kept == -1:
            num_kept = self.max_model_len - (params.max_tokens or 1)
            if num_kept < 1:
                raise OptionError("max_tokens fills the context, so truncate_prompt_tokens leaves no prompt; lower it")
        if num_kept is None or num_kept >= len(prompt.token_ids):
            return prompt
        return replace(prompt, text=None, token_ids=prompt.token_ids[-num_kept:])

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
