"""Runs an extraction on a server, many texts at once."""

import asyncio
import contextlib
import json
import logging
import random
import time
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx2

from surefoot.engine.extract.extractor import Extraction, Extractor, failed
from surefoot.engine.jobs.window import map_concurrently
from surefoot.engine.outputs import FieldReport
from surefoot.errors import GenerationError, OptionError, PromptError, one_line

_CONNECT_SECONDS = 10
_REPLY_SECONDS = 3600
_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 8
_BUSY_PAUSE_SECONDS = 0.5
_MAX_RETRY_AFTER_SECONDS = 60
_BUSY = 429
_PASSING_STATUSES = (408, 500, 502, 503, 504)
# Any other refusal would be the same for every text.
_STATUSES_FOR_ONE_TEXT = (413, 422)
_CODES_FOR_ONE_TEXT = ("context_length_exceeded", "constraint_refused")

logger = logging.getLogger("surefoot")


@dataclass
class RemoteModel:
    """A model on a server. `url` may end in /v1 or not."""

    url: str
    model: str
    api_key: str | None = field(repr=False)
    concurrency: int
    retry_seconds: float  # for how long a request is sent again while the server is down
    _has_been_busy: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        try:
            url = httpx2.URL(self.url)
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host or url.query or url.userinfo:
            raise OptionError("--url is not a server's base URL; give one like http://127.0.0.1:8000/v1")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise OptionError("the API key has characters that a header cannot hold; correct it")
        self.url = self.url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"

    async def extract(self, extractor: Extractor, texts: Iterable[object]) -> AsyncGenerator[Extraction[Any]]:
        """Yields a result for each text, in order. Raises if the server is at fault, so that no text is blamed."""
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key.strip()}"
        async with httpx2.AsyncClient(
            headers=headers,
            timeout=httpx2.Timeout(_REPLY_SECONDS, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=self.concurrency),
        ) as client:
            results = map_concurrently(partial(self._extract_one, client, extractor), texts, self.concurrency, True)
            async with contextlib.aclosing(results):
                async for result in results:
                    yield result

    async def _extract_one(
        self, client: httpx2.AsyncClient, extractor: Extractor, index: int, text: object
    ) -> Extraction[Any]:
        try:
            messages, params = extractor.request(text)
        except PromptError as error:
            return failed(index, error)
        body = {"model": self.model, "messages": messages, **params.model_dump(mode="json", exclude_unset=True)}
        response = await self._post(client, json.dumps(body))
        if not response.is_success:
            message, code = _error_in(response)
            if response.status_code in _STATUSES_FOR_ONE_TEXT or code in _CODES_FOR_ONE_TEXT:
                return failed(index, GenerationError(message))
            if response.status_code == httpx2.codes.UNAUTHORIZED:
                message = "the API key is missing or wrong; give it with --api-key or SUREFOOT_API_KEY"
            raise OptionError(f"the server at {self.url} refused the job ({response.status_code}): {message}")
        try:
            [choice] = response.json()["choices"]
            cut_short = choice["finish_reason"] == "length"
            reports = (choice.get("fields") or {}) if cut_short else choice["fields"]
            fields = {pointer: _field_report(report) for pointer, report in reports.items()}
            reply = choice["message"]["content"] or ""
        except (ValueError, LookupError, TypeError, AttributeError):
            raise OptionError(
                f"the server at {self.url} did not answer with a reply and its fields; point --url at `surefoot serve`"
            ) from None
        return extractor.from_reply(index, reply, fields, cut_short)

    async def _post(self, client: httpx2.AsyncClient, content: str) -> httpx2.Response:
        """Sends a request until it is answered. Only a server that is down, not a busy one, has a time limit."""
        pause = _FIRST_PAUSE_SECONDS
        down_since = None
        while True:
            retry_after = 0.0
            trouble: str | None
            try:
                response = await client.post(f"{self.url}/chat/completions", content=content)
            except httpx2.RequestError as error:
                trouble = one_line(error)
            else:
                if response.status_code != _BUSY and response.status_code not in _PASSING_STATUSES:
                    return response
                retry_after = _retry_after(response)
                trouble = None if response.status_code == _BUSY else f"{response.status_code}: {_error_in(response)[0]}"
            if trouble is None:
                down_since = None
                pause = _BUSY_PAUSE_SECONDS  # it does not grow, as later rows would take every place in the queue
                self._warn_of_full_queue()
            else:
                down_since = down_since or time.monotonic()
                if time.monotonic() - down_since >= self.retry_seconds:
                    raise GenerationError(
                        f"the server at {self.url} is not answering ({trouble}); check it, and run the job again"
                    )
            await asyncio.sleep(retry_after + pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _warn_of_full_queue(self) -> None:
        if not self._has_been_busy:
            logger.warning("the server is busy, so the job waits for it; a lower --concurrency may suit it")
        self._has_been_busy = True


def _field_report(report: dict[str, Any]) -> FieldReport:
    span = report.get("span")
    return FieldReport(
        confidence=report["confidence"],
        overridden=report.get("overridden", False),
        span=None if span is None else (span[0], span[1]),
        doubtful=report.get("doubtful", False),
    )


def _error_in(response: httpx2.Response) -> tuple[str, str | None]:
    """The message and the code of OpenAI's error object. A proxy's page has only its status."""
    try:
        error = response.json()["error"]
        return one_line(str(error["message"]), limit=2000), error.get("code")
    except (ValueError, LookupError, TypeError):
        return response.reason_phrase, None


def _retry_after(response: httpx2.Response) -> float:
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds), _MAX_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0
