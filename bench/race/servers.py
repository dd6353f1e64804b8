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
from surefoot.bench.race.scenarios import DRAFT_MODEL_QUANT, DRAFT_MODEL_SIZE, DRAFT_MODEL_TYPE, Scenario, model_name
from surefoot.errors import GenerationError, OptionError
from surefoot.kernels.cpu.bindings import AVX512_BF16

# The names of Surefoot's servers. Any other name is llama.cpp with some weight type and flags.
SUREFOOT = "Surefoot"
SUREFOOT_BF16 = f"Surefoot, {AVX512_BF16}"
SUREFOOT_NO_DRAFT_MODEL = "Surefoot, no draft model"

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


def surefoot_model(scenario: Scenario, llama_cpp: LlamaCpp) -> str:
    """The model that Surefoot serves: llama.cpp's own file if it is quantized, and otherwise the original."""
    if scenario.quant:
        return llama_cpp.gguf_file(scenario.model_size, scenario.quant)
    return model_name(scenario.model_size)


def server_commands(
    scenario: Scenario, llama_cpp: LlamaCpp, surefoot: Sequence[str], has_bf16: bool
) -> dict[str, list[str]]:
    """Returns each server's command line without its port, by name. `surefoot` is how to run the `surefoot` command."""
    commands = _surefoot_commands(scenario, llama_cpp, surefoot, has_bf16)
    return commands | _llama_cpp_commands(scenario, llama_cpp, has_bf16)


def _surefoot_commands(
    scenario: Scenario, llama_cpp: LlamaCpp, surefoot: Sequence[str], has_bf16: bool
) -> dict[str, list[str]]:
    serve = [*surefoot, "serve", surefoot_model(scenario, llama_cpp), "--num-threads", str(torch.get_num_threads())]
    if scenario.speculation != "draft_model":
        command = [*serve, "--speculative-config", scenario.speculation]
    elif scenario.quant:  # as for llama.cpp, the draft model counts only where it helps
        config = json.dumps({"model": llama_cpp.gguf_file(DRAFT_MODEL_SIZE, DRAFT_MODEL_QUANT)})
        return {
            SUREFOOT: [*serve, "--speculative-config", config],
            SUREFOOT_NO_DRAFT_MODEL: [*serve, "--speculative-config", "auto"],
        }
    else:
        command = [*serve, "--speculative-config", json.dumps({"model": model_name(DRAFT_MODEL_SIZE)})]
    if scenario.is_int8:
        return {SUREFOOT: [*command, "--quantization", "int8"]}
    if has_bf16 and not scenario.quant:
        return {SUREFOOT: command, SUREFOOT_BF16: [*command, "--kernels", AVX512_BF16]}
    return {SUREFOOT: command}


def _llama_cpp_commands(scenario: Scenario, llama_cpp: LlamaCpp, has_bf16: bool) -> dict[str, list[str]]:
    command = llama_cpp_command(llama_cpp.program, scenario.concurrency, _CONTEXT_PER_CLIENT)
    if scenario.quant:
        weight_types = [scenario.quant]
    elif scenario.is_int8:
        weight_types = ["Q8_0"]
    elif has_bf16:  # which 16-bit type is faster in llama.cpp depends on the processor and on the model
        weight_types = ["F16", "BF16"]
    else:
        weight_types = ["F16"]
    commands = {}
    for weight_type in weight_types:
        for flags in scenario.llama_cpp_flags:
            models = ["--model", llama_cpp.gguf_file(scenario.model_size, weight_type)]
            if DRAFT_MODEL_TYPE in flags:
                models = ["--model-draft", llama_cpp.gguf_file(DRAFT_MODEL_SIZE, DRAFT_MODEL_QUANT), *models]
            commands[f"{weight_type} {flags}".strip()] = [*command, *models, *flags.split()]
    return commands


def llama_cpp_command(program: Path, num_clients: int, context_per_client: int) -> list[str]:
    """The start of a command line for llama.cpp's server, with as many threads as Surefoot has."""
    command = [str(program), "--host", "127.0.0.1", "--threads", str(torch.get_num_threads())]
    command += ["--parallel", str(num_clients), "--ctx-size", str(context_per_client * num_clients)]
    if num_clients == 1:  # no earlier prompt comes back, so saving each one's KV would only cost it time and memory
        command += ["--cache-ram", "0"]
    return command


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
