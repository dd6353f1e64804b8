"""Keeps recent responses in memory, each with its conversation, for `previous_response_id`."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from surefoot.engine.server.config import ServerConfig
from surefoot.engine.server.errors import ApiError


class StoredResponse(NamedTuple):
    """Both parts are JSON text in ASCII, so a character takes one byte."""

    body: str
    input_items: str  # those of earlier turns too, so that a response outlives the ones that it followed

    @property
    def num_bytes(self) -> int:
        return len(self.body) + len(self.input_items)


class ResponseStore:
    """Drops the least recently used responses when it has too many, or too many bytes. Any thread may use it."""

    def __init__(self, config: ServerConfig) -> None:
        self._has_replicas = config.replicas is not None
        self._max_responses = 0 if self._has_replicas else config.max_stored_responses
        self._max_bytes = config.max_stored_bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._num_bytes = 0
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        return self._max_responses > 0

    def put(self, response_id: str, response: StoredResponse) -> None:
        """Keeps a new response, unless it is larger than the whole store."""
        if response.num_bytes > self._max_bytes:
            return
        with self._lock:
            self._responses[response_id] = response
            self._num_bytes += response.num_bytes
            while len(self._responses) > self._max_responses or self._num_bytes > self._max_bytes:
                _, oldest = self._responses.popitem(last=False)
                self._num_bytes -= oldest.num_bytes

    def get(self, response_id: str, param: str) -> StoredResponse:
        """`param` is the field that names the response, for the error if there is none."""
        with self._lock:
            self._check_present(response_id, param)
            self._responses.move_to_end(response_id)
            return self._responses[response_id]

    def delete(self, response_id: str, param: str) -> None:
        with self._lock:
            self._check_present(response_id, param)
            self._num_bytes -= self._responses.pop(response_id).num_bytes

    def _check_present(self, response_id: str, param: str) -> None:
        advice = "send the whole conversation in input"
        if not self.is_on:
            cause = "with --replicas" if self._has_replicas else "with max_stored_responses at 0"
            message = f"{param} needs stored responses, and none are kept {cause}; {advice}"
            raise ApiError(400, message, param, "unsupported_parameter")
        if response_id not in self._responses:
            message = (
                f"{param}: the response {response_id[:100]!r} is not stored, or has been dropped to stay within "
                f"max_stored_responses and max_stored_bytes; {advice}"
            )
            raise ApiError(404, message, param, "response_not_found")
