"""The streaming interface."""

import asyncio
import copy
import gc
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.core.output_stream import Delta, OutputStream
from surefoot.engine.inputs.prompts import Chat, Prompt, encode_chat, encode_prompt
from surefoot.engine.llm import Encoder
from surefoot.engine.outputs import CompletionOutput, RequestOutput
from surefoot.engine.startup.build import start_engine
from surefoot.errors import OptionError, SurefootError
from surefoot.sampling.params import SamplingParams

_CLOSED = "this AsyncLLM is closed; make a new one"


class AsyncLLM:
    """A loaded model that streams, with the options of `LLM`. Requests from all tasks share the engine's steps.

    A stream yields the request's result so far, or with `deltas` only the text, tokens and logprobs that are new. It
    raises the request's error. Closing it, or cancelling its task, aborts the request.
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        engine_thread = EngineThread(partial(start_engine, model, EngineConfig(**options)))
        self._background: EngineThread | None = engine_thread
        self._end_thread = weakref.finalize(self, engine_thread.close, _CLOSED)
        self._streams_by_id: dict[str, asyncio.Future[OutputStream]] = {}  # a request has its name before it has a feed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Ends open streams with an error, and frees the weights and the cache."""
        self._end_thread()
        self._background = None
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._open().engine.tokenizer

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        deltas: bool = False,
    ) -> AsyncGenerator[RequestOutput]:
        """Continues the prompt as it stands. `request_id` is needed only for `abort`."""
        return self._stream(prompt, encode_prompt, sampling_params, request_id, deltas)

    def chat(
        self,
        messages: Chat,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        deltas: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> AsyncGenerator[RequestOutput]:
        """Answers one chat, as `LLM.chat` does."""
        encode = partial(encode_chat, template_options=chat_template_kwargs, continues=continue_final_message)
        return self._stream(messages, encode, sampling_params, request_id, deltas)

    async def abort(self, request_id: str) -> None:
        """If that request is running, its stream ends with the finish reason "abort"."""
        if request_id in self._streams_by_id:
            engine_thread = self._open()
            self._streams_by_id[request_id].add_done_callback(lambda feed: engine_thread.abort(feed.result()))

    def _open(self) -> EngineThread:
        if self._background is None:
            raise SurefootError(_CLOSED)
        return self._background

    async def _stream(
        self, prompt: Any, encode: Encoder, given: SamplingParams | None, name: str | None, only_new: bool
    ) -> AsyncGenerator[RequestOutput]:
        engine_thread, params = self._open(), SamplingParams() if given is None else given
        processor = engine_thread.engine.processor
        if name in self._streams_by_id:
            raise OptionError(f"request_id {name!r} is in use; give each running request its own")
        started: asyncio.Future[OutputStream] = asyncio.get_running_loop().create_future()
        self._streams_by_id |= {} if name is None else {name: started}
        try:
            arrival = await asyncio.to_thread(
                lambda: processor.process(encode(processor.tokenizer, prompt, params), params)
            )
            with engine_thread.feed([arrival], is_streamed=True) as feed:
                started.set_result(feed)
                snapshots = _Snapshots(feed, only_new)
                async for deltas in feed:
                    yield snapshots.after(deltas)
        finally:
            if name is not None:
                del self._streams_by_id[name]


class _Snapshots:
    """Results that the engine's thread does not go on changing."""

    def __init__(self, feed: OutputStream, only_new: bool) -> None:
        self._replies, self._only_new = feed.replies, only_new
        self._outputs = [CompletionOutput(index) for index in range(len(feed.replies))]

    def after(self, deltas: Sequence[Delta]) -> RequestOutput:
        if self._only_new:
            self._outputs = [_emptied(output) for output in self._outputs]
        for delta in deltas:
            live, before = self._replies[delta.place].output, self._outputs[delta.place]
            logprobs = None if live.logprobs is None else live.logprobs[delta.tokens]
            thinks, total = self._replies[delta.place].thoughts is not None, before.cumulative_logprob
            for token, table in zip(live.token_ids[delta.tokens], logprobs or (), strict=False):
                total = (total or 0.0) + table[token].logprob
            self._outputs[delta.place] = replace(
                live if delta.is_last else before,
                text=before.text + delta.text,
                token_ids=before.token_ids + live.token_ids[delta.tokens],
                logprobs=None if logprobs is None else (before.logprobs or []) + logprobs,
                cumulative_logprob=total,
                reasoning=(before.reasoning or "") + delta.thoughts if thinks else None,
            )
        request = self._replies[0].request
        stats = replace(request.speculation, **{name: copy.copy(v) for name, v in vars(request.speculation).items()})
        return replace(
            request,
            outputs=list(self._outputs),
            metrics=copy.copy(request.metrics),
            speculation=stats,
            prompt_logprobs=copy.copy(request.prompt_logprobs),
        )


def _emptied(output: CompletionOutput) -> CompletionOutput:
    logprobs: list[Any] | None = None if output.logprobs is None else []
    return replace(output, text="", token_ids=[], logprobs=logprobs, reasoning=output.reasoning and "")
