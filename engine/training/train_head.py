"""Trains a head: records the target's replies, trains on most of them, and evaluates on the rest."""

import dataclasses
import gc
import hashlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch

from surefoot.engine.config import EngineConfig
from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.heads.export import TargetIdentity, save_head
from surefoot.engine.models.registry import family_names
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.startup.build import start_engine, usable_vocab_size
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.engine.startup.target import open_target
from surefoot.engine.startup.threads import set_threads
from surefoot.engine.training.prompt_set import PromptSet, TrainingPrompt
from surefoot.engine.training.recorder import Recorder
from surefoot.errors import ModelError, OptionError, SurefootError
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.select import pick_device
from surefoot.kernels.weights import to_dense
from surefoot.progress import ProgressBar
from surefoot.spec_decode.training.dspark import TrainableDSparkHead
from surefoot.spec_decode.training.eagle import TrainableEagleHead
from surefoot.spec_decode.training.evaluation import Evaluation, evaluate
from surefoot.spec_decode.training.examples import Example
from surefoot.spec_decode.training.head import TargetParts, TrainableHead
from surefoot.spec_decode.training.settings import Method, TrainingSettings
from surefoot.spec_decode.training.trainer import Trainer
from surefoot.spec_decode.training.workspace import Split, Workspace, writing_to
from surefoot.workloads import Row

# Shares of the run's time. What is left is for loading, the last replies and the evaluation.
_RECORDING_SHARE = 0.6
_RECORDING_AND_TRAINING_SHARE = 0.96
_MIN_TRAINING_SHARE = (_RECORDING_AND_TRAINING_SHARE - _RECORDING_SHARE) / 2  # even if recording overran

_OWN_EXAMPLE_REPEATS = 2  # in each epoch, for a reply to one of the user's prompts
_MAX_KV_CACHE_TOKENS = 131_072
_HEAD_CLASSES: dict[Method, type[TrainableHead]] = {"eagle3": TrainableEagleHead, "dspark": TrainableDSparkHead}
_HELD_OUT_SPLITS: dict[str, Split] = {"own": "own-held-out", "generated": "generated-held-out"}

logger = logging.getLogger("surefoot")


def train_head(
    model: str, rows: Sequence[Row], output: Path, config: EngineConfig, settings: TrainingSettings
) -> dict[str, Evaluation]:
    """Trains a head for `model` and saves it in `output`, or resumes the run that is there.

    Returns the held-out acceptance on the user's prompts ("own") and on the built-in ones ("generated"), for each kind
    that has held-out replies.
    """
    checkpoint = _open_target(model, config)
    prompts = PromptSet(rows, settings.generated, settings.seed)
    workspace = Workspace(output, _run_identity(checkpoint, prompts, config, settings))
    workspace.save_progress(workspace.recording_seconds)  # finds an unwritable folder before the model is loaded

    set_threads(config.num_threads)  # a resumed run may start no engine
    _record(checkpoint, prompts, workspace, config, settings)
    gc.collect()  # the engine and its recorder form a cycle, and training needs their memory

    target = _target_parts(checkpoint)
    head = _train(target, workspace, pick_device(config.device, config.kernels), settings)
    dtype = checkpoint.stored_dtype
    identity = _target_identity(model, checkpoint)
    with writing_to(output):
        save_head(output, head, target, identity, settings.num_speculative_tokens, dtype)

    _round_as_saved(head, target, dtype)
    evaluations = _evaluate_held_out(head, workspace, settings)
    with writing_to(output):
        _write_held_out_prompts(output / "held-out.jsonl", prompts, workspace)
    if not settings.keep_work:
        workspace.remove()
    return evaluations


def _open_target(model: str, config: EngineConfig) -> Checkpoint:
    """Opens the target's checkpoint, and refuses a model that no head can be trained for."""
    checkpoint = open_target(model, config)
    if not checkpoint.is_native:
        raise ModelError(
            f"heads are trained for {family_names()} models, and {checkpoint.fallback_reason}; use a draft model"
        )
    if not checkpoint.tokenizer.chat_template:
        raise ModelError(f"{model!r} has no chat template to put the prompts in; give an instruct model")
    return checkpoint


