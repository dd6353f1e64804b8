"""Where replicas post their metrics. To ask them would be a request, which a full replica would keep waiting."""

import time
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest

_STALE_SECONDS = 10


class MetricsAggregator:
    """A Ray actor."""

    def __init__(self) -> None:
        self._posts: dict[str, tuple[float, list[Metric]]] = {}

    def post(self, replica: str, families: list[Metric]) -> None:
        now = time.monotonic()
        self._drop_stale(now)
        self._posts[replica] = now, families

    def page(self) -> bytes:
        self._drop_stale(time.monotonic())
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, (_, families) in self._posts.items():
            for family in families:
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [each._replace(labels={**each.labels, "replica": replica}) for each in family.samples]
        return merged.values()

    def _drop_stale(self, now: float) -> None:
        self._posts = {replica: post for replica, post in self._posts.items() if now - post[0] < _STALE_SECONDS}
