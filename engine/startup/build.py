"""Builds an engine from a model's name and its options. Whatever can be refused is, before any weights are fetched."""

import contextlib
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.block_pool import BlockPool
from surefoot.engine.core.engine import Engine
from surefoot.engine.core.hybrid_cache import HybridCache
from surefoot.engine.core.scheduler import Scheduler, SchedulerLimits
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.core.snapshot_cache import SnapshotCache
from surefoot.engine.core.snapshot_pool import SnapshotPool
from surefoot.engine.core.window_cache import WindowCache
from surefoot.engine.distributed.leader import rank_devices
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.startup import kv_sizing, speculation
from surefoot.engine.startup.drafter import make_drafter, open_drafter, with_own_head
from surefoot.engine.startup.gc_pause import collector_paused
from surefoot.engine.startup.model_loader import (
    DrafterFiles,
    ModelLoader,
    active_expert_share,
    check_can_run,
    check_quantization,
)
from surefoot.engine.startup.target import open_target, with_generation_config
from surefoot.engine.startup.threads import set_threads
from surefoot.engine.worker.model_runner import ModelRunner
from surefoot.errors import ModelError, OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.runtime.buckets import ShapeBuckets
from surefoot.kernels.runtime.cuda_graphs import Capture, CudaCapture, GraphLauncher
from surefoot.kernels.runtime.device import use_device
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.memory import out_of_memory_as
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.select import pick_device, select_kernels
from surefoot.sampling.device_state import DeviceState
from surefoot.structured.tokens.vocabulary import Vocabulary

_GPU_DRAFT_SHARE = 0.25  # of a step's tokens; on a CPU a draft costs too much to delay a prefill for


def start_engine(
    model: str | Path | Checkpoint, config: EngineConfig, capture: Capture | None = None, engines_on_host: int = 1
) -> Engine:
    """Loads a model and returns its engine.

    `capture` stands in for CUDA's, to check graphs on a device that has none. `engines_on_host` counts the engines that
    share this machine's memory, this one included.
    """
    device = pick_device(config.device, config.kernels)
    if config.gpu_memory_utilization and device.type != "cuda":
        raise OptionError("gpu_memory_utilization is for a GPU, and this is a CPU; give kv_cache_memory_bytes instead")
    config = config.with_device_defaults(is_gpu=device.type == "cuda")
    kernels = select_kernels(device, config.kernels, config.batch_invariant)
    set_threads(config.num_threads)
    with use_device(device), collector_paused(), contextlib.ExitStack() as on_failure:
        if kernels.supports_cuda_graphs and not config.enforce_eager:
            capture = CudaCapture()
        target = open_target(model, config)
        config = with_generation_config(config, target)
        engine = _build_engine(target, config, kernels, capture, engines_on_host, on_failure)
        on_failure.pop_all()
        return engine


def usable_vocab_size(checkpoint: Checkpoint) -> int:
    """The vocabulary's size without the rows that only pad the model's embedding."""
    return min(checkpoint.dims.vocab_size, max(checkpoint.tokenizer.get_vocab().values()) + 1)


def _build_engine(
    target: Checkpoint,
    config: EngineConfig,
    kernels: Kernels,
    capture: Capture | None,
    engines_on_host: int,
    on_failure: contextlib.ExitStack,
) -> Engine:
    # Checks that need no weights.
    device = kernels.device
    check_quantization(kernels, config)
    vocab_size = usable_vocab_size(target)
    context_length = _context_length(target, config)
    devices = rank_devices(target, config.tensor_parallel_size, device) if config.tensor_parallel_size > 1 else None
    check_can_run(target)
    eos_ids = frozenset(token for token in target.eos_ids if 0 <= token < vocab_size)
    draft_files = open_drafter(config, target)
    # A graph's replay would tell the other ranks nothing, and the transformers backend reads from the device.
    if devices or not all(files.is_native for files in (target, draft_files) if isinstance(files, Checkpoint)):
        capture = None

    # The weights.
    allocated_before = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    loader = ModelLoader(kernels, config, vocab_size, context_length)
    with out_of_memory_as(ModelError, "loading the weights", "choose a smaller model or dtype"):
        model, ranks = loader.load_target(target, devices)
        if ranks is not None:
            on_failure.callback(ranks.close)

    # The drafter, the model runner, and a KV cache in the memory that they leave.
    vocabulary = Vocabulary.of(target.tokenizer, vocab_size)

    def make_runner(files: DrafterFiles | None) -> tuple[ModelRunner, CacheSize, int]:
        runner = _make_runner(loader, target, model, files, vocabulary, capture)
        with out_of_memory_as(OptionError, "trying the largest step", kv_sizing.SMALLER_STEPS):
            cache_size = kv_sizing.size_cache(config, runner, ranks, allocated_before, engines_on_host)
        return runner, cache_size, kv_sizing.fit_context(config, context_length, cache_size.num_blocks)

    takes_own_head = config.speculative_config is not None and config.speculative_config.takes_own_head
    runner, cache_size, max_model_len = (
        with_own_head(target, make_runner) if takes_own_head else make_runner(draft_files)
    )
    with out_of_memory_as(OptionError, "making the KV cache", "lower gpu_memory_utilization or kv_cache_memory_bytes"):
        runner.allocate_cache(cache_size)
    return assemble_engine(config, runner, target.tokenizer, vocabulary, eos_ids, max_model_len, cache_size, ranks)