def _run_identity(
    checkpoint: Checkpoint, prompts: PromptSet, config: EngineConfig, settings: TrainingSettings
) -> dict[str, object]:
    """All that the saved work depends on. The keys are stored, and an error names the first that differs."""
    digest = prompts.digest()
    if config.chat_template is not None:  # another template makes other prompts of the same rows
        digest = hashlib.sha256(f"{digest}{config.chat_template}".encode()).hexdigest()
    return {
        "model": checkpoint.fingerprint,
        "seed": settings.seed,
        "set of prompts": digest,
        "max_tokens": settings.max_tokens,
        "draft_vocab_size": settings.draft_vocab_size,
    }


def _record(
    checkpoint: Checkpoint, prompts: PromptSet, workspace: Workspace, config: EngineConfig, settings: TrainingSettings
) -> None:
    """Saves an example for each prompt that has none, until the time for recording or the disk runs out."""
    max_seconds = _RECORDING_SHARE * 60 * settings.minutes
    if workspace.recording_seconds >= max_seconds:
        return
    engine = start_engine(checkpoint.name, _recording_config(checkpoint, config))
    hidden_size = checkpoint.architecture.hidden_size
    recorder = Recorder(engine, _aux_hidden_state_layers(checkpoint), hidden_size, settings.max_tokens)
    started = time.perf_counter() - workspace.recording_seconds  # as if earlier runs had been part of this one
    unrecorded = _unrecorded_prompts(prompts, workspace, deadline=started + max_seconds)
    with ProgressBar("writing replies") as meter:
        for count, (prompt, result) in enumerate(recorder.record(unrecorded), 1):
            if isinstance(result, SurefootError):
                logger.warning("prompt %r is left out: %s", prompt.row.id, result)
            elif result.reply_length > 1:  # the first token is never drafted
                result.save(workspace.example_path(prompt.split, prompt.number))
            workspace.save_progress(time.perf_counter() - started)
            meter.show(workspace.recording_seconds / max_seconds, f"{count} written")


