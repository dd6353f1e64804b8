"""The results of `surefoot bench MODEL`.

These classes are its JSON, field for field, so see FORMAT_VERSION before changing a field. docs/bench.md defines each
figure.
"""

from dataclasses import dataclass
from typing import Any, Literal

from surefoot.bench.common.files import WorkloadInfo
from surefoot.bench.offline.plan import ConfigValue


@dataclass(frozen=True)
class LatencyStats:
    median: float
    p90: float
    mean: float


@dataclass(frozen=True)
class DraftCounts:
    """Draft tokens that were proposed, and how many of them were accepted."""

    drafted: int
    accepted: int


@dataclass(frozen=True)
class AcceptanceStats:
    """Speculation statistics, summed over some requests."""

    target_passes: int
    drafted: int
    accepted: int
    mean_length: float  # tokens for each pass of the target
    by_position: list[DraftCounts]
    by_source: dict[str, DraftCounts]


@dataclass(frozen=True)
class RequestResult:
    id: str
    category: str
    repeat: int
    slice: int
    seed: int | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    finish_reasons: list[str | None]
    seconds_to_first_token: float | None
    decode_seconds: float | None
    seconds_per_token: float | None
    acceptance: AcceptanceStats
    matches_off: bool | None  # None if the two were not compared
    error: str | None


@dataclass(frozen=True)
class CategoryResult:
    """One config's figures for the requests of one category that succeeded."""

    requests: int
    output_tokens: int
    speedup: float | None
    decode_speedup: float | None
    acceptance: AcceptanceStats


@dataclass(frozen=True)
class Mismatch:
    """A reply that differs from the same request's reply under off."""

    id: str
    repeat: int
    reply: int  # its index among the request's n replies
    position: int  # of the first token that differs
    off_text: str
    text: str


@dataclass(frozen=True)
class ExactnessCheck:
    """The comparison of a config's replies with those under off."""

    promised: bool  # whether docs/exactness.md promises the same tokens with these options
    compared: int
    mismatches: list[Mismatch]


@dataclass(frozen=True)
class ConfigResult:
    """One config's figures at one concurrency."""

    label: str
    speculative_config: ConfigValue
    output_tokens: int
    seconds: float
    slice_seconds: list[float]
    tokens_per_second: float
    speedup: float | None
    speedup_interval: tuple[float, float] | None
    decode_speedup: float | None
    seconds_to_first_token: LatencyStats | None
    seconds_per_token: LatencyStats | None
    acceptance: AcceptanceStats
    by_category: dict[str, CategoryResult]
    check: ExactnessCheck | None  # None for off itself, and for sampling without a seed
    failed: int
    requests: list[RequestResult]

    @property
    def broke_exactness(self) -> bool:
        return self.check is not None and self.check.promised and bool(self.check.mismatches)


@dataclass(frozen=True)
class Recommendation:
    label: str
    speculative_config: ConfigValue
    reason: str


@dataclass(frozen=True)
class RunResult:
    """All configs' figures at one concurrency."""

    concurrency: int
    order: Literal["alternating", "sequential"]
    recommendation: Recommendation
    configs: list[ConfigResult]


@dataclass(frozen=True)
class Report:
    format_version: int
    created: str
    complete: bool
    model: str
    machine: dict[str, Any]
    versions: dict[str, str]
    options: dict[str, Any]
    workloads: list[WorkloadInfo]
    runs: list[RunResult]
