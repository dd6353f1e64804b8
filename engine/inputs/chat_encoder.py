"""`ChatEncoder`, through which the library, the command and the server turn chats into one model's prompts."""

import copy
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.engine.chat_template_option import read_chat_template
from surefoot.engine.config import EngineConfig
from surefoot.engine.inputs.chat import encode_chat
from surefoot.engine.inputs.known_formats import REASONING_FORMATS
from surefoot.engine.inputs.probes import QUESTION, render
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.inputs.reasoning_format import EFFORTS, detect_reasoning_format, effort_variables
from surefoot.engine.inputs.tool_format import ToolFormat, detect_tool_format
from surefoot.engine.inputs.tool_prompt import ToolChoice, ToolDefinition, ToolOptions
from surefoot.errors import OptionError
from surefoot.structured.reasoning.reader import ReasoningFormat

_CACHED_TEMPLATES = 8

logger = logging.getLogger("surefoot")


class ChatEncoder:
    """Calls `encode_chat` with the engine's options, and with what it has learnt about the chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: EngineConfig, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._max_model_len = max_model_len
        self._effort_variables = functools.cache(functools.partial(effort_variables, tokenizer))
        self._by_template: dict[str, ChatEncoder] = {}
        self._has_logged_fallback = False

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        return detect_tool_format(self._tokenizer, self._config.tool_call_parser)

    @functools.cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """The template's markers, or if it has none, those of the `reasoning_parser`."""
        return detect_reasoning_format(self._tokenizer) or REASONING_FORMATS.get(self._config.reasoning_parser or "")

    @functools.cached_property
    def _refuses_system_role(self) -> bool:
        system = {"role": "system", "content": "A probe instruction"}
        is_lost = system["content"] not in render(self._tokenizer, [system, QUESTION])  # by an error, or in silence
        return is_lost and QUESTION["content"] in render(self._tokenizer, [QUESTION])

    def log_tool_fallback(self) -> None:
        """Says once that tools are not called in the model's own format, if that is so."""
        reason = self._tokenizer.chat_template and self.tool_format.fallback_reason
        if reason and not self._has_logged_fallback:
            self._has_logged_fallback = True
            logger.warning(
                "the chat template %s, so tools fall back to the hermes format; tool_call_parser chooses another",
                reason,
            )

    def with_template(self, source: str | Path | None) -> "ChatEncoder":
        """The encoder for a template, or its file, that a caller gives in place of the model's."""
        if source is None:
            return self
        template = read_chat_template(source)
        encoder = self._by_template.get(template)
        if encoder is None:
            if len(self._by_template) >= _CACHED_TEMPLATES:
                self._by_template.clear()
            tokenizer = copy.copy(self._tokenizer)
            tokenizer.chat_template = template
            encoder = self._by_template[template] = ChatEncoder(tokenizer, self._config, self._max_model_len)
        return encoder

    def encode(
        self,
        chat: Any,
        params: Any,
        *,
        tools: Sequence[ToolDefinition] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
        may_be_long: bool = False,
    ) -> EncodedPrompt:
        """Takes the options of OpenAI's chat API. Unless `may_be_long`, a prompt far too long is refused early."""
        template_kwargs = dict(self._config.default_chat_template_kwargs)
        if reasoning_effort is not None:
            if reasoning_effort not in EFFORTS:
                raise OptionError(f"reasoning_effort cannot be {reasoning_effort!r}; give one of {', '.join(EFFORTS)}")
            template_kwargs |= self._effort_variables(reasoning_effort)
        template_kwargs |= chat_template_kwargs or {}

        tool_options = None
        # A caller who hands the template its tools directly gets the messages rendered as they are.
        if tools or tool_choice is not None or (_has_tool_history(chat) and "tools" not in template_kwargs):
            tool_options = ToolOptions(self.tool_format, tools or (), tool_choice or "auto", parallel_tool_calls)
        prompt = encode_chat(
            self._tokenizer,
            chat,
            params,
            chat_template_kwargs=template_kwargs,
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
            tools=tool_options,
            allow_control_tokens=self._config.allow_control_tokens,
            refuses_system_role=self._refuses_system_role,
            max_model_len=None if may_be_long else self._max_model_len,
        )
        if prompt.tool_set is not None:
            self.log_tool_fallback()
        return replace(prompt, reasoning_format=self.reasoning_format, reasoning_effort=reasoning_effort)


def _has_tool_history(chat: Any) -> bool:
    messages = chat if isinstance(chat, Sequence) else ()
    return any(
        isinstance(each, Mapping) and (each.get("tool_calls") or each.get("role") == "tool") for each in messages
    )
