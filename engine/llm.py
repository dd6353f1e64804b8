"""The offline interface."""

import functools
import gc
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import torch
from pydantic import ValidationError
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.prompts import Chat, EncodedPrompt, Prompt, encode_chat, encode_prompt
from surefoot.engine.outputs import CompletionOutput, RequestMetrics, RequestOutput
from surefoot.engine.startup.build import start_engine
from surefoot.errors import GenerationError, OptionError, SurefootError, one_line
from surefoot.sampling.params import SamplingParams
from surefoot.structured.json_schema.sources import is_type, type_adapter

Model = TypeVar("Model")
Params = SamplingParams | Sequence[SamplingParams] | None
Encoder = Callable[[PreTrainedTokenizerBase, Any, Any], EncodedPrompt]


class LLM:
    """A loaded model. `model` is a hub name or a folder; `options` are listed in docs/options.md.

    Given one prompt or chat, a method raises that request's error. Given a list, it returns a result for each, and
    one that failed has its `error` set and the finish reason "error".
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        self._engine: Engine | None = start_engine(model, EngineConfig(**options))
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the cache."""
        with self._lock:
            is_on_gpu = self._engine is not None and self._engine.device.type == "cuda"
            if self._engine is not None:
                self._engine.close()
            self._engine = None
            if is_on_gpu:
                gc.collect()  # graphs and the objects whose stages they replay refer to each other
                torch.cuda.empty_cache()

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._open_engine().tokenizer

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool | None = None
    ) -> list[RequestOutput]:
        """Continues each prompt as it stands. By default a batch shows a progress bar, if stderr is a terminal."""
        is_batch = (
            isinstance(prompts, Sequence)
            and not isinstance(prompts, str | bytes)
            and not _starts_with(prompts, Integral)
        )
        return self._run(prompts, is_batch, encode_prompt, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answers each chat, through the model's chat template. A message that is continued counts as the start of
        the reply: with the text returned, it fits the constraint."""
        encode = functools.partial(encode_chat, template_options=chat_template_kwargs, continues=continue_final_message)
        is_batch = (
            isinstance(messages, Sequence) and not isinstance(messages, str) and not _starts_with(messages, Mapping)
        )
        return self._run(messages, is_batch, encode, sampling_params, use_tqdm)

    @overload
    def parse(
        self,
        prompt: str | Chat,
        schema: type[Model],
        sampling_params: SamplingParams | None = None,
        *,
        allow_cut_short: bool = False,
    ) -> Model: ...

    @overload
    def parse(
        self,
        prompt: str | Chat,
        schema: Mapping[str, Any] | str | Path | bool,
        sampling_params: SamplingParams | None = None,
        *,
        allow_cut_short: bool = False,
    ) -> Any: ...

    def parse(
        self,
        prompt: str | Chat,
        schema: Any,
        sampling_params: SamplingParams | None = None,
        *,
        allow_cut_short: bool = False,
    ) -> Any:
        """Shows the model the schema and returns its answer: an instance for a type, else the JSON value.

        It is greedy unless `sampling_params` is given. With `allow_cut_short`, a reply that runs out of tokens is
        closed and returned, valid but perhaps incomplete.
        """
        params = sampling_params or SamplingParams(temperature=0)
        if not isinstance(params, SamplingParams) or params.n > 1 or "json" in (params.structured_outputs or {}):
            raise OptionError("parse returns one value for its own schema; give one SamplingParams without n or json")
        constraint = {"show_schema": True, **(params.structured_outputs or {}), "json": schema}
        if allow_cut_short and constraint.setdefault("on_length", "close") != "close":
            raise OptionError('allow_cut_short needs the reply closed; leave on_length out, or set it to "close"')
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        [result] = self._run(
            chat, False, encode_chat, params.model_copy(update={"structured_outputs": constraint}), False
        )
        [output] = result.outputs
        for note in result.schema_notes:
            if note.kind == "dropped":
                logging.getLogger("surefoot").warning("%s", note)
        if output.cut_short and not (allow_cut_short and output.finish_reason == "length"):
            raise GenerationError(
                f"the reply was cut short after {len(output.token_ids)} tokens; raise max_tokens, drop the stop "
                "strings, or pass allow_cut_short"
            )
        try:
            return type_adapter(schema).validate_json(output.text) if is_type(schema) else json.loads(output.text)
        except ValidationError as error:
            raise GenerationError(
                f"the reply fits the JSON Schema but not the model's own validators ({one_line(error)}); "
                "state that rule in the prompt or the field's type"
            ) from error

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise SurefootError("this LLM is closed; make a new one")
        return self._engine

    def _run(
        self,
        given: Any,
        is_batch: bool,
        encode: Encoder,
        params: Params,
        use_tqdm: bool | None,
    ) -> list[RequestOutput]:
        prompts = given if is_batch else [given]
        each = (
            params if isinstance(params, Sequence) else [SamplingParams() if params is None else params] * len(prompts)
        )
        if len(each) != len(prompts):
            raise OptionError(
                f"there are {len(prompts)} prompts and {len(each)} sampling_params; give one, or one each"
            )
        results: list[RequestOutput] = []
        replies: list[SequenceState] = []
        with self._lock:
            engine = self._open_engine()
            try:
                for prompt, own in zip(prompts, each, strict=True):
                    result, added = submit(engine, prompt, encode, own)
                    results.append(result)
                    replies += added
                _drain(engine, len(replies), (None if len(replies) > 1 else False) if use_tqdm is None else use_tqdm)
            except BaseException:  # Ctrl-C above all: the next call must find the engine empty
                engine.abort(replies)
                raise
        for index, result in enumerate(results):
            if result.error is not None:
                if not is_batch:
                    raise result.error
                logging.getLogger("surefoot").warning("request %d failed: %s", index, result.error)
        return results


def _starts_with(items: Sequence[object], kind: type) -> bool:
    return len(items) > 0 and isinstance(items[0], kind)


def submit(
    engine: Engine, prompt: Any, encode: Encoder, params: SamplingParams
) -> tuple[RequestOutput, list[SequenceState]]:
    """The result fills in as the engine steps. One that is refused has its error already, and no replies."""
    try:
        replies = engine.add(encode(engine.tokenizer, prompt, params), params)
    except SurefootError as error:
        text, output = prompt if isinstance(prompt, str) else None, CompletionOutput(0, finish_reason="error")
        metrics = RequestMetrics(time.perf_counter())
        return RequestOutput(text, [], [output], metrics, error=error.with_traceback(None)), []
    return replies[0].request, replies


def _drain(engine: Engine, total: int, show_progress: bool | None) -> None:
    """With `show_progress` None, tqdm shows the bar on a terminal only."""
    with tqdm(total=total, unit="reply", disable=None if show_progress is None else not show_progress) as bar:
        while engine.is_busy:
            bar.update(sum(reply.output.finish_reason is not None for reply in engine.step()))
