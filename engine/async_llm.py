"""`AsyncLLM`, the streaming interface: the engine steps in a thread of its own, and each request is a stream."""

import asyncio
import copy
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.core.output_stream import Delta, OutputStream
from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.preparing import wait_or_cancel
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.extract.extractor import Extraction, Extractor, as_texts
from surefoot.engine.extract.loops import extract_in_thread
from surefoot.engine.inputs.chat import Chat
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.inputs.prompts import EncodedPrompt, Prompt
from surefoot.engine.inputs.reasoning_format import ReasoningEffort
from surefoot.engine.inputs.reply_parser import ReplyParser, with_new_calls
from surefoot.engine.inputs.tool_prompt import ToolChoice, ToolDefinition
from surefoot.engine.outputs import CompletionOutput, RequestOutput, SpeculationStats
from surefoot.engine.startup.build import start_engine
from surefoot.errors import OptionError, SurefootError
from surefoot.sampling.params import SamplingParams

Model = TypeVar("Model")

_CLOSED = "this AsyncLLM is closed; make a new one"


class AsyncLLM:
    """A loaded model that streams, with the options of `LLM`. Requests from all tasks share the engine's steps.

    A stream yields the request's result so far, or with `deltas` only the text, tokens, logprobs and tool calls'
    arguments that are new. It raises the request's error. Closing it, or cancelling its task, aborts the request.
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        config = EngineConfig(**options)
        engine_thread = EngineThread(partial(start_engine, model, config))
        self._engine_thread: EngineThread | None = engine_thread
        self._close_thread = weakref.finalize(self, engine_thread.close, _CLOSED)
        # Futures, as a request can be aborted by its id while it is being tokenized and has no stream yet.
        self._streams_by_id: dict[str, asyncio.Future[OutputStream]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Ends open streams with an error, and frees the weights and the KV cache."""
        self._close_thread()
        self._engine_thread = None

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._open_thread().engine.tokenizer

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        deltas: bool = False,
    ) -> AsyncGenerator[RequestOutput]:
        """Continues the prompt as it stands. `request_id` is needed only for `abort`."""
        return self._stream(prompt, InputProcessor.encode_prompt, sampling_params, request_id, deltas)

    def chat(
        self,
        messages: Chat,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        deltas: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
        chat_template: str | Path | None = None,
        tools: Sequence[ToolDefinition] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Answers one chat, as `LLM.chat` does."""

        def encode(processor: InputProcessor, chat: Chat, params: SamplingParams) -> EncodedPrompt:
            return processor.chat_encoder.with_template(chat_template).encode(
                chat,
                params,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                reasoning_effort=reasoning_effort,
                chat_template_kwargs=chat_template_kwargs,
                continue_final_message=continue_final_message,
                add_generation_prompt=add_generation_prompt,
            )

        return self._stream(messages, encode, sampling_params, request_id, deltas)

    @overload
    def extract(
        self,
        texts: str | Iterable[str] | AsyncIterable[str],
        schema: type[Model],
        sampling_params: SamplingParams | None = None,
        *,
        instructions: str | None = None,
        min_confidence: float | None = None,
        in_order: bool = False,
        **options: Any,
    ) -> AsyncGenerator[Extraction[Model]]: ...

    @overload
    def extract(
        self,
        texts: str | Iterable[str] | AsyncIterable[str],
        schema: Mapping[str, Any] | str | Path | bool,
        sampling_params: SamplingParams | None = None,
        *,
        instructions: str | None = None,
        min_confidence: float | None = None,
        in_order: bool = False,
        **options: Any,
    ) -> AsyncGenerator[Extraction[Any]]: ...

    def extract(
        self,
        texts: str | Iterable[str] | AsyncIterable[str],
        schema: Any,
        sampling_params: SamplingParams | None = None,
        *,
        instructions: str | None = None,
        min_confidence: float | None = None,
        in_order: bool = False,
        **options: Any,
    ) -> AsyncGenerator[Extraction[Any]]:
        """Extracts a value from each text, as `LLM.extract` does. The schema is compiled when the loop starts."""
        extractor = Extractor(schema, instructions, min_confidence, sampling_params, options)
        return extract_in_thread(extractor, as_texts(texts, takes_async=True), in_order, self._open_thread())

    async def abort(self, request_id: str) -> None:
        """Ends the request's stream with the finish reason "abort". An id that is not running is ignored."""
        if request_id in self._streams_by_id:
            engine_thread = self._open_thread()
            self._streams_by_id[request_id].add_done_callback(lambda submitted: engine_thread.abort(submitted.result()))

    def _open_thread(self) -> EngineThread:
        if self._engine_thread is None:
            raise SurefootError(_CLOSED)
        return self._engine_thread

    async def _stream(
        self,
        prompt: Any,
        encode: Callable[[InputProcessor, Any, SamplingParams], EncodedPrompt],
        sampling_params: SamplingParams | None,
        request_id: str | None,
        deltas_only: bool,
    ) -> AsyncGenerator[RequestOutput]:
        engine_thread = self._open_thread()
        processor = engine_thread.engine.processor
        params = SamplingParams() if sampling_params is None else sampling_params
        if request_id in self._streams_by_id:
            raise OptionError(f"request_id {request_id!r} is in use; give each running request its own")
        submitted: asyncio.Future[OutputStream] = asyncio.get_running_loop().create_future()
        if request_id is not None:
            self._streams_by_id[request_id] = submitted

        def prepare() -> PendingRequest:
            return processor.process(encode(processor, prompt, params), params)

        try:
            preparing = asyncio.get_running_loop().run_in_executor(None, prepare)
            request = await wait_or_cancel(preparing)
            with engine_thread.submit([request], is_streamed=True) as stream:
                submitted.set_result(stream)
                snapshots = _SnapshotBuilder(stream.seqs, deltas_only)
                async for deltas in stream:
                    yield snapshots.advance(deltas)
        finally:
            if request_id is not None:
                del self._streams_by_id[request_id]


class _SnapshotBuilder:
    """Builds the results that a stream yields. They are copies, as the engine thread goes on changing the originals."""

    def __init__(self, seqs: Sequence[SequenceState], deltas_only: bool) -> None:
        self._seqs = seqs
        self._deltas_only = deltas_only
        self._outputs = [CompletionOutput(index) for index in range(len(seqs))]
        self._parsers = [ReplyParser(seq) for seq in seqs]

    def advance(self, deltas: Sequence[Delta]) -> RequestOutput:
        """Applies the deltas, and returns the request's result as of then."""
        if self._deltas_only:
            self._outputs = [_without_content(output) for output in self._outputs]
        for delta in deltas:
            index = delta.seq_idx
            self._outputs[index] = _extended(self._outputs[index], self._seqs[index], self._parsers[index], delta)
        request = self._seqs[0].request
        stats = SpeculationStats(**{name: copy.copy(value) for name, value in vars(request.speculation).items()})
        return replace(
            request,
            outputs=[_with_changed_calls(output) for output in self._outputs]
            if self._deltas_only
            else list(self._outputs),
            metrics=copy.copy(request.metrics),
            speculation=stats,
            prompt_logprobs=copy.copy(request.prompt_logprobs),
        )


def _extended(previous: CompletionOutput, seq: SequenceState, parser: ReplyParser, delta: Delta) -> CompletionOutput:
    """A copy of `previous` with the delta appended. The last delta also brings the finish reason and its like."""
    new_token_ids = seq.output.token_ids[delta.tokens]
    logprobs = None
    cumulative_logprob = previous.cumulative_logprob
    if seq.output.logprobs is not None:
        new_logprobs = seq.output.logprobs[delta.tokens]
        logprobs = (previous.logprobs or []) + new_logprobs
        for token, table in zip(new_token_ids, new_logprobs, strict=True):
            cumulative_logprob = (cumulative_logprob or 0.0) + table[token].logprob
    parsed = parser.push(delta.text, "", delta.is_last)
    return replace(
        seq.output if delta.is_last else previous,
        text=previous.text + parsed.content,
        tool_calls=with_new_calls(previous.tool_calls, parsed.tool_calls),
        token_ids=previous.token_ids + new_token_ids,
        logprobs=logprobs,
        cumulative_logprob=cumulative_logprob,
        reasoning=None if seq.text.reasoning is None else (previous.reasoning or "") + delta.reasoning,
    )


def _without_content(output: CompletionOutput) -> CompletionOutput:
    return replace(
        output,
        text="",
        tool_calls=[replace(call, arguments="") for call in output.tool_calls],
        token_ids=[],
        logprobs=None if output.logprobs is None else [],
        reasoning=None if output.reasoning is None else "",
    )


def _with_changed_calls(output: CompletionOutput) -> CompletionOutput:
    return replace(output, tool_calls=[call for call in output.tool_calls if call.arguments])
