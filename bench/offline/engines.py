"""Loads the engines of a comparison: all at once if they fit, so that they can take turns."""

import contextlib
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from surefoot import SurefootError
from surefoot.bench.offline.interleave import PausableLLM
from surefoot.bench.offline.plan import Job, Plan
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.select import pick_device

_SPARE_TOKENS = 96  # for drafts past the end of a reply, and the words that show_schema adds
_SPARE_BYTES = 1 << 30  # for activations and the grammar compilers


class Engines:
    """The engines for one concurrency."""

    def __init__(self, plan: Plan, concurrency: int) -> None:
        self._plan, self._concurrency = plan, concurrency

    @contextlib.contextmanager
    def alone(self, label: str, **bounds: int) -> Iterator[PausableLLM]:
        plan = self._plan
        options = {**bounds, **plan.engine_options, "max_num_seqs": self._concurrency}
        try:
            with PausableLLM(plan.model, speculative_config=plan.configs[label], **options) as llm:
                yield llm
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def together(self) -> Iterator[dict[str, PausableLLM] | None]:
        """None if they do not fit. Either way, a config that cannot be loaded at all is refused here."""
        engines: dict[str, PausableLLM] = {}
        with contextlib.ExitStack() as stack:
            try:
                fit = self._load_all(engines, stack)
            except (SurefootError, MemoryError, torch.OutOfMemoryError):
                fit = False  # loading it alone tells a lack of memory from other faults
            if fit:
                yield engines
                return
        for label in self._plan.configs:
            if label not in engines:
                with self.alone(label):
                    pass
        yield None

    def _load_all(self, engines: dict[str, PausableLLM], stack: contextlib.ExitStack) -> bool:
        bounds = cache_bounds(self._plan, self._concurrency)
        choices = (str(self._plan.engine_options.get(name, "auto")) for name in ("device", "kernels"))
        on_host = pick_device(*choices).type == "cpu"
        untouched = 0
        for label in self._plan.configs:
            mapped_before, resident_before = _memory_in_use()
            engines[label] = stack.enter_context(self.alone(label, **bounds))
            mapped, resident = _memory_in_use()
            # A CPU's cache takes its pages only as it fills, so free memory does not show it yet.
            untouched += max(0, (mapped - mapped_before) - (resident - resident_before))
            next_weights = resident - resident_before if len(engines) < len(self._plan.configs) else 0
            if on_host and untouched + next_weights + _SPARE_BYTES > free_bytes(torch.device("cpu")):
                return False
        return True


def _memory_in_use() -> tuple[int, int]:
    """Bytes that this process may write to, and bytes that are resident."""
    memory = psutil.Process().memory_info()
    return getattr(memory, "data", memory.vms), memory.rss


def cache_bounds(plan: Plan, concurrency: int) -> dict[str, int]:
    """Options for a KV cache that holds the longest requests at once. By default an engine takes most of what is
    free, which leaves no room for the next."""
    options = plan.engine_options
    if any(map(options.get, ("kv_cache_memory_bytes", "num_kv_blocks", "gpu_memory_utilization"))):
        return {}
    folder = Path(plan.model).expanduser()
    source = str(folder) if folder.is_dir() else plan.model
    origin = {"revision": options.get("revision"), "trust_remote_code": options.get("trust_remote_code", False)}
    try:
        context = options.get("max_model_len") or AutoConfig.from_pretrained(source, **origin).max_position_embeddings
        tokenizer = AutoTokenizer.from_pretrained(source, **origin)
    except Exception:  # the engine has better words for what is wrong with a model
        return {}
    needs = sorted((_tokens_needed(tokenizer, job, context) for job in plan.jobs), reverse=True)
    # One more than can run, so that a shared prefix outlives the request that wrote it.
    running = [need for need in needs[: concurrency + 1] for _ in range(plan.params.n)][: concurrency + 1]
    blocks = sum(blocks_for(min(need, context) + _SPARE_TOKENS) for need in running)
    if needs[0] < context and not options.get("max_model_len"):
        return {"num_kv_blocks": blocks, "max_model_len": needs[0]}
    return {"num_kv_blocks": max(blocks, blocks_for(context))}


def _tokens_needed(tokenizer: PreTrainedTokenizerBase, job: Job, context: int) -> int:
    constraint: dict[str, Any] = job.params.structured_outputs or {}
    shown = json.dumps(constraint.get("json")) if constraint.get("show_schema") else ""
    messages = [{**message, "content": str(message["content"])} for message in job.row.messages]
    try:
        text = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        prompt_length = len(tokenizer.encode(text + shown, verbose=False))
    except Exception:  # the row will fail, and be reported, when it is run
        prompt_length = 0
    return prompt_length + (job.params.max_tokens or context) + _SPARE_TOKENS
