"""Loads an engine for each config: all at once if they fit in memory, so that they can take turns."""

import contextlib
import gc
import json
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from transformers import PreTrainedTokenizerBase

from surefoot import SurefootError
from surefoot.bench.offline.interleave import PausableLLM
from surefoot.bench.offline.plan import Plan, PlannedRequest
from surefoot.engine.models.weights.opening import open_checkpoint
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.kernels.paging import blocks_for

_SPARE_TOKENS = 96  # for draft tokens past the end of a reply, and the words that show_schema adds
_SPARE_BYTES = 1 << 30  # for activations and the grammar compilers
_KV_SIZE_OPTIONS = ("kv_cache_memory_bytes", "num_kv_blocks", "gpu_memory_utilization")


class EngineLoader:
    """Loads the plan's engines for one concurrency."""

    def __init__(self, plan: Plan, concurrency: int) -> None:
        self._plan = plan
        self._concurrency = concurrency

    @contextlib.contextmanager
    def load_one(self, label: str, **default_options: int) -> Iterator[PausableLLM]:
        """Loads one config's engine, and frees its memory when the block ends."""
        plan = self._plan
        # A bench chooses its own sampling, so the model's recommendation is not announced at each load.
        options = {
            "generation_config": "off",
            **default_options,
            **plan.engine_options,
            "max_num_seqs": self._concurrency,
        }
        try:
            with PausableLLM(plan.model, speculative_config=plan.configs[label], **options) as llm:
                yield llm
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def load_all(self) -> Iterator[dict[str, PausableLLM] | None]:
        """Yields every config's engine by label, or None if they do not fit in memory together.

        Either way, a config that cannot be loaded even alone raises here, before anything is measured.
        """
        engines: dict[str, PausableLLM] = {}
        with contextlib.ExitStack() as stack:
            try:
                all_fit = self._load_until_full(engines, stack)
            except (SurefootError, MemoryError, torch.OutOfMemoryError):
                all_fit = False  # loading the config alone, below, tells a lack of memory from other errors
            if all_fit:
                yield engines
                return
        for label in self._plan.configs:
            if label not in engines:
                with self.load_one(label):
                    pass
        yield None

    def _load_until_full(self, engines: dict[str, PausableLLM], stack: contextlib.ExitStack) -> bool:
        """Adds engines to `engines` while there is memory for them, and returns whether all fit."""
        kv_options = _kv_cache_options(self._plan, self._concurrency)
        # On a CPU the KV cache takes its pages only as it fills, so free memory does not show these bytes yet.
        untouched_bytes = 0
        for label in self._plan.configs:
            mapped_before, resident_before = _memory_in_use()
            engines[label] = stack.enter_context(self.load_one(label, **kv_options))
            mapped_after, resident_after = _memory_in_use()
            weight_bytes = resident_after - resident_before
            untouched_bytes += max(0, mapped_after - mapped_before - weight_bytes)

            needed_bytes = untouched_bytes + _SPARE_BYTES
            if len(engines) < len(self._plan.configs):
                needed_bytes += weight_bytes  # an estimate for the next engine
            device = engines[label].device
            if device.type == "cpu" and needed_bytes > free_bytes(device):
                return False
        return True


def _memory_in_use() -> tuple[int, int]:
    """Returns the bytes that this process has mapped for writing, and the bytes that are resident."""
    memory = psutil.Process().memory_info()
    return getattr(memory, "data", memory.vms), memory.rss


def _kv_cache_options(plan: Plan, concurrency: int) -> dict[str, int]:
    """Engine options for a KV cache that just holds the longest requests at once, unless the user has sized the cache.

    By default an engine takes most of the free memory, which would leave no room for the next engine.
    """
    options = plan.engine_options
    if any(options.get(name) for name in _KV_SIZE_OPTIONS):
        return {}
    given_len = options.get("max_model_len")
    try:
        trusts_code = options.get("trust_remote_code", False)
        checkpoint = open_checkpoint(plan.model, options.get("revision"), trusts_code, options.get("tokenizer"))
        checkpoint.tokenizer.chat_template = options.get("chat_template") or checkpoint.tokenizer.chat_template
        max_model_len = given_len or checkpoint.dims.context_length
    except Exception:  # the engine will give a better message for what is wrong with the model
        return {}

    tokenizer = checkpoint.tokenizer
    request_lens = sorted((_max_tokens(tokenizer, request, max_model_len) for request in plan.requests), reverse=True)
    num_seqs = concurrency + 1  # one more than can run, so that a shared prefix outlives the request that wrote it
    seq_lens = [length for length in request_lens[:num_seqs] for _ in range(plan.params.n)][:num_seqs]
    num_blocks = sum(blocks_for(min(length, max_model_len) + _SPARE_TOKENS) for length in seq_lens)
    if request_lens[0] < max_model_len and not given_len:
        return {"num_kv_blocks": num_blocks, "max_model_len": request_lens[0]}
    return {"num_kv_blocks": max(num_blocks, blocks_for(max_model_len))}


def _max_tokens(tokenizer: PreTrainedTokenizerBase, request: PlannedRequest, max_model_len: int) -> int:
    """The most tokens that one sequence of the request can need, prompt included."""
    constraint: dict[str, Any] = request.params.structured_outputs or {}
    shown_schema = json.dumps(constraint.get("json")) if constraint.get("show_schema") else ""
    messages = [{**message, "content": str(message["content"])} for message in request.row.messages]
    try:
        text = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        prompt_len = len(tokenizer.encode(text + shown_schema, verbose=False))
    except Exception:  # the row will fail, and be reported, when it is run
        prompt_len = 0
    return prompt_len + (request.params.max_tokens or max_model_len) + _SPARE_TOKENS
