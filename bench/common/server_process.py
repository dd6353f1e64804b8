"""Runs `surefoot serve` in a child process, on a free loopback port."""

import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from surefoot.bench.common.http_client import HttpClient
from surefoot.errors import GenerationError


class ServerProcess(HttpClient):
    """Starts a server, and is a client of it. A `with` block waits until the server is up, and kills it on leaving."""

    def __init__(self, arguments: Sequence[str], module: str = "surefoot") -> None:
        super().__init__(base_url="", use_proxies=False)  # the server's log will give the address
        self.port = 0
        self.log = ""  # stdout and stderr so far
        command = [sys.executable, "-m", module, "serve", *arguments, "--port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._started_or_exited = threading.Event()
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()

    def _read_log(self) -> None:
        for line in self.process.stdout or ():
            self.log += line
            if address := re.search(r"serving at (http://127.0.0.1:(\d+))", line):
                self.base_url = address[1]
                self.port = int(address[2])
                self._started_or_exited.set()
        self._started_or_exited.set()

    def __enter__(self) -> Self:
        self._started_or_exited.wait()
        if not self.port:
            raise GenerationError(f"the server did not start: {self.log}")
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.wait()

    def wait(self, seconds: float | None = None) -> int:
        """Waits for the server to exit and for the rest of its log, and returns the exit status."""
        status = self.process.wait(seconds)
        self._log_reader.join()
        return status

    def metrics(self) -> dict[str, float]:
        """The Prometheus samples, under keys such as "request_success_total/abort".

        A key is the metric's name without "surefoot:", and then the value of each label other than the model's name.
        """
        status, text = self.call("/metrics")
        if status != 200:
            raise GenerationError(f"/metrics answered {status}: {text}")
        values = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                labels = [value for name, value in sample.labels.items() if name != "model_name"]
                values["/".join([sample.name.removeprefix("surefoot:"), *labels])] = sample.value
        return values
