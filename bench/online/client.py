"""Streams one chat and notes when its text came. It does little else, as it may share the server's cores."""

import json
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from http.client import HTTPException
from typing import IO, Any

from surefoot.errors import GenerationError, OptionError, one_line

_SILENCE_SECONDS = 900
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")
# What a server that is down, or that answers with something else than the API, can lead to.
_FAULTS = (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError, GenerationError)


@dataclass
class Exchange:
    """Times are readings of `time.perf_counter`."""

    due: float  # when the request was to be sent
    first: float = 0.0
    last: float = 0.0
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Endpoint:
    def __init__(self, url: str, key: str | None = None) -> None:
        """`url` is what the `openai` client takes as its base. With no path it means /v1."""
        try:
            parts = urllib.parse.urlsplit(url)
            is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_web = False
        if not is_web or parts.username or parts.query or parts.fragment:
            raise OptionError("--url is not a server's base URL; give one like http://127.0.0.1:8000/v1")
        if key and not (key.isascii() and key.isprintable()):
            raise OptionError("the API key has characters that a header cannot hold; correct it")
        self.url, self._key = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1"), key

    def _open(self, path: str, body: Mapping[str, Any] | None = None) -> IO[bytes]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            response: IO[bytes] = urllib.request.urlopen(request, timeout=_SILENCE_SECONDS)
        except urllib.error.HTTPError as error:
            with error:
                raise GenerationError(f"{error.code}: {error.read(2000).decode(errors='replace')}") from None
        return response

    def first_model(self) -> str:
        try:
            with self._open("/models") as response:
                return str(json.load(response)["data"][0]["id"])
        except _FAULTS as error:
            raise OptionError(f"cannot list the models at {self.url} ({_cause(error)}); check --url") from None

    def chat(self, body: Mapping[str, Any], due: float | None = None) -> Exchange:
        exchange = Exchange(time.perf_counter() if due is None else due)
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        try:
            with self._open("/chat/completions", streamed) as response:
                for chunk in _chunks(response):
                    _take(exchange, chunk)
            if exchange.finish_reason is None:
                raise GenerationError("the stream ended before the reply did")
            if not exchange.output_tokens:
                raise GenerationError("the server gave no count of tokens; it must honour stream_options.include_usage")
        except _FAULTS as error:
            exchange.error = _cause(error)
        return exchange


def _cause(error: Exception) -> str:
    is_plain = isinstance(error, OSError | GenerationError)
    return one_line(error if is_plain else f"the answer is not in OpenAI's form: {error!r}", 300)


def _chunks(lines: Iterable[bytes]) -> Iterator[Any]:
    for line in lines:
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            yield json.loads(data)


def _take(exchange: Exchange, chunk: Any) -> None:
    if chunk.get("error"):
        raise GenerationError(json.dumps(chunk["error"]))
    if usage := chunk.get("usage"):
        exchange.prompt_tokens, exchange.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        exchange.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        exchange.text += delta.get("content") or ""
        exchange.finish_reason = choice.get("finish_reason") or exchange.finish_reason
        if choice.get("finish_reason") or any(map(delta.get, _TEXT_FIELDS)):
            exchange.last = time.perf_counter()
            exchange.first = exchange.first or exchange.last
