"""Starts the servers that take part in an event."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from surefoot.bench.online.client import Endpoint
from surefoot.bench.race.scenarios import Event, model_name
from surefoot.errors import GenerationError, OptionError
from surefoot.kernels.cpu.bindings import AVX512_BF16

OURS, OURS_PAIRED = "Surefoot", f"Surefoot, {AVX512_BF16}"
_CONTEXT = 2048  # for each client


class Rival(NamedTuple):
    program: Path
    weights: Path  # a folder

    def file(self, size: str, kind: str) -> str:
        path = self.weights / f"{size}{'' if kind == 'F16' else f'-{kind}'}.gguf"
        if not path.is_file():
            raise OptionError(f"{str(path)!r} is missing; convert {model_name(size)} to {kind}")
        return str(path)


def commands(event: Event, rival: Rival, surefoot: Sequence[str], has_bf16: bool) -> dict[str, list[str]]:
    """By entrant, all but the port. `surefoot` is how to run that command."""
    threads = str(torch.get_num_threads())
    drafts = json.dumps({"model": model_name("135M")}) if event.speculation == "135M" else event.speculation
    ours = [*surefoot, "serve", model_name(event.size), "--speculative-config", drafts, "--num-threads", threads]
    entrants = {OURS: ours + ["--quantization", "int8"] * event.is_int8}
    if has_bf16 and not event.is_int8:
        entrants[OURS_PAIRED] = [*ours, "--kernels", AVX512_BF16]
    shared = [str(rival.program), "--host", "127.0.0.1", "--threads", threads, "--parallel", str(event.clients)]
    shared += ["--ctx-size", str(_CONTEXT * event.clients)]
    if event.speculation == "135M":
        shared += ["--model-draft", rival.file("135M", "Q8_0")]
    # Which 16-bit type is llama.cpp's faster one depends on the processor and on the model.
    for kind in ["Q8_0"] if event.is_int8 else ["F16"] + ["BF16"] * has_bf16:
        for flags in event.rival_flags:
            entrants[f"{kind} {flags}".strip()] = [*shared, "--model", rival.file(event.size, kind), *flags.split()]
    return entrants


@contextlib.contextmanager
def serving(command: Sequence[str]) -> Iterator[Endpoint]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = Endpoint(f"http://127.0.0.1:{port}")
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_up(endpoint):
                if process.poll() is not None:
                    log.seek(0)
                    raise GenerationError(f"{command[0]} did not start, status {process.poll()}: {log.read()[-1000:]}")
                time.sleep(0.2)
            yield endpoint
        finally:
            process.kill()


def _is_up(endpoint: Endpoint) -> bool:
    with contextlib.suppress(OptionError):
        return bool(endpoint.first_model())
    return False
