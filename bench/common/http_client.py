"""The benchmarks' HTTP client, and a parser of server-sent events.

The client often shares its cores with the server that it measures. So it is built on the standard library: httpx2
takes half as much CPU time again for each streamed chunk.
"""

import contextlib
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from surefoot.errors import GenerationError

Body = Mapping[str, Any] | bytes | None  # a POST of JSON, a POST of raw bytes, or a GET

_TIMEOUT_SECONDS = 900  # of silence, not of the whole request


class HttpClient:
    """Sends requests to one server, each on a connection of its own. Any number of threads may share a client."""

    def __init__(self, base_url: str, use_proxies: bool = True) -> None:
        self.base_url = base_url
        self.headers = {"Content-Type": "application/json"}
        # None means the proxies that the environment names.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(None if use_proxies else {}))

    def open(self, path: str, body: Body = None) -> http.client.HTTPResponse:
        """Returns the response, whatever its status, once its headers have arrived. The caller must close it."""
        request = urllib.request.Request(self.base_url + path, _encode(body))
        for name, value in self.headers.items():
            request.add_unredirected_header(name, value)  # an API key must not follow a redirect
        try:
            response = self._opener.open(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            response = error  # urllib raises a response that has an error status
        except urllib.error.URLError as error:
            raise (error.reason if isinstance(error.reason, OSError) else error) from None
        return response  # type: ignore[no-any-return]

    def call(self, path: str, body: Body = None) -> tuple[int, str]:
        """Returns the response's status and its whole text."""
        with self.open(path, body) as response:
            return response.status, response.read().decode()

    @contextlib.contextmanager
    def sending(self, path: str, body: Body = None) -> Iterator[http.client.HTTPConnection]:
        """Sends a request without waiting for the response, and hangs up when the block ends.

        The connection is plain HTTP, with no proxy.
        """
        url = urllib.parse.urlsplit(self.base_url)
        with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", url.path + path, _encode(body), self.headers)
            yield connection


def _encode(body: Body) -> bytes | None:
    return json.dumps(body).encode() if isinstance(body, Mapping) else body


def iter_chunks(lines: Iterable[bytes]) -> Iterator[Any]:
    """Yields the JSON value of each server-sent event as it arrives, leaving out OpenAI's final `[DONE]`."""
    for line in lines:
        if line.startswith(b"data:"):
            data = line.removeprefix(b"data:").strip()
            if data not in (b"", b"[DONE]"):
                yield json.loads(data)


def parse_stream(text: str) -> list[Any]:
    """Returns the chunks of a stream that has been read whole, and raises if the stream did not end properly."""
    if not text.endswith("data: [DONE]\n\n"):
        raise GenerationError("the stream broke off")
    return list(iter_chunks(text.encode().splitlines()))
