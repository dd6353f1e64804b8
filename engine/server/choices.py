"""Writes one sequence's output as an entry of OpenAI's `choices`.

A response that is not streamed is written as a single delta, so that the two forms cannot differ.
"""

from abc import ABC, abstractmethod

from surefoot.engine.core.output_stream import Delta
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.reply_parser import ParsedDelta, ReplyParser, ToolCallDelta
from surefoot.engine.server.extra_fields import reply_fields
from surefoot.engine.server.json_encoding import LazyList
from surefoot.engine.server.logprob_formats import LegacyLogprobs, PromptLogprobs, chat_logprobs, utf8_decoder
from surefoot.engine.server.protocol import CompletionRequest, GenerationRequest, Json
from surefoot.structured.constraint import has_kind


def finish_reason(seq: SequenceState) -> str:
    """Why the sequence ended, which is "length" for any reply that was cut short of its constraint."""
    if seq.output.cut_short and has_kind(seq.sampling.params.structured_outputs or {}):
        return "length"  # even if a stop string cut it, as clients take "stop" to mean that the text is valid
    return str(seq.output.finish_reason)


class ChoiceWriter(ABC):
    """Writes the fields that the choices of chat and text completions share."""

    def __init__(self, index: int, seq: SequenceState, body: GenerationRequest) -> None:
        self.num_written_tokens = 0
        self._index = index
        self._seq = seq
        self._body = body
        self._is_first = True
        self._parser = ReplyParser(seq)
        self._token_bytes = seq.text.vocabulary.token_bytes
        self._source_decoder = utf8_decoder()

    @abstractmethod
    def _content_fields(self, delta: Delta, parsed: ParsedDelta) -> tuple[Json, bool]:
        """Returns the fields that are particular to the route, and whether they hold any new content."""

    def write(self, delta: Delta) -> Json | None:
        """The choice for this delta, or None if it has nothing to send yet.

        Its long lists are `LazyList`s, which must be written before the next call.
        """
        output = self._seq.output
        token_ids = output.token_ids[delta.tokens]
        self.num_written_tokens += len(token_ids)
        parsed = self._parser.push(delta.text, delta.reasoning, delta.is_last)
        fields, has_content = self._content_fields(delta, parsed)

        choice = {"index": self._index, "logprobs": None, "finish_reason": None, **fields}
        if self._body.return_token_ids:
            choice["token_ids"] = token_ids
        if self._body.return_token_sources:
            choice["token_sources"] = LazyList(
                {"text": self._decode_next(token), "source": source}
                for token, source in zip(token_ids, self._seq.token_sources[delta.tokens], strict=True)
            )
        if delta.is_last:
            choice["finish_reason"] = self._finish_reason()
            choice["stop_reason"] = output.stop_reason
            choice |= reply_fields(self._seq)

        lists_tokens = self._body.return_token_ids or self._body.return_token_sources or choice["logprobs"]
        should_send = has_content or lists_tokens or self._is_first or delta.is_last
        self._is_first = False
        return choice if should_send else None

    def _decode_next(self, token: int) -> str:
        """The next token's text. A character goes with the token that completes it, and a stop token has no text."""
        if token in self._seq.sampling.stop_ids:
            return ""
        return self._source_decoder.decode(self._token_bytes[token])

    def _finish_reason(self) -> str:
        return finish_reason(self._seq)


class ChatChoiceWriter(ChoiceWriter):
    """Writes a choice of /v1/chat/completions."""

    def _content_fields(self, delta: Delta, parsed: ParsedDelta) -> tuple[Json, bool]:
        is_streamed = self._body.stream
        message: Json = {"role": "assistant"} if self._is_first else {}
        # A reply that only calls tools has null content. Any other has a string, even if an empty one.
        opens_plain_reply = self._is_first and not self._parser.may_call_tools
        ends_without_calls = delta.is_last and not self._parser.has_called_tools
        if parsed.content or opens_plain_reply or ends_without_calls:
            message["content"] = parsed.content
        elif not is_streamed:
            message["content"] = None
        message |= _reasoning_fields(parsed.reasoning)
        if parsed.tool_calls:
            message["tool_calls"] = [_tool_call(call, is_streamed) for call in parsed.tool_calls]
        logprobs = None if self._seq.output.logprobs is None else chat_logprobs(self._seq, delta.tokens)
        fields = {"delta" if is_streamed else "message": message, "logprobs": logprobs}
        return fields, bool(message)

    def _finish_reason(self) -> str:
        reason = super()._finish_reason()
        return "tool_calls" if reason == "stop" and self._parser.has_called_tools else reason


class CompletionChoiceWriter(ChoiceWriter):
    """Writes a choice of /v1/completions. `echo` is the prompt's text, if it is to come before the reply."""

    def __init__(
        self, index: int, seq: SequenceState, body: CompletionRequest, echo: str | None, prompt_logprobs: PromptLogprobs
    ) -> None:
        super().__init__(index, seq, body)
        self._echo = echo
        self._hides_reply = body.max_tokens == 0  # the engine generates one token even so
        self._prompt_logprobs = prompt_logprobs
        self._logprobs = LegacyLogprobs(seq)

    def write(self, delta: Delta) -> Json | None:
        if self._hides_reply:
            delta = delta._replace(tokens=slice(0), text="", reasoning="")
        return super().write(delta)

    def _finish_reason(self) -> str:
        return "length" if self._hides_reply else super()._finish_reason()

    def _content_fields(self, delta: Delta, parsed: ParsedDelta) -> tuple[Json, bool]:
        request = self._seq.request
        output = self._seq.output
        echo = self._echo if self._is_first else None
        fields: Json = {"text": (echo or "") + parsed.content, **_reasoning_fields(parsed.reasoning)}
        if output.logprobs is not None:
            fields["logprobs"] = self._logprobs.write(delta.tokens, None if echo is None else self._prompt_logprobs)
        if self._is_first and self._body.return_token_ids:
            fields["prompt_token_ids"] = request.prompt_token_ids
        if self._is_first and "prompt_logprobs" in self._body.model_fields_set:
            fields["prompt_logprobs"] = self._prompt_logprobs.in_vllm_shape()
        return fields, bool(parsed.content or parsed.reasoning)


def _reasoning_fields(reasoning: str) -> Json:
    """The reasoning, under both of the names that clients look for."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}


def _tool_call(call: ToolCallDelta, is_streamed: bool) -> Json:
    fields: Json = {"index": call.index} if is_streamed else {}
    if call.name is None:
        return fields | {"function": {"arguments": call.arguments}}
    return fields | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
