"""Builds the command lines of a scenario's servers, and starts the servers."""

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

from surefoot.bench.online.client import ChatClient
from surefoot.bench.race.scenarios import DRAFT_MODEL_SIZE, Scenario, model_name
from surefoot.errors import GenerationError, OptionError
from surefoot.kernels.cpu.bindings import AVX512_BF16

# The names of Surefoot's servers. Any other name is llama.cpp with some weight type and flags.
SUREFOOT = "Surefoot"
SUREFOOT_BF16 = f"Surefoot, {AVX512_BF16}"

_CONTEXT_PER_CLIENT = 2048
_POLL_SECONDS = 0.2
_LOG_TAIL_CHARS = 1000


class LlamaCpp(NamedTuple):
    """Where llama.cpp's server and its weights are."""

    program: Path
    gguf_folder: Path

    def gguf_file(self, size: str, weight_type: str) -> str:
        name = size if weight_type == "F16" else f"{size}-{weight_type}"
        path = self.gguf_folder / f"{name}.gguf"
        if not path.is_file():
            raise OptionError(f"{str(path)!r} is missing; convert {model_name(size)} to {weight_type}")
        return str(path)


def server_commands(
    scenario: Scenario, llama_cpp: LlamaCpp, surefoot: Sequence[str], has_bf16: bool
) -> dict[str, list[str]]:
    """Returns each server's command line without its port, by name. `surefoot` is how to run the `surefoot` command."""
    return _surefoot_commands(scenario, surefoot, has_bf16) | _llama_cpp_commands(scenario, llama_cpp, has_bf16)


def _surefoot_commands(scenario: Scenario, surefoot: Sequence[str], has_bf16: bool) -> dict[str, list[str]]:
    speculative_config: str = scenario.speculation
    if scenario.speculation == "draft_model":
        speculative_config = json.dumps({"model": model_name(DRAFT_MODEL_SIZE)})
    command = [*surefoot, "serve", model_name(scenario.model_size), "--speculative-config", speculative_config]
    command += ["--num-threads", str(torch.get_num_threads())]
    if scenario.is_int8:
        return {SUREFOOT: [*command, "--quantization", "int8"]}
    if has_bf16:
        return {SUREFOOT: command, SUREFOOT_BF16: [*command, "--kernels", AVX512_BF16]}
    return {SUREFOOT: command}


def _llama_cpp_commands(scenario: Scenario, llama_cpp: LlamaCpp, has_bf16: bool) -> dict[str, list[str]]:
    command = [str(llama_cpp.program), "--host", "127.0.0.1", "--threads", str(torch.get_num_threads())]
    command += ["--parallel", str(scenario.concurrency), "--ctx-size", str(_CONTEXT_PER_CLIENT * scenario.concurrency)]
    if scenario.speculation == "draft_model":
        command += ["--model-draft", llama_cpp.gguf_file(DRAFT_MODEL_SIZE, "Q8_0")]
    if scenario.is_int8:
        weight_types = ["Q8_0"]
    elif has_bf16:  # which 16-bit type is faster in llama.cpp depends on the processor and on the model
        weight_types = ["F16", "BF16"]
    else:
        weight_types = ["F16"]
    commands = {}
    for weight_type in weight_types:
        model = llama_cpp.gguf_file(scenario.model_size, weight_type)
        for flags in scenario.llama_cpp_flags:
            commands[f"{weight_type} {flags}".strip()] = [*command, "--model", model, *flags.split()]
    return commands


@contextlib.contextmanager
def start_server(command: Sequence[str]) -> Iterator[ChatClient]:
    """Starts a server on a free loopback port, yields a client once it answers, and kills it when the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = ChatClient(f"http://127.0.0.1:{port}")
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_up(client):
                status = process.poll()
                if status is not None:
                    log.seek(0)
                    log_tail = log.read()[-_LOG_TAIL_CHARS:]
                    raise GenerationError(f"{command[0]} did not start, status {status}: {log_tail}")
                time.sleep(_POLL_SECONDS)
            yield client
        finally:
            process.kill()


def _is_up(client: ChatClient) -> bool:
    try:
        return bool(client.first_model())
    except OptionError:
        return False
