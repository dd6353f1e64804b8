"""Which requests would gain from sharing a replica, and so its compiled grammars and its prefix cache."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Iterator

_CONSTRAINTS = ("tools", "response_format", "structured_outputs")
_PREFIX_CHARACTERS = 256
_MOST_TOGETHER = 4


def affinity_key(body: bytes) -> str:
    """A digest of the request's constraint, or else of how its prompt starts. Empty if it has neither."""
    try:
        fields = json.loads(body)
        constraints = [value for name, value in fields.items() if value and name.startswith((*_CONSTRAINTS, "guided_"))]
        if prompt := fields.get("prompt") or (fields.get("messages") or [None])[0]:
            shared = json.dumps(constraints) if constraints else json.dumps(prompt)[:_PREFIX_CHARACTERS]
            return hashlib.sha256(shared.encode()).hexdigest()[:16]
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):  # the replica will say what is wrong
        pass
    return ""


class Affinity:
    """Ray's router keeps a session on one replica until that is full. Traffic that all has one schema would leave the
    others idle, so only a few open requests of a kind are marked as a session."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    @contextlib.contextmanager
    def session(self, body: bytes) -> Iterator[str]:
        """Empty for any replica."""
        kind = affinity_key(body)
        self._open[kind] += 1
        try:
            yield kind if self._open[kind] <= _MOST_TOGETHER else ""
        finally:
            self._open -= Counter([kind])
