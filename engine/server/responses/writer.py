"""Writes a reply as a response of the Responses API, or as its events."""

import itertools
import time
from collections.abc import Callable, Iterator

from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.server.block_writer import Block, BlockWriter
from surefoot.engine.server.extra_fields import reply_fields, speculation_field, warnings_field
from surefoot.engine.server.json_encoding import RawJson, json_pieces, to_json
from surefoot.engine.server.protocol import Json
from surefoot.engine.server.responses.conversation import item_id, new_response_id
from surefoot.engine.server.responses.protocol import ResponsesRequest, TextSchema
from surefoot.errors import OptionError

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
}


def echoed_fields(body: ResponsesRequest) -> Json:
    """The request's fields that a response repeats. They are encoded once, as a stream has them three times."""
    try:
        fields = body.model_dump(include=_ECHOED_FIELDS, by_alias=True)
        if body.text.format is None:
            fields["text"]["format"] = {"type": "text"}
        elif isinstance(body.text.format, TextSchema):
            fields["text"]["format"]["name"] = body.text.format.name or "response"
        return {name: RawJson(to_json(value)) for name, value in fields.items()}
    except (ValueError, RecursionError):
        raise OptionError("tools, text or metadata holds NaN or infinity, or is nested too deeply; mend it") from None


class ResponsesWriter(BlockWriter):
    """Writes each block as an output item. `fields` are those that the request settles.

    `keep`, if there is one, gets the id and the JSON text of the finished response before the client does.
    """

    def __init__(self, seq: SequenceState, fields: Json, keep: Callable[[str, str], None] | None) -> None:
        super().__init__(seq)
        self._keep = keep
        self._id = new_response_id()
        self._sequence_numbers = itertools.count()
        self._common_fields = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "temperature": seq.sampling.params.temperature,
            "top_p": seq.sampling.params.top_p,
            "store": keep is not None,
            "error": None,
            **fields,
        }

    def _event_text(self, event: Json) -> str:
        return super()._event_text(event | {"sequence_number": next(self._sequence_numbers)})

    def _start_events(self) -> Iterator[Json]:
        progress: Json = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        response = self._common_fields | progress | warnings_field([self._seq])
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def _block_start_events(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block)}

    def _block_delta_events(self, block: Block, piece: str) -> Iterator[Json]:
        yield self._text_event(block, "delta") | {"delta": piece}

    def _block_stop_events(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done") | {"name": block.name, "arguments": block.text}
        else:
            yield self._text_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._finished_item(block)}

    def _stop_events(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _whole(self) -> Json:
        response = {
            **self._common_fields,
            "status": "incomplete" if self._is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut_short else None,
            "output": [self._finished_item(block) for block in self._blocks],
            "usage": self._usage(),
            **reply_fields(self._seq),
            **speculation_field([self._seq]),
            **warnings_field([self._seq]),
        }
        if self._keep is not None:
            self._keep(self._id, "".join(json_pieces(response)))
        return response

    def _usage(self) -> Json:
        counts = self._token_counts()
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.output,
        }

    def _finished_item(self, block: Block) -> Json:
        return self._item(block, "incomplete" if block.is_cut_short else "completed")

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[block.kind], self._id, block.index)

    def _place(self, block: Block) -> Json:
        """The fields by which an event names the block."""
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str) -> Json:
        event = {"type": f"{_EVENT_PREFIXES[block.kind]}.{stage}", **self._place(block)}
        return event | {"logprobs": []} if block.kind == "text" else event


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
