"""`LLM`, the offline interface: each call steps the engine until its requests have finished."""

import contextlib
import logging
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.extract.extractor import Extraction, Extractor, as_texts
from surefoot.engine.extract.loops import extract_by_stepping
from surefoot.engine.inputs.chat import Chat
from surefoot.engine.inputs.prompts import Prompt, PromptEncoder
from surefoot.engine.inputs.reasoning_format import ReasoningEffort
from surefoot.engine.inputs.reply_parser import ReplyParser, with_new_calls
from surefoot.engine.inputs.tool_prompt import ToolChoice, ToolDefinition
from surefoot.engine.outputs import CompletionOutput, RequestMetrics, RequestOutput
from surefoot.engine.parse import params_for_parse, parsed_value
from surefoot.engine.startup.build import start_engine
from surefoot.errors import OptionError, SurefootError
from surefoot.sampling.params import SamplingParams

Model = TypeVar("Model")
Params = SamplingParams | Sequence[SamplingParams] | None

logger = logging.getLogger("surefoot")


class LLM:
    """A loaded model. `model` is a hub name, a folder or a GGUF file; `options` are listed in docs/options.md.

    Given one prompt or chat, a method raises that request's error. Given a list, it returns a result for each, and
    one that failed has its `error` set and the finish reason "error".
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        self._engine: Engine | None = start_engine(model, EngineConfig(**options))
        self._lock = threading.Lock()
        self._abandoned: list[SequenceState] = []  # to be aborted by whoever next has the lock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        with self._lock:
            if self._engine is not None:
                self._engine.close()
            self._engine = None

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._open_engine().tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """New params with the defaults that the `generation_config` options give."""
        return SamplingParams(**self._open_engine().config.sampling_defaults)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool | None = None
    ) -> list[RequestOutput]:
        """Continues each prompt as it stands. By default a batch shows a progress bar, if stderr is a terminal."""
        is_batch = not isinstance(prompts, bytes) and _is_batch(prompts, element_type=Integral)
        return self._run(prompts, is_batch, self._open_engine().processor.encode_prompt, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
        chat_template: str | Path | None = None,
        tools: Sequence[ToolDefinition] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> list[RequestOutput]:
        """Answers each chat, through the model's chat template.

        With `continue_final_message`, the last message is the start of the reply: a constraint applies to that message
        and the returned text together. The options for tools and `reasoning_effort` are those of OpenAI's chat API.
        """
        encode = partial(
            self._open_engine().processor.chat_encoder.with_template(chat_template).encode,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
        )
        is_batch = _is_batch(messages, element_type=Mapping)
        return self._run(messages, is_batch, encode, sampling_params, use_tqdm)

    @overload
    def parse(
        self,
        prompt: str | Chat,
        schema: type[Model],
        sampling_params: SamplingParams | None = None,
        *,
        allow_cut_short: bool = False,
        **options: Any,
    ) -> Model: ...

    @overload
    def parse(
        self,
        prompt: str | Chat,
        schema: Mapping[str, Any] | str | Path | bool,
        sampling_params: SamplingParams | None = None,
        *,
        allow_cut_short: bool = False,
        **options: Any,
    ) -> Any: ...

    def parse(
        self,
        prompt: str | Chat,
        schema: Any,
        sampling_params: SamplingParams | None = None,
        *,
        allow_cut_short: bool = False,
        **options: Any,
    ) -> Any:
        """Shows the model the schema and returns its answer: an instance for a type, else the JSON value.

        `options` are those of `SamplingParams`, such as `max_tokens`. It is greedy unless they set a temperature, or
        `sampling_params` is given. With `allow_cut_short`, a reply that runs out of tokens or repeats itself without
        end is closed and returned, valid but perhaps incomplete.
        """
        params = params_for_parse(schema, sampling_params, options, allow_cut_short)
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        encode = self._open_engine().processor.chat_encoder.encode
        [result] = self._run(chat, is_batch=False, encode=encode, sampling_params=params, use_tqdm=False)
        return parsed_value(result, schema, params, allow_cut_short)

    @overload
    def extract(
        self,
        texts: str | Iterable[str],
        schema: type[Model],
        sampling_params: SamplingParams | None = None,
        *,
        instructions: str | None = None,
        min_confidence: float | None = None,
        in_order: bool = False,
        **options: Any,
    ) -> Generator[Extraction[Model]]: ...

    @overload
    def extract(
        self,
        texts: str | Iterable[str],
        schema: Mapping[str, Any] | str | Path | bool,
        sampling_params: SamplingParams | None = None,
        *,
        instructions: str | None = None,
        min_confidence: float | None = None,
        in_order: bool = False,
        **options: Any,
    ) -> Generator[Extraction[Any]]: ...

    def extract(
        self,
        texts: str | Iterable[str],
        schema: Any,
        sampling_params: SamplingParams | None = None,
        *,
        instructions: str | None = None,
        min_confidence: float | None = None,
        in_order: bool = False,
        **options: Any,
    ) -> Generator[Extraction[Any]]:
        """Extracts a value from each text, and yields the results as they finish, or in order with `in_order`.

        `texts` is read as the engine has room. A text that fails has its own `error`, and a bad schema raises here.
        `options` are as for `parse`. Leaving the loop aborts the texts that are running.
        """
        extractor = Extractor(schema, instructions, min_confidence, sampling_params, options)
        extractor.check(self._open_engine().processor)
        return extract_by_stepping(extractor, as_texts(texts), in_order, self._lock_engine, self._abandon)

    @contextlib.contextmanager
    def _lock_engine(self) -> Iterator[Engine]:
        try:
            with self._lock:
                yield self._open_engine()
        finally:
            self._abandon(())

    def _abandon(self, seqs: Iterable[SequenceState]) -> None:
        """Aborts the sequences once the engine is free. It never waits, as the collector may call it within a step."""
        self._abandoned += seqs
        while self._abandoned and self._lock.acquire(blocking=False):
            try:
                abandoned = [self._abandoned.pop() for _ in range(len(self._abandoned))]
                if self._engine is not None:
                    self._engine.abort(abandoned)
            finally:
                self._lock.release()

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise SurefootError("this LLM is closed; make a new one")
        return self._engine

    def _run(
        self, inputs: Any, is_batch: bool, encode: PromptEncoder, sampling_params: Params, use_tqdm: bool | None
    ) -> list[RequestOutput]:
        """Runs one prompt or chat, or a batch of them, to the end."""
        prompts = inputs if is_batch else [inputs]
        params_per_prompt = _params_per_prompt(sampling_params, len(prompts))
        results: list[RequestOutput] = []
        seqs: list[SequenceState] = []
        with self._lock_engine() as engine:
            try:
                for prompt, params in zip(prompts, params_per_prompt, strict=True):
                    result, new_seqs = submit(engine, prompt, encode, params)
                    results.append(result)
                    seqs += new_seqs
                _step_until_finished(engine, seqs, use_tqdm)
            except BaseException:  # Ctrl-C above all: the next call must find the engine empty
                engine.abort(seqs)
                raise
        for seq in seqs:
            _take_calls_apart(seq)
        for index, result in enumerate(results):
            if result.error is not None:
                if not is_batch:
                    raise result.error
                logger.warning("request %d failed: %s", index, result.error)
        return results


def submit(
    engine: Engine, prompt: Any, encode: PromptEncoder, params: SamplingParams
) -> tuple[RequestOutput, list[SequenceState]]:
    """Adds a request to the engine. Returns its result, which fills in as the engine steps, and its sequences.

    A request that is refused does not raise: its result has the error, and it has no sequences.
    """
    try:
        seqs = engine.add(encode(prompt, params), params)
    except SurefootError as error:
        refused = RequestOutput(
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=[],
            outputs=[CompletionOutput(0, finish_reason="error")],
            metrics=RequestMetrics(time.perf_counter()),
            error=error.with_traceback(None),
        )
        return refused, []
    return seqs[0].request, seqs


def _take_calls_apart(seq: SequenceState) -> None:
    """Moves a finished reply's tool calls from its text to its `tool_calls`."""
    parsed = ReplyParser(seq).push(seq.output.text, "", is_last=True)
    seq.output.text = parsed.content
    seq.output.tool_calls = with_new_calls([], parsed.tool_calls)


