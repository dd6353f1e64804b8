"""Keeps a response's logprobs small until they are written, and bounds their number."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.outputs import Logprob
from surefoot.errors import OptionError

_MIN_LOGPROB = -9999.0  # stands for minus infinity, as it does at OpenAI
_ENTRY = struct.Struct("<Idi")


class Entry(NamedTuple):
    """One token's logprob at one position."""

    token: int
    logprob: float  # always finite
    rank: int


class PackedLogprobs:
    """Takes the place of an output's list of logprob tables, at 16 bytes an entry rather than about 250.

    The garbage collector has no objects to walk in it either, and its pauses stop every stream.
    """

    def __init__(self, tables: Iterable[dict[int, Logprob] | None]) -> None:
        self._rows: list[bytes] = []
        self.extend(tables)

    def __len__(self) -> int:
        return len(self._rows)

    def append(self, table: dict[int, Logprob] | None) -> None:
        entries = (table or {}).items()
        self._rows.append(b"".join([_ENTRY.pack(token, _finite(each.logprob), each.rank) for token, each in entries]))

    def extend(self, tables: Iterable[dict[int, Logprob] | None]) -> None:
        for table in tables:
            self.append(table)

    def rows(self, positions: slice = slice(None)) -> Iterator[list[Entry]]:
        """Yields each position's entries, the chosen token's first. The prompt's first token has none."""
        return (list(map(Entry._make, _ENTRY.iter_unpack(row))) for row in self._rows[positions])


def pack_logprobs(seqs: Iterable[SequenceState]) -> None:
    """Has the engine store these sequences' logprobs packed. They must not have been submitted yet."""
    for seq in seqs:
        if seq.output.logprobs is not None:
            seq.output.logprobs = cast(Any, PackedLogprobs(seq.output.logprobs))
        if seq.output.index == 0 and seq.request.prompt_logprobs is not None:
            seq.request.prompt_logprobs = cast(Any, PackedLogprobs(seq.request.prompt_logprobs))


def packed(tables: object) -> PackedLogprobs:
    """Gives the logprobs that `pack_logprobs` has replaced their true type."""
    assert isinstance(tables, PackedLogprobs)
    return tables


def limit_logprobs(seqs: Sequence[SequenceState], prompt_is_in_each_choice: bool, limit: int) -> int | None:
    """Refuses a response that could hold more than `limit` logprobs. Its sequences all have the same params.

    Replies with no `max_tokens` usually end long before the context does, so they are given the length that fits
    rather than refused. Returns that length, if it shortens any.
    """
    params = seqs[0].sampling.params
    num_for_prompts = 0
    if params.prompt_logprobs is not None:
        scored = seqs if prompt_is_in_each_choice else seqs[:1]
        num_for_prompts = sum(seq.sampling.prompt_length for seq in scored) * (1 + params.prompt_logprobs)
    per_token = 0 if params.logprobs is None else 1 + params.logprobs
    total = num_for_prompts + per_token * sum(seq.max_length - seq.sampling.prompt_length for seq in seqs)
    if total <= limit:
        return None
    if per_token and params.max_tokens is None:
        max_tokens = (limit - num_for_prompts) // (per_token * len(seqs))
        if max_tokens >= max(1, params.min_tokens):
            for seq in seqs:
                seq.max_length = min(seq.max_length, seq.sampling.prompt_length + max_tokens)
            return max_tokens
    raise OptionError(
        f"the response could hold {total} logprobs (replies x tokens x logprobs), above max_response_logprobs "
        f"({limit}); lower n, max_tokens or the number of logprobs, or raise that limit"
    )


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
