"""Decides how many blocks the KV cache gets."""

import logging

import torch

from surefoot.engine.config import EngineConfig
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.engine.startup.speculation import max_draft_len
from surefoot.engine.worker.model_runner import ModelRunner
from surefoot.errors import OptionError
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for

SMALLER_STEPS = "lower max_num_batched_tokens, max_num_seqs or max_model_len"
_CPU_SHARE = 0.5  # of what is free once the weights are loaded; a CPU shares its memory with all else on the machine
_DEFAULT_GPU_UTILIZATION = 0.9
_GRAPH_BYTES = 512 << 20  # for what the driver and the launcher keep for their graphs


def count_blocks(
    config: EngineConfig, runner: ModelRunner, ranks: Ranks | None, allocated_before: int, engines_on_host: int
) -> int:
    """Returns the blocks that the options ask for, or else as many as fit and could ever be used.

    `allocated_before` is what torch had allocated on the GPU before this engine began to load.
    """
    device = runner.device_state.device
    block_bytes = runner.block_bytes
    asked = config.kv_cache_memory_bytes or (config.num_kv_blocks or 0) * block_bytes
    if asked:
        free = free_bytes(device)
        if not block_bytes <= asked <= free:
            option = "num_kv_blocks" if config.num_kv_blocks else "kv_cache_memory_bytes"
            raise OptionError(
                f"{option} asks for {asked} bytes; give from one block ({block_bytes}) to what is free ({free})"
            )
        return asked // block_bytes
    if device.type == "cuda":
        available = gpu_cache_bytes(config, runner, allocated_before, ranks.least_free_bytes if ranks else None)
    else:
        available = int(free_bytes(device) * _CPU_SHARE / engines_on_host)
    most_usable = config.max_num_seqs * blocks_for(runner.device_state.context_length)
    return max(1, min(available // block_bytes, most_usable))


def gpu_cache_bytes(
    config: EngineConfig, runner: ModelRunner, allocated_before: int, free_on_other_ranks: int | None = None
) -> int:
    """Returns what gpu_memory_utilization leaves for the KV cache, after a profile run of the largest step."""
    device = runner.device_state.device
    num_rows = config.max_num_batched_tokens
    torch.cuda.reset_peak_memory_stats(device)
    runner.profile_run(num_rows, min(num_rows, config.max_num_seqs * (1 + max_draft_len(config))))
    allocated = torch.cuda.memory_allocated(device)
    step_bytes = torch.cuda.max_memory_allocated(device) - allocated
    engine_bytes = allocated - allocated_before

    _, total = torch.cuda.mem_get_info(device)
    allowed = int((config.gpu_memory_utilization or _DEFAULT_GPU_UTILIZATION) * total)
    # Graphs keep their tensors in a pool of their own, beside that of the steps that run eagerly.
    reserved = step_bytes if config.enforce_eager else 2 * step_bytes + _GRAPH_BYTES
    available = min(allowed - engine_bytes, free_bytes(device), free_on_other_ranks or allowed) - reserved
    if available <= 0:
        raise OptionError(
            f"the weights and tables take {engine_bytes / 1e9:.1f} GB of the GPU and steps need "
            f"{reserved / 1e9:.1f} GB, which leaves nothing for the KV cache; {SMALLER_STEPS}, or raise "
            "gpu_memory_utilization"
        )
    return available


def fit_context(config: EngineConfig, context_length: int, num_blocks: int) -> int:
    """Returns max_model_len. One sequence alone must always fit, or preemption could not make room for it."""
    capacity = num_blocks * BLOCK_SIZE
    if capacity < context_length:
        message = f"the KV cache holds {capacity} tokens, less than a context of {context_length}"
        if config.max_model_len:
            raise OptionError(f"{message}; lower max_model_len or raise kv_cache_memory_bytes")
        logging.getLogger("surefoot").warning("%s, so that is the limit; raise kv_cache_memory_bytes for more", message)
    return min(context_length, capacity)
