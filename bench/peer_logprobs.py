"""A GGUF file's logprobs along given replies, from transformers in float32 and from llama.cpp."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from surefoot.bench.common.http_client import HttpClient
from surefoot.bench.race.servers import llama_cpp_command, start_server
from surefoot.engine.models.gguf.header import read_header
from surefoot.errors import GenerationError, ModelError, one_line

_TOP_TOKENS = 1000  # a whole vocabulary would be megabytes of JSON for each token
_CERTAIN_BIAS = 1000.0


class Reply(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]


class TopLogprobs(NamedTuple):
    token_ids: Tensor  # [tokens, top]
    logprobs: Tensor  # [tokens, top]


def dequantized_logprobs(path: Path, replies: list[Reply]) -> Tensor:
    """[tokens, vocab]: transformers' logprobs at every token of the replies. It takes 4 bytes of memory a weight."""
    check_transformers_reads_all(path)
    network = _load_dequantized(path)
    logprobs = []
    with torch.inference_mode():
        for reply in replies:
            input_ids = torch.tensor([reply.prompt_ids + reply.token_ids[:-1]])
            logits = network(input_ids, logits_to_keep=len(reply.token_ids), use_cache=False).logits
            logprobs.append(logits[0].log_softmax(1))
    return torch.cat(logprobs)


def _load_dequantized(path: Path) -> Any:
    """What `from_pretrained(gguf_file=...)` does, which itself needs `accelerate`. The `gguf` package dequantizes."""
    try:
        config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    except ValueError as error:
        raise ModelError(f"transformers cannot load {str(path)!r} ({one_line(error)}); use another model") from None
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    tensors = load_gguf_checkpoint(str(path), return_tensors=True, model_to_load=skeleton)["tensors"]
    network, loading = type(skeleton).from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    if loading["missing_keys"]:
        missing = min(loading["missing_keys"])
        raise ModelError(f"transformers finds no {missing!r} in {str(path)!r}; give a model that is in one file")
    return network


def check_transformers_reads_all(path: Path) -> None:
    """transformers drops a file's RoPE scaling without a word, and would then be the baseline of another model."""
    header = read_header(path)
    architecture = header.metadata.get("general.architecture", str, "")
    scaling = header.metadata.get(f"{architecture}.rope.scaling.type", str, "none")
    if scaling != "none" or any(name.startswith("rope_") for name in header.tensors):
        raise ModelError(f"transformers ignores the RoPE scaling of {str(path)!r}; use a model that has none")


def llama_cpp_logprobs(program: Path, path: Path, replies: list[Reply]) -> TopLogprobs:
    """llama.cpp's likeliest tokens at every token of the replies.

    Its server cannot be forced through a reply, so each token is a request. The server keeps the previous request's KV,
    and so computes one token, as it does in decoding.
    """
    context = max(len(reply.prompt_ids) + len(reply.token_ids) for reply in replies) + 1
    with start_server([*llama_cpp_command(program, 1, context), "--model", str(path)]) as chat_client:
        client = HttpClient(chat_client.base_url.removesuffix("/v1"), use_proxies=False)
        # The logprobs come before any bias. They are left out if the sampled token ends inside a character.
        letter = _post(client, "/tokenize", {"content": "a"})["tokens"][-1]
        fields = {"n_predict": 1, "n_probs": _TOP_TOKENS, "temperature": 0, "logit_bias": [[letter, _CERTAIN_BIAS]]}
        token_ids = []
        logprobs = []
        for reply in replies:
            for length in range(len(reply.token_ids)):
                response = _post(
                    client, "/completion", {**fields, "prompt": reply.prompt_ids + reply.token_ids[:length]}
                )
                top = response["completion_probabilities"][0]["top_logprobs"]
                token_ids.append([entry["id"] for entry in top])
                logprobs.append([entry["logprob"] for entry in top])
    # A probability that underflows comes as the lowest float, which would outweigh all else.
    lowest = torch.tensor(torch.finfo(torch.float32).tiny).log()
    return TopLogprobs(torch.tensor(token_ids), torch.tensor(logprobs).clamp(min=lowest))


def _post(client: HttpClient, route: str, body: dict[str, Any]) -> Any:
    status, text = client.call(route, body)
    if status != 200:
        raise GenerationError(f"llama.cpp's {route} answered {status}: {text}")
    return json.loads(text)
