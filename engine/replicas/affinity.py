"""Finds requests that would gain from sharing a replica, and so its compiled grammars and its prefix cache."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

_CONSTRAINT_FIELD_PREFIXES = ("tools", "response_format", "structured_outputs", "guided_", "output_format")
_FIELDS_WITH_FORMAT = ("text", "output_config")  # of the Responses and Messages APIs
_PROMPT_FIELDS = ("prompt", "instructions", "system", "input", "messages")  # the first that is given starts the prompt
_PROMPT_PREFIX_CHARACTERS = 256
_MAX_REQUESTS_PER_SESSION = 4


def affinity_key(body: bytes) -> str:
    """A digest of the request's constraint, or else of how its prompt starts. Empty if the body has no prompt."""
    try:
        fields = json.loads(body)
        prompt = _prompt_start(fields)
        if not prompt:
            return ""
        constraints = _constraints(fields)
        shared = json.dumps(constraints) if constraints else json.dumps(prompt)[:_PROMPT_PREFIX_CHARACTERS]
        return hashlib.sha256(shared.encode()).hexdigest()[:16]
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):  # the replica will say what is wrong
        return ""


def _prompt_start(fields: dict[str, Any]) -> Any:
    """The prompt, or the first message's content. It is the same in each turn of a conversation."""
    name = next((name for name in _PROMPT_FIELDS if fields.get(name)), None)
    if name is None:
        return None
    if name == "prompt" or isinstance(fields[name], str):
        return fields[name]
    first = fields[name][0]
    return first.get("content", first)


def _constraints(fields: dict[str, Any]) -> list[Any]:
    constraints = [value for name, value in fields.items() if value and name.startswith(_CONSTRAINT_FIELD_PREFIXES)]
    formats = [(fields.get(name) or {}).get("format") for name in _FIELDS_WITH_FORMAT]
    return constraints + [each for each in formats if each and each != {"type": "text"}]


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
