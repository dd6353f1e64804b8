"""Writes the JSON of a response, or of its chunks, around the choices."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot.engine.core.output_stream import Delta
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.server.choices import ChoiceWriter
from surefoot.engine.server.extra_fields import speculation_field, speculation_stats, warnings_field
from surefoot.engine.server.json_encoding import DONE_EVENT, data_event, json_pieces, object_pieces, to_json
from surefoot.engine.server.logprob_formats import PromptLogprobs
from surefoot.engine.server.protocol import ChatRequest, GenerationRequest, Json


class ResponseWriter:
    """Writes one chat or text completion. `seqs` has `n` sequences for each prompt, and `choices` a writer for each.

    `lowered_max_tokens` is the replies' length, if the limit on logprobs has set it. The text comes in pieces, each of
    which is made only when it is asked for.
    """

    end_of_stream = DONE_EVENT

    def __init__(
        self,
        body: GenerationRequest,
        model_name: str,
        seqs: Sequence[SequenceState],
        choices: Sequence[ChoiceWriter],
        lowered_max_tokens: int | None,
    ) -> None:
        self._body = body
        self._seqs = seqs
        self._choices = choices
        self._lowered_max_tokens = lowered_max_tokens
        self._num_finished = 0
        self._has_written_a_chunk = False
        params = seqs[0].sampling.params
        has_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        self._has_lazy_lists = has_logprobs or body.return_token_sources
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

    def write_whole(self, deltas: Sequence[Delta]) -> Iterator[str]:
        """The body of a response that is not streamed, from the one delta of each sequence."""
        return object_pieces(self._whole_fields(deltas))

    def write_events(self, deltas: Sequence[Delta]) -> Iterator[str]:
        """The server-sent events for these deltas. There may be none."""
        for chunk in self._chunks(deltas):
            if self._has_lazy_lists:
                yield "data: "
                yield from json_pieces(chunk | {"choices": iter(chunk["choices"])})
                yield "\n\n"
            else:
                yield data_event(to_json(chunk))

    def _whole_fields(self, deltas: Sequence[Delta]) -> Iterator[tuple[str, Any]]:
        in_order = sorted(deltas, key=lambda delta: delta.seq_idx)
        yield from self._common_fields.items()
        yield "choices", (self._choices[delta.seq_idx].write(delta) for delta in in_order)
        yield "usage", self._usage()  # which counts the tokens that the choices have written
        yield from self._take_prompt_fields().items()
        yield from self._final_fields().items()

    def _chunks(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        options = self._body.stream_options
        for delta in deltas:
            choice = self._choices[delta.seq_idx].write(delta)
            if choice is None:
                continue
            chunk = {**self._common_fields, "choices": [choice], **self._take_prompt_fields()}
            if not self._has_written_a_chunk:  # so that a client knows of them even if the stream breaks off
                self._has_written_a_chunk = True
                chunk |= self._warnings_field()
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
            fields["prompt_logprobs"] = PromptLogprobs(self._seqs[0]).in_vllm_shape()
        return fields

    def _final_fields(self) -> Json:
        return speculation_field(self._seqs) | self._warnings_field()

    def _warnings_field(self) -> Json:
        return warnings_field(self._seqs, self._lowered_max_tokens)

    def _token_counts(self) -> Json:
        prompt = sum(seq.sampling.prompt_length for seq in self._first_seq_of_each_prompt())
        completion = sum(choice.num_written_tokens for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _usage(self) -> Json:
        stats = speculation_stats(self._seqs)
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
