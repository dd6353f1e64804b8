"""The result of `surefoot bench`. These classes are its JSON, field for field, which docs/bench.md describes.

Fields may be added. To rename one, remove one or change its meaning, raise FORMAT_VERSION.
"""

from dataclasses import dataclass
from typing import Any, Literal

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Spread:
    median: float
    p90: float
    mean: float


@dataclass(frozen=True)
class Share:
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Acceptance:
    target_passes: int
    drafted: int
    accepted: int
    mean_length: float
    by_position: list[Share]
    by_source: dict[str, Share]


@dataclass(frozen=True)
class Request:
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
    acceptance: Acceptance
    matches_off: bool | None
    error: str | None


@dataclass(frozen=True)
class Category:
    requests: int
    output_tokens: int
    speedup: float | None
    decode_speedup: float | None
    acceptance: Acceptance


@dataclass(frozen=True)
class Mismatch:
    id: str
    repeat: int
    reply: int
    position: int  # of the first token that differs
    off_text: str
    text: str


@dataclass(frozen=True)
class Check:
    """Of a config's replies against those of off."""

    promised: bool
    compared: int
    mismatches: list[Mismatch]

    @property
    def has_failed(self) -> bool:
        return self.promised and bool(self.mismatches)


@dataclass(frozen=True)
class ConfigResult:
    label: str
    speculative_config: str | dict[str, Any]
    output_tokens: int
    seconds: float
    slice_seconds: list[float]
    tokens_per_second: float
    speedup: float | None
    speedup_interval: tuple[float, float] | None
    decode_speedup: float | None
    seconds_to_first_token: Spread | None
    seconds_per_token: Spread | None
    acceptance: Acceptance
    by_category: dict[str, Category]
    check: Check | None
    failed: int
    requests: list[Request]


@dataclass(frozen=True)
class Recommendation:
    label: str
    speculative_config: str | dict[str, Any]
    reason: str


@dataclass(frozen=True)
class Run:
    concurrency: int
    order: Literal["alternating", "sequential"]
    recommendation: Recommendation
    configs: list[ConfigResult]


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    sha256: str


@dataclass(frozen=True)
class Report:
    format_version: int
    created: str
    complete: bool
    model: str
    machine: dict[str, Any]
    versions: dict[str, str]
    options: dict[str, Any]
    workloads: list[Workload]
    runs: list[Run]
