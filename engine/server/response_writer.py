"""Writes the JSON of a response, or of its chunks, around the choices."""

import asyncio
import time
import uuid
from collections.abc import Iterator, Sequence

from surefoot.engine.core.output_stream import Delta
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.outputs import SpeculationStats
from surefoot.engine.server.choices import ChoiceWriter, prompt_logprobs
from surefoot.engine.server.json_encoding import data_event, to_json, to_json_in_pieces
from surefoot.engine.server.protocol import ChatRequest, GenerationRequest, Json

_MAX_ENTRIES_ON_EVENT_LOOP = 4000  # tokens and logprobs; this many take about 30 ms to write


class ResponseWriter:
    """Writes one chat or text completion. `seqs` has `n` sequences for each prompt, and `choices` a writer for each."""

    def __init__(
        self, body: GenerationRequest, model_name: str, seqs: Sequence[SequenceState], choices: Sequence[ChoiceWriter]
    ) -> None:
        self._body = body
        self._seqs = seqs
        self._choices = choices
        self._num_finished = 0
        is_chat = isinstance(body, ChatRequest)
        self._owes_prompt_fields = is_chat  # a text completion has them in each choice
        if is_chat:
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            id_prefix = "cmpl"
            object_type = "text_completion"
        self._common_fields = {
            "id": f"{id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": model_name,
        }

    async def write_whole(self, deltas: Sequence[Delta]) -> str:
        """The body of a response that is not streamed, from the one delta of each sequence."""
        if self._would_block(deltas):
            return await asyncio.to_thread(lambda: to_json_in_pieces(self._whole(deltas)))
        return to_json(self._whole(deltas))

    async def write_events(self, deltas: Sequence[Delta]) -> str:
        """The server-sent events for these deltas. There may be none."""
        chunks = self._chunks(deltas)  # lazy, so the work is done wherever it is consumed
        if self._would_block(deltas):
            return await asyncio.to_thread(lambda: "".join(data_event(to_json_in_pieces(chunk)) for chunk in chunks))
        return "".join(data_event(to_json(chunk)) for chunk in chunks)

    def _would_block(self, deltas: Sequence[Delta]) -> bool:
        """Whether writing the deltas would hold up the event loop for too long."""
        num_entries = 0
        for delta in deltas:
            sampling = self._seqs[delta.seq_idx].sampling
            num_tokens = delta.tokens.stop - delta.tokens.start
            num_entries += num_tokens * (1 + (sampling.params.logprobs or 0))
            if sampling.params.prompt_logprobs is not None:
                num_entries += sampling.prompt_length * (1 + sampling.params.prompt_logprobs)
        return num_entries > _MAX_ENTRIES_ON_EVENT_LOOP

    def _whole(self, deltas: Sequence[Delta]) -> Json:
        in_order = sorted(deltas, key=lambda delta: delta.seq_idx)
        return {
            **self._common_fields,
            "choices": [self._choices[delta.seq_idx].write(delta) for delta in in_order],
            "usage": self._usage(),
            **self._take_prompt_fields(),
            **self._final_fields(),
        }

    def _chunks(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        options = self._body.stream_options
        for delta in deltas:
            choice = self._choices[delta.seq_idx].write(delta)
            if choice is None:
                continue
            chunk = {**self._common_fields, "choices": [choice], **self._take_prompt_fields()}
            if options.continuous_usage_stats:
                chunk["usage"] = self._token_counts()
            elif options.include_usage:
                chunk["usage"] = None
            if delta.is_last:
                self._num_finished += 1
            if self._num_finished < len(self._choices):
                yield chunk
                continue
            yield chunk | self._final_fields()
            if options.include_usage:
                yield {**self._common_fields, "choices": [], "usage": self._usage(), **self._final_fields()}

    def _take_prompt_fields(self) -> Json:
        """The prompt's token ids and logprobs, if they were asked for. Only the first call returns any."""
        if not self._owes_prompt_fields:
            return {}
        self._owes_prompt_fields = False
        request = self._seqs[0].request
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = request.prompt_token_ids
        if request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(request)
        return fields

    def _final_fields(self) -> Json:
        """Surefoot's own fields: the speculation statistics, and any rules of the schema that were dropped."""
        stats = self._speculation_stats()
        fields: Json = {"speculation": vars(stats) | {"mean_acceptance_length": stats.mean_acceptance_length}}
        dropped = [str(note) for note in self._seqs[0].request.schema_notes if note.kind == "dropped"]
        if dropped:
            fields["warnings"] = dropped
        return fields

    def _token_counts(self) -> Json:
        prompt = sum(seq.sampling.prompt_length for seq in self._first_seq_of_each_prompt())
        completion = sum(choice.num_written_tokens for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _usage(self) -> Json:
        stats = self._speculation_stats()
        predicted = stats.drafted_by_source.get("prediction", 0)
        accepted = stats.accepted_by_source.get("prediction", 0)
        cached = sum(seq.request.num_cached_tokens for seq in self._first_seq_of_each_prompt())
        return {
            **self._token_counts(),
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(seq.text.num_reasoning_tokens for seq in self._seqs),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": predicted - accepted,
            },
        }

    def _first_seq_of_each_prompt(self) -> Sequence[SequenceState]:
        return self._seqs[:: self._body.n]

    def _speculation_stats(self) -> SpeculationStats:
        stats = SpeculationStats()
        for seq in self._seqs:
            if seq.output.index == 0:  # the sequences of one engine request share their statistics
                stats.add(seq.request.speculation)
        return stats
