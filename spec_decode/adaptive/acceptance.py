"""Running estimates of how often each kind of draft is right."""

from collections.abc import Hashable

_PRIOR_WEIGHT = 4.0  # in trials
_MEMORY = 0.99  # what is left of earlier trials after each new one


class Acceptance:
    def __init__(self) -> None:
        self._records: dict[Hashable, tuple[float, float]] = {}  # hits and trials

    def chance(self, kind: Hashable, prior: float) -> float:
        hits, trials = self._records.get(kind, (0.0, 0.0))
        return (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, hit: float) -> None:
        hits, trials = self._records.get(kind, (0.0, 0.0))
        self._records[kind] = _MEMORY * hits + hit, _MEMORY * trials + 1
