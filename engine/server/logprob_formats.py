"""Logprobs in the shapes that OpenAI and vLLM give them. Each is made a position at a time, as it is written."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.server.json_encoding import LazyList, SharedItems
from surefoot.engine.server.logprobs import Entry, PackedLogprobs, packed
from surefoot.engine.server.protocol import Json

_by_rank = attrgetter("rank")


def chat_logprobs(seq: SequenceState, positions: slice) -> Json:
    """The `logprobs` of a chat choice, for these positions of its reply."""
    token_bytes = seq.text.vocabulary.token_bytes
    num_top = seq.sampling.params.logprobs

    def describe(entry: Entry) -> Json:
        raw = token_bytes[entry.token]
        return {"token": _text(raw), "logprob": entry.logprob, "bytes": list(raw)}

    def with_top(row: list[Entry]) -> Json:
        return {**describe(row[0]), "top_logprobs": [describe(each) for each in sorted(row, key=_by_rank)[:num_top]]}

    return {"content": LazyList(map(with_top, packed(seq.output.logprobs).rows(positions)))}


class PromptLogprobs:
    """One prompt's logprobs. Every choice of the prompt repeats them, so their text is made once."""

    def __init__(self, seq: SequenceState) -> None:
        self._request = seq.request
        self._token_bytes = seq.text.vocabulary.token_bytes

    def in_vllm_shape(self) -> LazyList:
        return LazyList(self._tables)

    @cached_property
    def legacy_columns(self) -> dict[str, SharedItems]:
        columns = _legacy_columns(
            packed(self._request.prompt_logprobs), slice(None), self._request.prompt_token_ids, self._token_bytes
        )
        return {name: SharedItems(items) for name, items in columns.items()}

    @cached_property
    def _tables(self) -> SharedItems:
        token_bytes = self._token_bytes

        def table(row: list[Entry]) -> Json:
            return {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": _text(token_bytes[token])}
                for token, logprob, rank in row
            }

        return SharedItems(table(row) or None for row in packed(self._request.prompt_logprobs).rows())


class LegacyLogprobs:
    """Writes the `logprobs` of one text completion's deltas in OpenAI's legacy form, with a list for each field."""

    def __init__(self, seq: SequenceState) -> None:
        self._seq = seq
        self._token_bytes = seq.text.vocabulary.token_bytes
        self._text_offset = 0
        self._decoder = utf8_decoder()

    def write(self, positions: slice, echoed: PromptLogprobs | None) -> Json:
        """The logprobs of these positions of the reply, after those of the prompt if it is `echoed`."""
        output = self._seq.output
        token_ids = output.token_ids[positions]
        columns = _legacy_columns(packed(output.logprobs), positions, token_ids, self._token_bytes)
        if echoed is None:
            fields = {name: LazyList(items) for name, items in columns.items()}
        else:
            fields = {name: LazyList(echoed.legacy_columns[name], items) for name, items in columns.items()}
            token_ids = self._seq.request.prompt_token_ids + token_ids
        return {**fields, "text_offset": LazyList(self._offsets(token_ids))}

    def _offsets(self, token_ids: Iterable[int]) -> Iterator[int]:
        for token in token_ids:
            yield self._text_offset
            self._text_offset += len(self._decoder.decode(self._token_bytes[token]))


def _legacy_columns(
    logprobs: PackedLogprobs, positions: slice, token_ids: Sequence[int], token_bytes: Sequence[bytes]
) -> dict[str, Iterator[Any]]:
    return {
        "tokens": (_text(token_bytes[token]) for token in token_ids),
        "token_logprobs": (row[0].logprob if row else None for row in logprobs.rows(positions)),
        "top_logprobs": (_by_text(row, token_bytes) or None for row in logprobs.rows(positions)),
    }


def _by_text(row: list[Entry], token_bytes: Sequence[bytes]) -> dict[str, float]:
    # Tokens that are parts of characters decode to the same text. The likeliest is kept.
    table: dict[str, float] = {}
    for entry in sorted(row, key=_by_rank):
        table.setdefault(_text(token_bytes[entry.token]), entry.logprob)
    return table


def _text(token_bytes: bytes) -> str:
    return token_bytes.decode(errors="replace")


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")