def _make_runner(
    loader: ModelLoader,
    target: Checkpoint,
    model: LanguageModel,
    draft_files: DrafterFiles | None,
    vocabulary: Vocabulary,
    capture: Capture | None,
) -> ModelRunner:
    """Loads the drafter, and builds all on the device but the KV cache."""
    config = loader.config
    with out_of_memory_as(ModelError, "loading the weights", "choose a smaller model or dtype"):
        draft_network = None if draft_files is None else loader.load_drafter(draft_files, model)
    with out_of_memory_as(OptionError, "trying the largest step", kv_sizing.SMALLER_STEPS):
        timeline = Timeline(loader.kernels.device)
        state = make_device_state(config, loader.kernels, timeline, capture, loader.context_length, vocabulary.size)
        proposer = None
        if config.speculative_config is not None:
            drafter = make_drafter(config.speculative_config, state, draft_network, config.max_num_batched_tokens)
            ratio = 0 if draft_files is None else loader.drafter_size_ratio(draft_files, target)
            proposer = speculation.make_proposer(config, state, drafter, ratio, target.tokenizer, vocabulary)
            proposer.tuner.expect_experts(active_expert_share(target), active_expert_share(draft_files))
        drafts = speculation.make_draft_buffer(config, state, proposer)
        return ModelRunner(model, state, drafts, proposer, config.max_num_batched_tokens)


def assemble_engine(
    config: EngineConfig,
    runner: ModelRunner,
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
    eos_ids: frozenset[int],
    max_model_len: int,
    cache_size: CacheSize,
    ranks: Ranks | None = None,
) -> Engine:
    """Warms up a model runner that has its KV cache, and builds the host's side around it."""
    state = runner.device_state
    if state.kernels.supports_cuda_graphs or isinstance(state.launcher, GraphLauncher):
        with out_of_memory_as(OptionError, "warming up", "lower gpu_memory_utilization or kv_cache_memory_bytes"):
            runner.warm_up(_shape_buckets(config, state.context_length))
    proposer = runner.proposer
    lookup_factory = None if proposer is None else proposer.lookup_factory
    hash_lookahead = 0 if proposer is None else proposer.drafter.lookahead
    processor = InputProcessor(
        config,
        tokenizer,
        vocabulary,
        eos_ids,
        max_model_len,
        state.max_draft_len,
        lookup_factory,
        hash_lookahead,
        drafter_samples=proposer is not None and proposer.drafter.samples_tokens,
    )
    if "tool_calls" in str(tokenizer.chat_template):  # the model has been trained on a format, which we may have missed
        processor.chat_encoder.log_tool_fallback()
    limits = SchedulerLimits(
        num_slots=cache_size.num_states or config.max_num_seqs,
        token_budget=config.max_num_batched_tokens,
        hash_lookahead=hash_lookahead,
        draft_share=_GPU_DRAFT_SHARE if state.timeline.overlaps_host else 0,
        drafter_is_recurrent=proposer is not None and proposer.drafter.is_recurrent,
    )
    scheduler: Scheduler[SequenceState] = Scheduler(
        BlockPool(cache_size.num_blocks), limits, _hybrid_cache(runner.model.cache_cost, cache_size)
    )
    return Engine(processor, scheduler, runner, 2 if config.async_scheduling else 1, ranks)


def _hybrid_cache(cost: CacheCost, size: CacheSize) -> HybridCache:
    assert not (cost.state_bytes and cost.window), "no family has both recurrent states and windows"
    if cost.state_bytes:
        return SnapshotCache(SnapshotPool(size.num_snapshots))
    return WindowCache(BlockPool(size.num_window_blocks), cost.window) if cost.window else HybridCache()


def _context_length(target: Checkpoint, config: EngineConfig) -> int:
    trained = target.dims.context_length
    if (config.max_model_len or 0) > trained:
        raise OptionError(f"max_model_len={config.max_model_len} is past the model's context; give at most {trained}")
    return config.max_model_len or trained


def make_device_state(
    config: EngineConfig,
    kernels: Kernels,
    timeline: Timeline,
    capture: Capture | None,
    context_length: int,
    vocab_size: int,
) -> DeviceState:
    launcher = Launcher(timeline)
    if capture is not None:
        max_masks = config.max_num_batched_tokens + 2  # one for each row, one that allows all, and one that allows none
        launcher = GraphLauncher(timeline, capture, _shape_buckets(config, context_length), max_masks)
    max_draft_len = speculation.max_draft_len(config)
    return DeviceState(kernels, launcher, config.max_num_seqs, context_length, vocab_size, max_draft_len)


def _shape_buckets(config: EngineConfig, context_length: int) -> ShapeBuckets:
    max_draft_len = speculation.max_draft_len(config)
    return ShapeBuckets(config.max_num_seqs, config.max_num_batched_tokens, max_draft_len, context_length)
