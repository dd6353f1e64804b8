"""Writes a reply as a message of the Messages API, or as its events."""

import uuid
from collections.abc import Iterator

from pydantic_core import from_json

from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.server.block_writer import Block, BlockWriter, is_json
from surefoot.engine.server.extra_fields import reply_fields, speculation_field, warnings_field
from surefoot.engine.server.json_encoding import RawJson, to_json
from surefoot.engine.server.messages.signature import sign
from surefoot.engine.server.protocol import Json

_DELTA_TYPE_AND_FIELD = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(BlockWriter):
    """Writes each block as a content block. With `omits_thinking`, the thinking goes only into its signature."""

    def __init__(self, seq: SequenceState, model_name: str, omits_thinking: bool) -> None:
        super().__init__(seq)
        self._omits_thinking = omits_thinking
        self._common_fields = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }

    def _start_events(self) -> Iterator[Json]:
        usage = self._input_usage() | {"output_tokens": 0}
        progress: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._common_fields | progress | warnings_field([self._seq])}

    def _block_start_events(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        if block.kind == "reasoning":
            content["signature"] = ""
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _block_delta_events(self, block: Block, piece: str) -> Iterator[Json]:
        if block.kind == "reasoning" and self._omits_thinking:
            return
        delta_type, field = _DELTA_TYPE_AND_FIELD[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, field: piece}}

    def _block_stop_events(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._content(block)["signature"]}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _stop_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop_fields(), **self._final_fields()}
        yield {"type": "message_stop"}

    def _whole(self) -> Json:
        content = map(self._content, self._blocks)
        return {**self._common_fields, "content": content, **self._stop_fields(), **self._final_fields()}

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if self._omits_thinking:
            return {"type": "thinking", "thinking": "", "signature": sign(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": sign()}

    def _stop_fields(self) -> Json:
        stop_string = self._seq.output.stop_reason
        if self._is_cut_short:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self._parser.has_called_tools:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(stop_string, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _input_usage(self) -> Json:
        """In this API the cached tokens are not among `input_tokens`."""
        counts = self._token_counts()
        return {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
        }

    def _final_fields(self) -> Json:
        counts = self._token_counts()
        output_usage = {"output_tokens": counts.output, "output_tokens_details": {"thinking_tokens": counts.reasoning}}
        return {
            "usage": self._input_usage() | output_usage,
            **reply_fields(self._seq),
            **speculation_field([self._seq]),
            **warnings_field([self._seq]),
        }


def _input(arguments: str) -> RawJson:
    """A call's arguments as an object. Of a call that was cut short, it has the values that were finished."""
    if is_json(arguments):
        return RawJson(arguments)  # as written, so that no number is rounded
    try:
        return RawJson(to_json(from_json(arguments, allow_partial=True)))
    except ValueError:
        return RawJson("{}")
