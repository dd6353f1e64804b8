"""Builds an engine from a model's name and its options. What can be refused is, before any weights are fetched."""

import logging
from pathlib import Path

import torch

from surefoot.engine.block_pool import BlockPool
from surefoot.engine.config import EngineConfig
from surefoot.engine.core import Engine
from surefoot.engine.free_memory import free_bytes
from surefoot.engine.intake import Intake
from surefoot.engine.models.checkpoint import Checkpoint
from surefoot.engine.models.decoder import Decoder, stored_dtype
from surefoot.engine.models.eagle import EagleHead
from surefoot.engine.models.head_checkpoint import HeadCheckpoint
from surefoot.engine.models.model_files import ModelFiles
from surefoot.engine.runner import Runner
from surefoot.engine.scheduler import Limits, Scheduler
from surefoot.engine.speculation import make_drafter, make_proposer, open_drafter
from surefoot.errors import ModelError, OptionError
from surefoot.kernels.memory import lazy_zeros
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for
from surefoot.kernels.reference import Kernels
from surefoot.kernels.select import select_kernels
from surefoot.sampling.pipeline import LogitsPipeline
from surefoot.sampling.state import SlotState
from surefoot.spec_decode.config import MAX_DRAFTS, MAX_TUNED_DRAFTS
from surefoot.structured.vocabulary import Vocabulary

# Of the memory that is free once the weights are in. A CPU shares its memory with everything else on the machine.
_CACHE_SHARE = {"cpu": 0.5, "cuda": 0.8}


def start_engine(model: str | Path, config: EngineConfig) -> Engine:
    kernels = select_kernels(pick_device(config.device), config.kernels)
    if config.num_threads:
        torch.set_num_threads(config.num_threads)
    speculative = config.speculative_config
    target = Checkpoint(model, config.revision, config.trust_remote_code)
    vocab_size = usable_vocab_size(target)
    context = _context_length(target, config)
    draft_files = open_drafter(config, target, vocab_size)

    decoder = _load(target, kernels, config, vocab_size, context)
    network: Decoder | EagleHead | None = None
    if isinstance(draft_files, HeadCheckpoint):
        _check_room(draft_files, 1, kernels.device)
        network = EagleHead(draft_files, decoder, kernels)
    elif draft_files is not None:
        network = _load(draft_files, kernels, config, vocab_size, context)
    networks = [decoder] if network is None else [decoder, network]
    num_blocks = _count_blocks(config, kernels.device, sum(each.block_bytes for each in networks), context)
    context = _fit_context(config, context, num_blocks)
    for each in networks:
        each.allocate_cache(num_blocks)

    # A batch stages as many drafts for every sequence as for its longest, so the table has room past the context.
    state = SlotState(config.max_num_seqs, context + MAX_DRAFTS, vocab_size, kernels.device)
    block_table = lazy_zeros((config.max_num_seqs, blocks_for(context)), torch.int64, kernels.device)
    pipeline, vocabulary = LogitsPipeline(kernels, state), Vocabulary.of(target.tokenizer, vocab_size)
    proposer, draft_length = None, 0
    if speculative is not None:
        drafter = make_drafter(speculative, network, pipeline, block_table, config.max_num_batched_tokens)
        size = 0 if draft_files is None else _file_bytes(draft_files) / _file_bytes(target)
        proposer = make_proposer(
            speculative, drafter, size, pipeline, target.tokenizer, vocabulary, config.enable_prefix_caching
        )
        draft_length = speculative.num_speculative_tokens or MAX_TUNED_DRAFTS

    head = network if isinstance(network, EagleHead) else None
    eos_ids = frozenset(token for token in target.eos_ids if 0 <= token < vocab_size)
    limits = Limits(config.max_num_seqs, config.max_num_batched_tokens, hash_lookahead=int(head is not None))
    engine = Engine(
        Intake(config, target.tokenizer, vocabulary, eos_ids, context, draft_length),
        Scheduler(BlockPool(num_blocks), limits),
        Runner(decoder, pipeline, block_table, proposer, head),
    )
    if proposer is not None:
        engine.on_finish.append(proposer.retire)
    return engine


def usable_vocab_size(checkpoint: Checkpoint) -> int:
    """Without the rows that only pad the model's tables."""
    return min(checkpoint.architecture.vocab_size, max(checkpoint.tokenizer.get_vocab().values()) + 1)


def pick_device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    if name in ("auto", "cpu"):
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise OptionError(f"device cannot be {name!r}; give auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise OptionError(f"torch finds no device {name!r}; use device cpu, or install a CUDA build of torch")
    return torch.device(kind, int(index or torch.cuda.current_device()))


def _context_length(target: Checkpoint, config: EngineConfig) -> int:
    trained = target.architecture.context_length
    if (config.max_model_len or 0) > trained:
        raise OptionError(f"max_model_len={config.max_model_len} is past the model's context; give at most {trained}")
    return config.max_model_len or trained


def _file_bytes(files: ModelFiles) -> int:
    return sum(path.stat().st_size for path in set(files.weight_files.values()))


def _check_room(files: ModelFiles, widening: float, device: torch.device) -> None:
    if (needed := _file_bytes(files) * widening) > (free := free_bytes(device)):
        raise ModelError(
            f"{files.name!r} needs {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB is free; "
            "free some memory, or choose a smaller model or dtype"
        )


def _load(checkpoint: Checkpoint, kernels: Kernels, config: EngineConfig, vocab_size: int, context: int) -> Decoder:
    stored = stored_dtype(checkpoint)
    dtype = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    _check_room(checkpoint, dtype.itemsize / stored.itemsize, kernels.device)
    return Decoder(checkpoint, kernels, dtype, vocab_size, min(context, checkpoint.architecture.context_length))


def _count_blocks(config: EngineConfig, device: torch.device, block_bytes: int, context: int) -> int:
    free = free_bytes(device)
    if asked := config.kv_cache_memory_bytes or (config.num_kv_blocks or 0) * block_bytes:
        if not block_bytes <= asked <= free:
            option = "num_kv_blocks" if config.num_kv_blocks else "kv_cache_memory_bytes"
            raise OptionError(
                f"{option} asks for {asked} bytes; give from one block ({block_bytes}) to what is free ({free})"
            )
        return asked // block_bytes
    return max(1, min(int(free * _CACHE_SHARE[device.type]) // block_bytes, config.max_num_seqs * blocks_for(context)))


def _fit_context(config: EngineConfig, context: int, num_blocks: int) -> int:
    """A request alone must always fit, or preemption could not make room for it."""
    capacity = num_blocks * BLOCK_SIZE
    if capacity < context:
        message = f"the KV cache holds {capacity} tokens, less than a context of {context}"
        if config.max_model_len:
            raise OptionError(f"{message}; lower max_model_len or raise kv_cache_memory_bytes")
        logging.getLogger("surefoot").warning("%s, so that is the limit; raise kv_cache_memory_bytes for more", message)
    return min(context, capacity)