def _recording_config(checkpoint: Checkpoint, config: EngineConfig) -> EngineConfig:
    """Turns speculation off, and keeps the KV cache small unless the user gave its size."""
    changes: dict[str, object] = {"speculative_config": None, "max_logprobs": -1, "generation_config": "off"}
    if not (config.num_kv_blocks or config.kv_cache_memory_bytes or config.gpu_memory_utilization):
        block_bytes = BLOCK_SIZE * _kv_bytes_per_token(checkpoint.architecture)
        # An eighth of the free memory leaves room for the weights and the aux hidden states.
        cache_bytes = free_bytes(pick_device(config.device, config.kernels)) // 8
        changes["num_kv_blocks"] = max(1, min(cache_bytes // block_bytes, _MAX_KV_CACHE_TOKENS // BLOCK_SIZE))
    return config.model_copy(update=changes)


def _kv_bytes_per_token(architecture: Architecture) -> int:
    """An upper bound in 16 bits, which takes every layer to have keys and values."""
    layers = map(architecture.attention_settings, range(architecture.num_layers))
    return sum(2 * 2 * layer.kv_heads * layer.head_dim for layer in layers)


def _unrecorded_prompts(prompts: PromptSet, workspace: Workspace, deadline: float) -> Iterator[TrainingPrompt]:
    """Yields the prompts that have no example yet. Stops at the deadline, or when the disk is nearly full."""
    for prompt in prompts:
        if workspace.example_path(prompt.split, prompt.number).exists():
            continue
        if time.perf_counter() > deadline:
            return
        if not workspace.has_disk_space:
            logger.warning("the disk is nearly full, so no more replies are written")
            return
        yield prompt


def _train(
    target: TargetParts, workspace: Workspace, device: torch.device, settings: TrainingSettings
) -> TrainableHead:
    """Trains on the recorded examples, in the time that recording has left."""
    paths = workspace.example_paths("own") * _OWN_EXAMPLE_REPEATS + workspace.example_paths("generated")
    if not paths and not workspace.has_disk_space:
        raise OptionError("the disk is too full to record replies; free some space, and repeat the command to resume")
    if not paths:
        raise OptionError(
            "there is nothing to train on, as no reply of two tokens or more was written; "
            "give other prompts or more minutes"
        )
    checkpoint_path = workspace.checkpoint_path(settings.method)
    head_class = _HEAD_CLASSES[settings.method]
    trainer = Trainer(head_class, target, paths, settings.draft_vocab_size, settings.seed, checkpoint_path, device)
    total_seconds = 60 * settings.minutes
    seconds_left = _RECORDING_AND_TRAINING_SHARE * total_seconds - workspace.recording_seconds
    max_seconds = max(seconds_left, _MIN_TRAINING_SHARE * total_seconds)
    with ProgressBar("fitting") as meter:
        for progress in trainer.run(max_seconds, settings.epochs, settings.learning_rate):
            meter.show(progress.fraction_done, f"epoch {progress.epochs:.1f}, loss {progress.loss:.2f}")
    trainer.head.finish()
    return trainer.head


def _round_as_saved(head: TrainableHead, target: TargetParts, dtype: torch.dtype) -> None:
    """Gives the head the values that were saved, in float32, so that the evaluation is of the saved weights."""
    for weight in head.parameters():
        weight.data = weight.data.to(dtype).float()
    draft_vocab = head.draft_vocab
    head.lm_head = target.lm_head[draft_vocab.cpu()].to(draft_vocab.device, torch.float32)


def _evaluate_held_out(head: TrainableHead, workspace: Workspace, settings: TrainingSettings) -> dict[str, Evaluation]:
    evaluations = {}
    for kind, split in _HELD_OUT_SPLITS.items():
        paths = workspace.example_paths(split)
        if paths:
            examples = map(Example.load, paths)
            evaluations[kind] = evaluate(head, examples, settings.num_speculative_tokens, settings.max_tokens)
    return evaluations


def _write_held_out_prompts(path: Path, prompts: PromptSet, workspace: Workspace) -> None:
    """Writes the evaluated prompts as a workload, so that `surefoot bench` can repeat the evaluation in the engine."""
    splits = _HELD_OUT_SPLITS.values()
    count = sum(len(workspace.example_paths(split)) for split in splits)
    rows = (row for split, number, row in prompts if split in splits and workspace.example_path(split, number).exists())
    with path.open("w") as file:
        for row in islice(rows, count):  # stops at the last, rather than making all the built-in prompts
            fields = {name: value for name, value in dataclasses.asdict(row).items() if value is not None}
            file.write(json.dumps(fields) + "\n")


def _aux_hidden_state_layers(checkpoint: Checkpoint) -> tuple[int, int, int]:
    """EAGLE-3's usual low, middle and high layers, unless the model is so shallow that they would collide."""
    num_layers = len(checkpoint.architecture.windows)
    if num_layers > 6:
        return 2, num_layers // 2, num_layers - 3
    return 0, num_layers // 2, num_layers


def _target_parts(checkpoint: Checkpoint) -> TargetParts:
    architecture = checkpoint.architecture
    vocab_size = usable_vocab_size(checkpoint)
    return TargetParts(
        aux_hidden_state_layers=_aux_hidden_state_layers(checkpoint),
        num_heads=architecture.heads,
        num_kv_heads=architecture.kv_heads,
        head_dim=architecture.head_dim,
        intermediate_size=architecture.intermediate_size,
        norm_eps=architecture.norm_eps,
        mask_token_id=_mask_token_id(checkpoint, vocab_size),
        embedding=to_dense(checkpoint.embedding_matrix())[:vocab_size],
        lm_head=to_dense(checkpoint.lm_head_matrix())[:vocab_size],
        final_norm=checkpoint.final_norm_weight(),
    )


def _mask_token_id(checkpoint: Checkpoint, vocab_size: int) -> int:
    """Chooses a token that seldom occurs in a reply: the last special token, or else the last of all."""
    special = [token for token, added in checkpoint.tokenizer.added_tokens_decoder.items() if added.special]
    return max((token for token in special if token < vocab_size), default=vocab_size - 1)


def _target_identity(model: str, checkpoint: Checkpoint) -> TargetIdentity:
    return TargetIdentity(
        name=model,
        fingerprint=checkpoint.fingerprint,
        norm_fingerprint=checkpoint.norm_fingerprint,
        has_original_weights=checkpoint.has_original_weights,
        architectures=checkpoint.raw_config.get("architectures") or [],
        context_length=checkpoint.architecture.context_length,
        vocab_size=checkpoint.architecture.vocab_size,
    )
