"""Builds an engine from a model's name and its options. What can be refused is, before any weights are fetched."""

import contextlib
from functools import partial
from pathlib import Path

import torch

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.block_pool import BlockPool
from surefoot.engine.core.engine import Engine
from surefoot.engine.core.scheduler import Scheduler, SchedulerLimits
from surefoot.engine.distributed.leader import rank_devices
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.models.eagle.network import EagleHead
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.startup import kv_sizing
from surefoot.engine.startup.gc_pause import collector_paused
from surefoot.engine.startup.model_loader import ModelLoader, check_quantization
from surefoot.engine.startup.speculation import make_drafter, make_proposer, open_drafter
from surefoot.engine.worker.model_runner import ModelRunner
from surefoot.errors import ModelError, OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.cuda_graphs import Capture, CudaCapture, GraphLauncher
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.memory import made_current, short_of_memory
from surefoot.kernels.select import pick_device, select_kernels
from surefoot.spec_decode.config import MAX_TUNED_DRAFTS
from surefoot.spec_decode.device_state import Capacity, DeviceState
from surefoot.structured.tokens.vocabulary import Vocabulary


def start_engine(
    model: str | Path | Checkpoint, config: EngineConfig, capture: Capture | None = None, neighbours: int = 1
) -> Engine:
    """`capture` stands in for CUDA's, to check graphs on a device that has none. `neighbours` is the engines that share
    the host's memory, this one included."""
    device = pick_device(config.device, config.kernels)
    if config.gpu_memory_utilization and device.type != "cuda":
        raise OptionError("gpu_memory_utilization is for a GPU, and this is a CPU; give kv_cache_memory_bytes instead")
    kernels = select_kernels(device, config.kernels, config.batch_invariant)
    if config.num_threads:
        torch.set_num_threads(config.num_threads)
    with made_current(device), collector_paused(), contextlib.ExitStack() as on_failure:
        # In a graph, the reference would read every sequence's cache to the end of the context.
        if device.type == "cuda" and kernels.name == "triton" and not config.enforce_eager:
            capture = CudaCapture()
        if not isinstance(model, Checkpoint):
            model = Checkpoint(model, config.revision, config.trust_remote_code)
        engine = _start(model, config, kernels, capture, neighbours, on_failure)
        on_failure.pop_all()
        return engine


def _start(
    target: Checkpoint,
    config: EngineConfig,
    kernels: Kernels,
    capture: Capture | None,
    neighbours: int,
    on_failure: contextlib.ExitStack,
) -> Engine:
    speculative, device, budget = config.speculative_config, kernels.device, config.max_num_batched_tokens
    check_quantization(kernels, config)
    vocab_size, context = usable_vocab_size(target), _context_length(target, config)
    devices = rank_devices(target, config.tensor_parallel_size, device) if config.tensor_parallel_size > 1 else None
    draft_files = open_drafter(config, target, vocab_size)
    # A replay would tell the other ranks nothing, and transformers' code reads from the device.
    if devices or not all(files.is_native for files in (target, draft_files) if isinstance(files, Checkpoint)):
        capture = None
    draft_length = 0 if speculative is None else speculative.num_speculative_tokens or MAX_TUNED_DRAFTS
    held_before = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0

    with short_of_memory(ModelError, "loading the weights", "choose a smaller model or dtype"):
        loader = ModelLoader(kernels, config, vocab_size, context)
        decoder, ranks = loader.load_target(target, devices)
        if ranks is not None:
            on_failure.callback(ranks.close)
        network = None if draft_files is None else loader.load_drafter(draft_files, decoder)
    networks = [decoder] if network is None else [decoder, network]

    with short_of_memory(OptionError, "trying the largest step", kv_sizing.SMALLER_STEPS):
        # A step has a mask for each row, and two that allow everything and nothing.
        launcher = Launcher(device) if capture is None else GraphLauncher(device, capture, context, budget + 2)
        drawn = 0 if network is None else min(budget, config.max_num_seqs * draft_length)
        device_state = DeviceState(kernels, launcher, Capacity(config.max_num_seqs, context, vocab_size, drawn))
        room = partial(kv_sizing.host_room, device, neighbours)
        if device.type == "cuda":
            rehearsal = partial(kv_sizing.profile_run, decoder, network, device_state, budget, draft_length)
            room = partial(
                kv_sizing.gpu_room, config, device, held_before, rehearsal, ranks.least_free_bytes if ranks else None
            )
        num_blocks = kv_sizing.count_blocks(config, device_state, sum(each.block_bytes for each in networks), room)
    context = kv_sizing.fit_context(config, context, num_blocks)
    with short_of_memory(OptionError, "making the KV cache", "lower gpu_memory_utilization or kv_cache_memory_bytes"):
        for each in networks:
            each.allocate_cache(num_blocks + 1)
    device_state.block_table[device_state.state.pad_slot] = num_blocks

    vocabulary, proposer = Vocabulary.of(target.tokenizer, vocab_size), None
    if speculative is not None:
        drafter = make_drafter(speculative, network, device_state, budget)
        size = 0 if draft_files is None else loader.drafter_size_ratio(draft_files, target)
        proposer = make_proposer(
            speculative, drafter, size, device_state, target.tokenizer, vocabulary, config.enable_prefix_caching
        )
    head = network if isinstance(network, EagleHead) else None
    eos_ids = frozenset(token for token in target.eos_ids if 0 <= token < vocab_size)
    runs_ahead = device.type == "cuda" if config.async_scheduling is None else config.async_scheduling
    engine = Engine(
        InputProcessor(config, target.tokenizer, vocabulary, eos_ids, context, draft_length),
        Scheduler(
            BlockPool(num_blocks), SchedulerLimits(config.max_num_seqs, budget, hash_lookahead=int(head is not None))
        ),
        ModelRunner(decoder, device_state, proposer, head),
        depth=2 if runs_ahead else 1,
        ranks=ranks,
    )
    if proposer is not None:
        engine.on_finish.append(proposer.retire)
    return engine


def usable_vocab_size(checkpoint: Checkpoint) -> int:
    """Without the rows that only pad the model's tables."""
    return min(checkpoint.dims.vocab_size, max(checkpoint.tokenizer.get_vocab().values()) + 1)


def _context_length(target: Checkpoint, config: EngineConfig) -> int:
    trained = target.dims.context_length
    if (config.max_model_len or 0) > trained:
        raise OptionError(f"max_model_len={config.max_model_len} is past the model's context; give at most {trained}")
    return config.max_model_len or trained
