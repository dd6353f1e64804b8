"""How many blocks the KV cache gets."""

import logging
from collections.abc import Callable

import torch

from surefoot.engine.config import EngineConfig
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.eagle.network import EagleHead
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.errors import OptionError
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for
from surefoot.kernels.types import PagedBatch
from surefoot.sampling.logprobs import RankedRows
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.device_state import DeviceState

SMALLER_STEPS = "lower max_num_batched_tokens, max_num_seqs or max_model_len"
_HOST_SHARE = 0.5  # of what is free once the weights are in; a CPU shares its memory with all else on the machine
_GPU_UTILIZATION = 0.9
_GRAPH_BYTES = 512 << 20  # for what the driver and the launcher keep for each graph


@torch.inference_mode()
def profile_run(
    target: LanguageModel,
    drafter: LanguageModel | EagleHead | None,
    device_state: DeviceState,
    budget: int,
    draft_length: int,
) -> None:
    """The tensors of the largest step. Every slot's blocks are still block 0, so one block of cache will do."""
    device, context = device_state.state.device, device_state.capacity.context_length

    def largest_pass(rows: int, length: int) -> tuple[torch.Tensor, PagedBatch]:
        sizes = [min(length, rows - first) for first in range(0, rows, length)]
        slots = torch.full((len(sizes),), device_state.state.pad_slot, device=device)
        batch = PagedBatch.of(
            device_state.block_table, slots, torch.full_like(slots, length - sizes[0]), sizes, context
        )
        return torch.zeros_like(batch.slots), batch

    target.allocate_cache(1)
    if drafter is not None:
        drafter.allocate_cache(1)
        tokens, batch = largest_pass(2 * budget, drafter.context_length)
        if isinstance(drafter, EagleHead):
            drafter.forward(tokens, drafter.features(batch), batch)
        else:
            drafter.forward(tokens, batch)
    tokens, batch = largest_pass(budget, context)
    hidden = target.forward(tokens, batch, drafter if isinstance(drafter, EagleHead) else None)
    count = min(budget, device_state.capacity.slots * (1 + draft_length))
    logits = target.logits(hidden[:count])
    scores = device_state.pipeline(
        logits.clone(), LogitRows(batch.slots[:count], tokens[:count]), PipelineFlags(truncate=True)
    )
    RankedRows(device_state.kernels, torch.cat([logits, scores])[:count], tokens[:count], 1)


def gpu_room(
    config: EngineConfig,
    device: torch.device,
    held_before: int,
    rehearsal: Callable[[], None],
    free_elsewhere: int | None = None,
) -> int:
    """Bytes for the cache. `held_before` is what torch had allocated before this engine began to load, and
    `free_elsewhere` the least that another rank's GPU has."""
    torch.cuda.reset_peak_memory_stats(device)
    rehearsal()
    held = torch.cuda.memory_allocated(device)
    step = torch.cuda.max_memory_allocated(device) - held
    allowed = int((config.gpu_memory_utilization or _GPU_UTILIZATION) * torch.cuda.mem_get_info(device)[1])
    # Graphs keep their tensors in a pool of their own, beside that of the steps that run without one.
    reserve = step if config.enforce_eager else 2 * step + _GRAPH_BYTES
    room = min(allowed - (held - held_before), free_bytes(device), free_elsewhere or allowed) - reserve
    if room <= 0:
        raise OptionError(
            f"the weights and tables take {(held - held_before) / 1e9:.1f} GB of the GPU and steps need "
            f"{reserve / 1e9:.1f} GB, which leaves nothing for the KV cache; {SMALLER_STEPS}, or raise "
            "gpu_memory_utilization"
        )
    return room


def host_room(device: torch.device, engines: int) -> int:
    return int(free_bytes(device) * _HOST_SHARE / engines)


def count_blocks(config: EngineConfig, device_state: DeviceState, block_bytes: int, room: Callable[[], int]) -> int:
    if asked := config.kv_cache_memory_bytes or (config.num_kv_blocks or 0) * block_bytes:
        free = free_bytes(device_state.state.device)
        if not block_bytes <= asked <= free:
            option = "num_kv_blocks" if config.num_kv_blocks else "kv_cache_memory_bytes"
            raise OptionError(
                f"{option} asks for {asked} bytes; give from one block ({block_bytes}) to what is free ({free})"
            )
        return asked // block_bytes
    return max(1, min(room() // block_bytes, config.max_num_seqs * blocks_for(device_state.capacity.context_length)))


def fit_context(config: EngineConfig, context: int, num_blocks: int) -> int:
    """A request alone must always fit, or preemption could not make room for it."""
    capacity = num_blocks * BLOCK_SIZE
    if capacity < context:
        message = f"the KV cache holds {capacity} tokens, less than a context of {context}"
        if config.max_model_len:
            raise OptionError(f"{message}; lower max_model_len or raise kv_cache_memory_bytes")
        logging.getLogger("surefoot").warning("%s, so that is the limit; raise kv_cache_memory_bytes for more", message)
    return min(context, capacity)
