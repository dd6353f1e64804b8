"""A real `surefoot serve` on a free loopback port, and the least client that will do."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from surefoot.errors import GenerationError


class ServerProcess:
    def __init__(self, arguments: Sequence[str], module: str = "surefoot") -> None:
        """Starts it. Entering the `with` block waits until it serves."""
        command = [sys.executable, "-m", module, "serve", *arguments, "--port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.log, self.port, self._has_settled = "", 0, threading.Event()
        self.headers = {"Content-Type": "application/json"}
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for line in self.process.stdout or ():
            self.log += line
            if address := re.search(r"serving at http://127.0.0.1:(\d+)", line):
                self.port = int(address[1])
                self._has_settled.set()
        self._has_settled.set()

    def __enter__(self) -> Self:
        self._has_settled.wait()
        if not self.port:
            raise GenerationError(f"the server did not start: {self.log}")
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.wait()

    def wait(self, seconds: float | None = None) -> int:
        """Its exit status. The log is then whole."""
        status = self.process.wait(seconds)
        self._listener.join()
        return status

    @contextlib.contextmanager
    def sending(self, path: str, body: Mapping[str, Any] | bytes | None = None) -> Iterator[http.client.HTTPConnection]:
        """Leaving the block hangs up."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)) as connection:
            data = json.dumps(body).encode() if isinstance(body, Mapping) else body
            connection.request("GET" if data is None else "POST", path, data, self.headers)
            yield connection

    def call(self, path: str, body: Mapping[str, Any] | bytes | None = None) -> tuple[int, str]:
        with self.sending(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self) -> dict[str, float]:
        """By name without the prefix, with any label but the model's after a slash."""
        samples = (s for family in text_string_to_metric_families(self.call("/metrics")[1]) for s in family.samples)
        return {
            "/".join([name.removeprefix("surefoot:"), *(v for k, v in labels.items() if k != "model_name")]): value
            for name, labels, value, *_ in samples
        }


def chunks_of(stream: str) -> list[Any]:
    *events, last = (event.removeprefix("data: ") for event in stream.split("\n\n") if event)
    if last != "[DONE]":
        raise GenerationError("the stream broke off")
    return [json.loads(event) for event in events]
