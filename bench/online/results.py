"""The results of `surefoot bench --url`.

These classes are its JSON, field for field, so see FORMAT_VERSION before changing a field. docs/bench.md defines each
figure.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LatencyPercentiles:
    median: float
    p90: float
    p99: float
    mean: float


@dataclass(frozen=True)
class GradedResponse:
    """The result of one request."""

    id: str
    category: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    finish_reason: str | None
    seconds_to_first_token: float | None
    seconds_per_token: float | None
    valid: bool | None  # the reply fits the schema; None without a schema that jsonschema can apply
    right: bool | None  # the reply is valid and is the row's answer; None if the row has no answer
    good: bool  # the request counts towards goodput
    error: str | None


@dataclass(frozen=True)
class LoadResult:
    """What the server did at one load level."""

    concurrency: int | None
    request_rate: float | None
    seconds: float
    requests_per_second: float
    tokens_per_second: float
    decode_tokens_per_second: float | None
    seconds_to_first_token: LatencyPercentiles | None
    seconds_per_token: LatencyPercentiles | None
    goodput: float | None  # good requests a second; None without a latency limit
    valid_share: float | None
    right_share: float | None
    failed: int
    requests: list[GradedResponse]
