"""What the routes do with the model, apart from HTTP: tokenizing, and preparing requests for the engine."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.output_stream import Delta
from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.prompts import EncodedPrompt, encode_prompt, encode_text
from surefoot.engine.server.chat_encoder import ChatRequestEncoder
from surefoot.engine.server.choices import ChatChoiceWriter, ChoiceWriter, CompletionChoiceWriter
from surefoot.engine.server.errors import ApiError
from surefoot.engine.server.logprob_formats import PromptLogprobs
from surefoot.engine.server.logprobs import limit_logprobs, pack_logprobs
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


class Writer(Protocol):
    """Writes a request's output in the shape of one API. The text comes in pieces."""

    end_of_stream: str  # what follows the last event

    def write_whole(self, deltas: Sequence[Delta]) -> Iterator[str]: ...

    def write_events(self, deltas: Sequence[Delta]) -> Iterator[str]: ...


@dataclass(frozen=True)
class PreparedRequest:
    """An HTTP request that is ready for the engine."""

    requests: Sequence[PendingRequest]  # one for each prompt
    writer: Writer
    stream: bool  # the client asked for server-sent events
    wants_deltas: bool  # the engine should post output as it comes, rather than at the end

    def cancel(self) -> None:
        for request in self.requests:
            request.cancel()


class Service:
    """Serves one model. The methods block, so they are run in worker threads, and never touch the engine's state.

    `defaults` are sampling options, for requests that leave them out.
    """

    def __init__(
        self, engine: Engine, model_name: str, defaults: Mapping[str, Any], max_response_logprobs: int
    ) -> None:
        self.model_name = model_name
        self.max_model_len = engine.max_model_len
        self._defaults = defaults
        self._translated_defaults = {**defaults, "reasoning_end": defaults.get("reasoning_end") or "auto"}
        self._max_response_logprobs = max_response_logprobs
        self._processor = engine.processor
        self._tokenizer = engine.tokenizer
        self._chat_encoder = ChatRequestEncoder(engine.processor)

    def check_model(self, model: str | None) -> None:
        """Refuses a request that names another model. Unlike the other methods, it returns at once."""
        if model and model != self.model_name:
            message = f"the model {model[:200]!r} is not served here; ask for {self.model_name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def prepare_chat(self, body: ChatRequest) -> PreparedRequest:
        params = chat_params(body, self._defaults)
        prompt = self._chat_encoder.encode(body, params, self._max_prompt_tokens(body))

        def make_choices(first_index: int, seqs: Sequence[SequenceState]) -> list[ChoiceWriter]:
            return [ChatChoiceWriter(index, seq, body) for index, seq in enumerate(seqs, first_index)]

        return self._prepare(body, [prompt], params, make_choices)

    def prepare_translated(self, body: ChatRequest, make_writer: Callable[[SequenceState], Writer]) -> PreparedRequest:
        """Prepares a chat that another API's request was translated to. It has one reply, and no logprobs."""
        params = chat_params(body, self._translated_defaults)
        request = self._processor.process(self._chat_encoder.encode(body, params, self.max_model_len), params)
        return PreparedRequest([request], make_writer(request.seqs[0]), body.stream, wants_deltas=body.stream)

    def count_tokens(self, body: ChatRequest) -> int:
        """The length of the prompt that `prepare_translated` would make, even if the context has no room for it."""
        return len(self._chat_encoder.encode(body, chat_params(body, self._translated_defaults)).token_ids)

    def prepare_completion(self, body: CompletionRequest) -> PreparedRequest:
        params = completion_params(body, self._defaults)
        limit = self._max_prompt_tokens(body)
        prompts = (  # lazy, so that none is tokenized after one has been refused
            encode_prompt(
                self._tokenizer, prompt, params, add_special_tokens=body.add_special_tokens, max_model_len=limit
            )
            for prompt in body.prompts
        )

        def make_choices(first_index: int, seqs: Sequence[SequenceState]) -> list[ChoiceWriter]:
            request = seqs[0].request
            echo = (request.prompt or self._decode(request.prompt_token_ids)) if body.echo else None
            prompt_logprobs = PromptLogprobs(seqs[0])
            return [
                CompletionChoiceWriter(index, seq, body, echo, prompt_logprobs)
                for index, seq in enumerate(seqs, first_index)
            ]

        return self._prepare(body, prompts, params, make_choices)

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
        prompts: Iterable[EncodedPrompt],
        params: SamplingParams,
        make_choices: Callable[[int, Sequence[SequenceState]], list[ChoiceWriter]],
    ) -> PreparedRequest:
        """`make_choices` takes the index of a prompt's first choice, and the prompt's sequences."""
        requests = []
        choices: list[ChoiceWriter] = []
        with contextlib.ExitStack() as on_failure:
            for prompt in prompts:
                request = self._processor.process(self._truncated(prompt, body.truncate_prompt_tokens, params), params)
                on_failure.callback(request.cancel)
                requests.append(request)
                choices += make_choices(len(choices), request.seqs)
            seqs = [seq for request in requests for seq in request.seqs]
            lowered_max_tokens = limit_logprobs(seqs, isinstance(body, CompletionRequest), self._max_response_logprobs)
            on_failure.pop_all()
        pack_logprobs(seqs)
        writer = ResponseWriter(body, self.model_name, seqs, choices, lowered_max_tokens)
        # The prompt's logprobs go in the first chunk, and may not be complete until the sequences have finished.
        wants_deltas = body.stream and params.prompt_logprobs is None
        return PreparedRequest(requests, writer, body.stream, wants_deltas)

    def _max_prompt_tokens(self, body: GenerationRequest) -> int | None:
        """None if a prompt of any length will do, as it is to be truncated."""
        num_kept = body.truncate_prompt_tokens
        return None if num_kept and num_kept < self.max_model_len else self.max_model_len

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
