"""Divides the memory that the weights leave between KV blocks, window blocks, recurrent states and their snapshots."""

import logging
from dataclasses import replace

import torch

from surefoot.engine.config import EngineConfig
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.engine.startup.speculation import max_draft_len
from surefoot.engine.worker.model_runner import ModelRunner
from surefoot.errors import OptionError
from surefoot.kernels.paging import BLOCK_SIZE, CacheCost, CacheSize, blocks_for

SMALLER_STEPS = "lower max_num_batched_tokens, max_num_seqs or max_model_len"
_CPU_SHARE = 0.5  # of what is free once the weights are loaded; a CPU shares its memory with all else on the machine
_DEFAULT_GPU_UTILIZATION = 0.9
_GRAPH_BYTES = 512 << 20  # for what the driver and the launcher keep for their graphs
_STATE_AND_SNAPSHOT_SHARE = 0.7  # the most of the available memory that recurrent states and their snapshots take
_STATES_SHARE_OF_THAT = 0.5
_SNAPSHOTS_PER_SLOT = 3  # by default: the end of a chat's prompt, that of its reply, and room for guesses
_FEWEST_DEFAULT_SNAPSHOTS = 16


def size_cache(
    config: EngineConfig, runner: ModelRunner, ranks: Ranks | None, allocated_before: int, engines_on_host: int
) -> CacheSize:
    """Returns the size that the options ask for, or else as much as fits and could ever be used.

    `allocated_before` is what torch had allocated on the GPU before this engine began to load.
    """
    device = runner.device_state.device
    cost = runner.cache_cost
    context_blocks = blocks_for(runner.device_state.context_length)
    num_blocks = config.num_kv_blocks or 0
    num_window_blocks = min(num_blocks, _most_window_blocks(config, cost))
    asked = config.kv_cache_memory_bytes or num_blocks * cost.block_bytes + num_window_blocks * cost.window_block_bytes
    if asked:
        free = free_bytes(device)
        least = cost.block_bytes + cost.window_block_bytes
        if not least <= asked <= free:
            option = "num_kv_blocks" if num_blocks else "kv_cache_memory_bytes"
            raise OptionError(
                f"{option} asks for {asked} bytes; give from one block ({least}) to what is free ({free})"
            )
        available = (free - asked) // engines_on_host
    elif device.type == "cuda":
        available = gpu_cache_bytes(config, runner, allocated_before, ranks.least_free_bytes if ranks else None)
    else:
        available = int(free_bytes(device) * _CPU_SHARE / engines_on_host)

    context_bytes = context_blocks * cost.block_bytes if config.max_model_len and not asked else 0
    num_states, num_snapshots = _count_states(config, cost, available, context_bytes)
    available -= num_states * cost.state_bytes + num_snapshots * cost.snapshot_bytes
    if num_blocks:
        return CacheSize(num_blocks, num_window_blocks, num_states, num_snapshots)
    size = _count_blocks(config, cost, asked or available, context_blocks)
    if not asked:
        size = replace(size, num_blocks=min(size.num_blocks, config.max_num_seqs * context_blocks))
    return replace(size, num_states=num_states, num_snapshots=num_snapshots)


def _count_states(config: EngineConfig, cost: CacheCost, available: int, context_bytes: int) -> tuple[int, int]:
    """The numbers of recurrent states and of snapshots, which leave at least `context_bytes` to the KV cache.

    Only a sequence that has a state can run.
    """
    if not cost.state_bytes:
        return 0, 0
    budget = min(int(_STATE_AND_SNAPSHOT_SHARE * available), available - context_bytes)
    num_states = max(1, min(config.max_num_seqs, int(_STATES_SHARE_OF_THAT * budget) // cost.state_bytes))
    if num_states < config.max_num_seqs:
        level = logging.WARNING if "max_num_seqs" in config.model_fields_set else logging.INFO
        message = "a sequence's recurrent state takes %.0f MB, so memory allows %d sequences at once, not %d"
        logging.getLogger("surefoot").log(level, message, cost.state_bytes / 1e6, num_states, config.max_num_seqs)
    if not cost.snapshot_bytes:
        return num_states, 0
    room = max(0, budget - num_states * cost.state_bytes) // cost.snapshot_bytes
    if config.max_state_snapshots is None:
        return num_states, min(room, max(_FEWEST_DEFAULT_SNAPSHOTS, _SNAPSHOTS_PER_SLOT * num_states))
    if config.max_state_snapshots > room:
        raise OptionError(
            f"max_state_snapshots={config.max_state_snapshots} does not fit, at {cost.snapshot_bytes / 1e6:.1f} MB "
            f"each; give at most {room}, or lower max_num_seqs"
        )
    return num_states, config.max_state_snapshots


def _window_blocks_of_one(config: EngineConfig, cost: CacheCost) -> int:
    """What one decoding sequence may hold, with two steps in flight."""
    return blocks_for(cost.window + 2 * (1 + max_draft_len(config))) + 1


def _most_window_blocks(config: EngineConfig, cost: CacheCost) -> int:
    """Enough for every slot, as many again for the prefix cache, and for the prefill chunks of two steps."""
    if not cost.window_block_bytes:
        return 0
    return 2 * (config.max_num_seqs * _window_blocks_of_one(config, cost) + blocks_for(config.max_num_batched_tokens))


def _count_blocks(config: EngineConfig, cost: CacheCost, num_bytes: int, context_blocks: int) -> CacheSize:
    """Short sequences need as many window blocks as others, and a long one far fewer.

    So the numbers start out equal, and then window blocks give way until one whole context fits. They give up only
    half, unless the user has asked for that context.
    """
    equal = max(1, num_bytes // max(1, cost.block_bytes + cost.window_block_bytes))
    if not cost.window_block_bytes:
        return CacheSize(equal)
    num_window_blocks = min(equal, _most_window_blocks(config, cost))
    enough_for_one = min(context_blocks, _window_blocks_of_one(config, cost))
    if num_window_blocks < enough_for_one:  # then no sequence may outgrow them
        return CacheSize(num_window_blocks, num_window_blocks)
    fewest = enough_for_one if config.max_model_len else max(enough_for_one, num_window_blocks // 2)
    beside_a_context = (num_bytes - context_blocks * cost.block_bytes) // cost.window_block_bytes
    num_window_blocks = max(fewest, min(num_window_blocks, beside_a_context))
    if not cost.block_bytes:  # every layer has a window, so the other blocks are only counted
        return CacheSize(config.max_num_seqs * context_blocks, num_window_blocks)
    return CacheSize((num_bytes - num_window_blocks * cost.window_block_bytes) // cost.block_bytes, num_window_blocks)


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
