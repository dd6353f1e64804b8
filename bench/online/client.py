"""Streams chat completions, and records when their tokens arrive.

The client does little else for each chunk, as it may share its cores with the server.
"""

import json
import time
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any

from surefoot.bench.common.http_client import HttpClient, iter_chunks
from surefoot.errors import GenerationError, OptionError, one_line

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")
_MAX_ERROR_BODY_BYTES = 2000
# What can be raised when a server is down, or when its responses are not in the API's form.
_SERVER_ERRORS = (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError, GenerationError)


@dataclass
class TimedResponse:
    """What came back for one request. The times are readings of `time.perf_counter`."""

    start_time: float  # when the request was due to be sent
    first_token_time: float = 0.0
    last_token_time: float = 0.0
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    @property
    def decode_seconds(self) -> float:
        return self.last_token_time - self.first_token_time

    def add_chunk(self, chunk: Any) -> None:
        """Records a chunk of the stream that has just arrived."""
        if chunk.get("error"):
            raise GenerationError(json.dumps(chunk["error"]))
        if usage := chunk.get("usage"):
            self.prompt_tokens = int(usage["prompt_tokens"])
            self.output_tokens = int(usage["completion_tokens"])
            self.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            self.text += delta.get("content") or ""
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if choice.get("finish_reason") or any(map(delta.get, _TEXT_FIELDS)):
                self.last_token_time = time.perf_counter()
                self.first_token_time = self.first_token_time or self.last_token_time


class ChatClient(HttpClient):
    """A client of OpenAI's chat API. `url` is what the `openai` package takes as its base; with no path it gets /v1."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        if not _is_base_url(url):
            raise OptionError("--url is not a server's base URL; give one like http://127.0.0.1:8000/v1")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise OptionError("the API key has characters that a header cannot hold; correct it")
        has_path = urllib.parse.urlsplit(url).path.strip("/")
        super().__init__(url.rstrip("/") + ("" if has_path else "/v1"))
        if api_key:
            self.headers["Authorization"] = f"Bearer {api_key}"

    def first_model(self) -> str:
        try:
            with self.open("/models") as response:
                _raise_for_status(response)
                return str(json.load(response)["data"][0]["id"])
        except _SERVER_ERRORS as error:
            raise OptionError(f"cannot list the models at {self.base_url} ({_describe(error)}); check --url") from None

    def chat(self, body: Mapping[str, Any], start_time: float | None = None) -> TimedResponse:
        """Streams one chat completion, timed from `start_time` or else from this call. A failure sets `error`."""
        timed = TimedResponse(time.perf_counter() if start_time is None else start_time)
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        try:
            with self.open("/chat/completions", body) as response:
                _raise_for_status(response)
                for chunk in iter_chunks(response):
                    timed.add_chunk(chunk)
            if timed.finish_reason is None:
                raise GenerationError("the stream ended before the reply did")
            if not timed.output_tokens:
                raise GenerationError("the server gave no count of tokens; it must honour stream_options.include_usage")
        except _SERVER_ERRORS as error:
            timed.error = _describe(error)
        return timed


def _is_base_url(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        is_http = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_http and not (parts.username or parts.query or parts.fragment)


def _raise_for_status(response: HTTPResponse) -> None:
    if not 200 <= response.status < 300:
        raise GenerationError(f"{response.status}: {response.read(_MAX_ERROR_BODY_BYTES).decode(errors='replace')}")


def _describe(error: Exception) -> str:
    if isinstance(error, OSError | GenerationError):
        return one_line(error)
    return one_line(f"the response is not in OpenAI's form: {error!r}")
