"""Writes the JSON of a response, or of its chunks, around the choices."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from surefoot.engine.core.output_stream import Delta
from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.outputs import SpeculationStats
from surefoot.engine.server.choices import Choice, prompt_logprobs
from surefoot.engine.server.json_encoding import to_json, to_json_in_pieces
from surefoot.engine.server.protocol import ChatRequest, GenerationRequest, Json

_MOST_ENTRIES_AT_ONCE = 4000  # tokens and logprobs, which take about 30 ms to write


@dataclass
class PreparedRequest:
    """A request that is ready for the engine."""

    body: GenerationRequest
    model: str
    arrivals: Sequence[PendingRequest]
    choices: Sequence[Choice]  # one for each reply, n for each prompt
    _finished: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        is_chat, body = isinstance(self.body, ChatRequest), self.body
        self._replies = [reply for arrival in self.arrivals for reply in arrival.replies]
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{body.request_id or uuid.uuid4().hex}",
            "object": ("chat.completion.chunk" if body.stream else "chat.completion") if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
        }
        self._has_prompt_fields = is_chat  # a completion has them in each choice

    @property
    def is_streamed(self) -> bool:
        """A prompt's logprobs go first, and may not be whole until its replies are."""
        return self.body.stream and self._replies[0].sampling.params.prompt_logprobs is None

    async def whole(self, deltas: Sequence[Delta]) -> str:
        return await self._written(deltas, lambda encode: encode(self._whole(deltas)))

    async def events(self, deltas: Sequence[Delta]) -> str:
        return await self._written(
            deltas, lambda encode: "".join(f"data: {encode(c)}\n\n" for c in self._chunks(deltas))
        )

    async def _written(self, deltas: Sequence[Delta], write: Callable[[Callable[[Json], str]], str]) -> str:
        """Off the event loop, if it would hold that up."""
        entries = 0
        for delta in deltas:
            sampling = self._replies[delta.place].sampling
            entries += (delta.tokens.stop - delta.tokens.start) * (1 + (sampling.params.logprobs or 0))
            if sampling.params.prompt_logprobs is not None:
                entries += sampling.prompt_length * (1 + sampling.params.prompt_logprobs)
        return write(to_json) if entries <= _MOST_ENTRIES_AT_ONCE else await asyncio.to_thread(write, to_json_in_pieces)

    def _whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self.choices[delta.place].write(delta) for delta in sorted(deltas, key=lambda delta: delta.place)]
        return {**self._head, "choices": choices, "usage": self._usage(), **self._prompt_fields(), **self._figures()}

    def _chunks(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        options = self.body.stream_options
        for delta in deltas:
            if (choice := self.choices[delta.place].write(delta)) is None:
                continue
            chunk = {**self._head, "choices": [choice], **self._prompt_fields()}
            if options.include_usage or options.continuous_usage_stats:
                chunk["usage"] = self._counts() if options.continuous_usage_stats else None
            self._finished += delta.is_last
            if self._finished < len(self.choices):
                yield chunk
                continue
            yield chunk | self._figures()
            if options.include_usage:
                yield {**self._head, "choices": [], "usage": self._usage(), **self._figures()}

    def _prompt_fields(self) -> Json:
        fields: Json = {}
        if self._has_prompt_fields:
            self._has_prompt_fields = False
            if self.body.return_token_ids:
                fields["prompt_token_ids"] = self._replies[0].request.prompt_token_ids
            if self._replies[0].request.prompt_logprobs is not None:
                fields["prompt_logprobs"] = prompt_logprobs(self._replies[0])
        return fields

    def _counts(self) -> Json:
        prompt = sum(reply.sampling.prompt_length for reply in self._replies[:: self.body.n])
        completion = sum(choice.tokens for choice in self.choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _usage(self) -> Json:
        stats = self._stats()
        drafted, accepted = (n.get("prediction", 0) for n in (stats.drafted_by_source, stats.accepted_by_source))
        cached = sum(reply.request.num_cached_tokens for reply in self._replies[:: self.body.n])
        details = {
            "reasoning_tokens": sum(reply.thought_tokens for reply in self._replies),
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        }
        return self._counts() | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": details,
        }

    def _stats(self) -> SpeculationStats:
        stats = SpeculationStats()
        for arrival in self.arrivals:
            stats.add(arrival.replies[0].request.speculation)
        return stats

    def _figures(self) -> Json:
        stats, notes = self._stats(), self._replies[0].request.schema_notes
        figures: Json = {"speculation": vars(stats) | {"mean_acceptance_length": stats.mean_acceptance_length}}
        dropped = [str(note) for note in notes if note.kind == "dropped"]
        return figures | ({"warnings": dropped} if dropped else {})