def _is_batch(inputs: object, element_type: type) -> bool:
    """Whether `inputs` is a list of prompts or chats, rather than one, which is text or a list of `element_type`."""
    if isinstance(inputs, str) or not isinstance(inputs, Sequence):
        return False
    return len(inputs) == 0 or not isinstance(inputs[0], element_type)


def _params_per_prompt(params: Params, num_prompts: int) -> Sequence[SamplingParams]:
    if params is None:
        params = SamplingParams()
    if not isinstance(params, Sequence):
        return [params] * num_prompts
    if len(params) != num_prompts:
        raise OptionError(f"there are {num_prompts} prompts and {len(params)} sampling_params; give one, or one each")
    return params


def _step_until_finished(engine: Engine, seqs: Sequence[SequenceState], use_tqdm: bool | None) -> None:
    """Steps until these sequences have finished. The engine may have others, from an extraction that is under way."""
    hide_bar: bool | None = not use_tqdm
    if use_tqdm is None and len(seqs) > 1:
        hide_bar = None  # tqdm then shows it on a terminal only
    unfinished = set(seqs)
    with tqdm(total=len(seqs), unit="reply", disable=hide_bar) as bar:
        while unfinished and engine.is_busy:
            finished = unfinished.intersection(seq for seq in engine.step() if seq.is_finished)
            unfinished -= finished
            bar.update(len(finished))
