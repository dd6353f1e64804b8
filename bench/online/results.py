"""What a server did under one load. These classes are the JSON, field for field, as results.py's are."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jsonschema
import referencing

from surefoot.bench.online.client import Exchange
from surefoot.bench.online.load import Load
from surefoot.workloads import Row


class Limits(NamedTuple):
    """What a reply must keep to, to count as good."""

    first_token_seconds: float | None = None
    token_seconds: float | None = None


@dataclass(frozen=True)
class Percentiles:
    median: float
    p90: float
    p99: float
    mean: float


@dataclass(frozen=True)
class Reply:
    id: str
    category: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    finish_reason: str | None
    seconds_to_first_token: float | None
    seconds_per_token: float | None
    valid: bool | None  # None without a schema that jsonschema can apply
    right: bool | None  # None without an answer
    good: bool
    error: str | None


@dataclass(frozen=True)
class LoadResult:
    concurrency: int | None
    request_rate: float | None
    seconds: float
    requests_per_second: float
    tokens_per_second: float
    decode_tokens_per_second: float | None
    seconds_to_first_token: Percentiles | None
    seconds_per_token: Percentiles | None
    goodput: float | None  # good replies a second
    valid_share: float | None
    right_share: float | None
    failed: int
    requests: list[Reply]


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def grade(row: Row, text: str) -> tuple[bool | None, bool | None]:
    """Whether the reply is valid, and whether it is right."""
    if row.schema is None:
        return None, None
    has_answer = row.expected is not None or row.accepted is not None
    try:
        value = json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False, False if has_answer else None
    try:
        kind = jsonschema.validators.validator_for(row.schema, jsonschema.Draft202012Validator)
        # With a registry of its own it fetches nothing.
        is_valid = kind(row.schema, registry=referencing.Registry()).is_valid(value)
    except Exception:  # a faulty schema fails in many ways, and none is the reply's doing
        return None, None
    return is_valid, is_valid and _is_right(row, value) if has_answer else None


def _is_right(row: Row, value: Any) -> bool:
    if row.accepted is None:
        return bool(value == row.expected)
    return isinstance(value, dict) and all(value.get(key, "") in choices for key, choices in row.accepted.items())


def _reply(row: Row, exchange: Exchange, limits: Limits) -> Reply:
    ran, later_tokens = exchange.error is None, exchange.output_tokens - 1
    first = exchange.first - exchange.due if ran else None
    each = (exchange.last - exchange.first) / later_tokens if ran and later_tokens > 0 else None
    valid, right = grade(row, exchange.text if ran else "")
    is_timely = all((took or 0) <= (limit or math.inf) for took, limit in zip((first, each), limits, strict=True))
    counts = exchange.prompt_tokens, exchange.cached_tokens, exchange.output_tokens
    is_good = ran and is_timely and valid is not False
    return Reply(
        row.id, row.category, *counts, exchange.finish_reason, first, each, valid, right, is_good, exchange.error
    )


def _percentiles(values: Iterable[float | None]) -> Percentiles | None:
    if not (ordered := sorted(value for value in values if value is not None)):
        return None
    p90, p99 = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.9, 0.99))
    return Percentiles(statistics.median(ordered), p90, p99, statistics.fmean(ordered))


def _share(verdicts: Iterable[bool | None]) -> float | None:
    given = [verdict for verdict in verdicts if verdict is not None]
    return statistics.fmean(given) if given else None


def summarise(load: Load, done: Sequence[tuple[Row, Exchange]], seconds: float, limits: Limits) -> LoadResult:
    replies = [_reply(row, exchange, limits) for row, exchange in done]
    ran = [exchange for _, exchange in done if exchange.error is None]
    tokens, decoding = sum(each.output_tokens for each in ran), sum(each.last - each.first for each in ran)
    return LoadResult(
        *load,
        seconds=seconds,
        requests_per_second=len(ran) / seconds,
        tokens_per_second=tokens / seconds,
        decode_tokens_per_second=(tokens - len(ran)) / decoding if decoding and tokens > len(ran) else None,
        seconds_to_first_token=_percentiles(reply.seconds_to_first_token for reply in replies),
        seconds_per_token=_percentiles(reply.seconds_per_token for reply in replies),
        goodput=sum(reply.good for reply in replies) / seconds if any(limits) else None,
        valid_share=_share(reply.valid for reply in replies),
        right_share=_share(reply.right for reply in replies),
        failed=len(done) - len(ran),
        requests=replies,
    )
