"""Finds requests that would gain from sharing a replica, and so its compiled grammars and its prefix cache."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Iterator

_CONSTRAINT_FIELD_PREFIXES = ("tools", "response_format", "structured_outputs", "guided_")
_PROMPT_PREFIX_CHARACTERS = 256
_MAX_REQUESTS_PER_SESSION = 4


def affinity_key(body: bytes) -> str:
    """A digest of the request's constraint, or else of how its prompt starts. Empty if the body has no prompt."""
    try:
        fields = json.loads(body)
        prompt = fields.get("prompt") or (fields.get("messages") or [None])[0]
        if not prompt:
            return ""
        constraints = [value for name, value in fields.items() if value and name.startswith(_CONSTRAINT_FIELD_PREFIXES)]
        shared = json.dumps(constraints) if constraints else json.dumps(prompt)[:_PROMPT_PREFIX_CHARACTERS]
        return hashlib.sha256(shared.encode()).hexdigest()[:16]
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):  # the replica will say what is wrong
        return ""


class Affinity:
    """Gives similar requests the same session id, which Ray's router keeps on one replica until that is full.

    Traffic that all has one schema would leave the other replicas idle, so only a few open requests share an id.
    """

    def __init__(self) -> None:
        self._num_open: Counter[str] = Counter()  # requests, by affinity key

    @contextlib.contextmanager
    def session(self, body: bytes) -> Iterator[str]:
        """Counts the request as open, and yields its session id. An empty id means any replica."""
        key = affinity_key(body)
        self._num_open[key] += 1
        try:
            yield key if self._num_open[key] <= _MAX_REQUESTS_PER_SESSION else ""
        finally:
            self._num_open[key] -= 1
            if self._num_open[key] == 0:
                del self._num_open[key]
