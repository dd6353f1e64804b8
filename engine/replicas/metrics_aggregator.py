"""Merges the replicas' metrics into one Prometheus page."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import Metric, generate_latest

_STALE_SECONDS = 10  # a replica that has not reported for this long is taken to be gone


class _Report(NamedTuple):
    time: float
    families: list[Metric]


class MetricsAggregator:
    """A Ray actor that keeps each replica's latest metrics.

    Replicas push them, as a call to fetch them would be a request, which a full replica would keep waiting.
    """

    def __init__(self) -> None:
        self._reports: dict[str, _Report] = {}

    def report(self, replica_id: str, families: list[Metric]) -> None:
        self._drop_stale()
        self._reports[replica_id] = _Report(time.monotonic(), families)

    def render(self) -> bytes:
        """The body of /metrics."""
        self._drop_stale()
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        """Every replica's samples, labelled with the replica. prometheus_client calls this."""
        merged: dict[str, Metric] = {}
        for replica_id, report in self._reports.items():
            for family in report.families:
                if family.name not in merged:
                    merged[family.name] = Metric(family.name, family.documentation, family.type)
                merged[family.name].samples += [
                    sample._replace(labels={**sample.labels, "replica": replica_id}) for sample in family.samples
                ]
        return merged.values()

    def _drop_stale(self) -> None:
        cutoff = time.monotonic() - _STALE_SECONDS
        self._reports = {replica_id: report for replica_id, report in self._reports.items() if report.time > cutoff}
