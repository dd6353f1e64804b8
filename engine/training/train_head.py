"""Trains an EAGLE-3 head: the target writes replies, the head is fitted to most of them and tried on the rest."""

import dataclasses
import gc
import hashlib
import json
import logging
import random
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch

from surefoot.engine.config import EngineConfig
from surefoot.engine.models.architecture import FAMILY_NAMES
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.startup.build import start_engine, usable_vocab_size
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.engine.training.recorder import Recorder
from surefoot.errors import ModelError, OptionError, SurefootError
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.select import pick_device
from surefoot.progress import Meter
from surefoot.spec_decode.training.evaluation import Evaluation, evaluate
from surefoot.spec_decode.training.examples import Example
from surefoot.spec_decode.training.export import Origin, save_head
from surefoot.spec_decode.training.fitting import Fitting
from surefoot.spec_decode.training.network import Target
from surefoot.spec_decode.training.prompts import generated_prompts
from surefoot.spec_decode.training.settings import TrainingSettings
from surefoot.spec_decode.training.workspace import Group, Workspace
from surefoot.workloads import Row

# Shares of the time. What is left of the whole is for loading, the last replies and the evaluation.
_RECORDING, _WORKING = 0.6, 0.96
_HELD_OUT = 8, 40  # one in so many of the user's prompts, and of the generated ones
_MOST_HELD_OUT = 200
_OWN_WEIGHT = 2
_MOST_CACHED = 131_072  # tokens

Entry = tuple[Group, int, Row]


def train_head(
    model: str, rows: Sequence[Row], output: Path, config: EngineConfig, settings: TrainingSettings
) -> dict[str, Evaluation]:
    """Returns the held-out acceptance on the user's prompts and on the generated ones, where there are any."""
    checkpoint = Checkpoint(model, config.revision, config.trust_remote_code)
    if not checkpoint.is_native:
        raise ModelError(
            f"heads are trained for {FAMILY_NAMES} models, and {checkpoint.fallback_reason}; use a draft model"
        )
    if not checkpoint.tokenizer.chat_template:
        raise ModelError(f"{model!r} has no chat template to put the prompts in; give an instruct model")
    own = _distinct(rows, settings.seed)
    digest = hashlib.sha256(json.dumps([(row.messages, row.schema) for row in own]).encode()).hexdigest()
    identity = {"model": checkpoint.fingerprint, "seed": settings.seed, "set of prompts": digest}
    workspace = Workspace(output, identity | settings.model_dump(include={"max_tokens", "draft_vocab_size"}))
    workspace.note_recording(workspace.recording_seconds)
    _record(checkpoint, _entries(own, settings), workspace, config, settings)
    gc.collect()  # the engine and its recorder hold each other, and fitting needs their memory

    paths = workspace.examples("own") * _OWN_WEIGHT + workspace.examples("generated")
    if not paths:
        raise OptionError("no reply of two tokens or more was written to train on; give other prompts or more minutes")
    target = _target(checkpoint)
    device = pick_device(config.device, config.kernels)
    fitting = Fitting(target, paths, settings.draft_vocab_size, settings.seed, workspace.weights, device)
    whole = 60 * settings.minutes
    seconds = max(_WORKING * whole - workspace.recording_seconds, (_WORKING - _RECORDING) * whole / 2)
    with Meter("fitting") as meter:
        for progress in fitting.run(seconds, settings.epochs, settings.learning_rate):
            meter.show(progress.share, f"epoch {progress.epochs:.1f}, loss {progress.loss:.2f}")

    dtype, shape = checkpoint.stored_dtype, checkpoint.architecture
    classes = checkpoint.raw_config.get("architectures") or []
    origin = Origin(model, checkpoint.fingerprint, classes, shape.context_length, shape.vocab_size)
    save_head(output, fitting.head, target, origin, settings.num_speculative_tokens, dtype)
    for weight in fitting.head.parameters():  # what is evaluated is what was saved
        weight.data = weight.data.to(dtype).float()
    fitting.head.output_layer = target.output_layer[fitting.head.token_ids.cpu()].to(device, torch.float32)
    groups: dict[str, Group] = {"own": "own-held-out", "generated": "generated-held-out"}
    evaluations = {
        name: evaluate(fitting.head, map(Example.load, held_out), settings.num_speculative_tokens, settings.max_tokens)
        for name, group in groups.items()
        if (held_out := workspace.examples(group))
    }
    _write_held_out(output, _entries(own, settings), workspace)
    if not settings.keep_work:
        workspace.remove()
    return evaluations


def _distinct(rows: Sequence[Row], seed: int) -> list[Row]:
    """A repeat could be both trained on and held out. Shuffled, so that any part of a long file is like the whole."""
    distinct = list({json.dumps([row.messages, row.schema]): row for row in rows}.values())
    return random.Random(seed).sample(distinct, len(distinct))


def _entries(own: Sequence[Row], settings: TrainingSettings) -> Iterator[Entry]:
    def is_held_out(index: int, period: int) -> bool:
        return index % period == period - 1 and index < period * _MOST_HELD_OUT

    for index, row in enumerate(own):
        yield "own-held-out" if is_held_out(index, _HELD_OUT[0]) else "own", index, row
    for index, (text, schema) in enumerate(islice(generated_prompts(settings.seed), settings.generated)):
        row = Row(f"generated-{index}", "generated", [{"role": "user", "content": text}], schema)
        yield "generated-held-out" if is_held_out(index, _HELD_OUT[1]) else "generated", index, row


def _taps(depth: int) -> tuple[int, int, int]:
    """EAGLE-3's own, unless the model is so shallow that they would collide."""
    return (2, depth // 2, depth - 3) if depth > 6 else (0, depth // 2, depth)


def _record(
    checkpoint: Checkpoint,
    entries: Iterator[Entry],
    workspace: Workspace,
    config: EngineConfig,
    settings: TrainingSettings,
) -> None:
    budget, before = _RECORDING * 60 * settings.minutes, workspace.recording_seconds
    if before >= budget:
        return
    shape = checkpoint.architecture
    changes: dict[str, object] = {"speculative_config": None, "max_logprobs": -1}
    if not (config.num_kv_blocks or config.kv_cache_memory_bytes or config.gpu_memory_utilization):
        # This leaves room for the weights and the features.
        block_bytes = 4 * BLOCK_SIZE * len(shape.windows) * shape.kv_heads * shape.head_dim
        blocks = free_bytes(pick_device(config.device, config.kernels)) // 8 // block_bytes
        changes["num_kv_blocks"] = max(1, min(blocks, _MOST_CACHED // BLOCK_SIZE))
    engine = start_engine(checkpoint.name, config.model_copy(update=changes))
    recorder: Recorder[Entry] = Recorder(engine, _taps(len(shape.windows)), shape.hidden_size, settings.max_tokens)
    started = time.perf_counter() - before

    def wanted() -> Iterator[tuple[Entry, Row]]:
        for entry in (entry for entry in entries if not workspace.path_of(*entry[:2]).exists()):
            if time.perf_counter() - started > budget:
                return
            if not workspace.has_room:
                logging.getLogger("surefoot").warning("the disk is nearly full, so no more replies are written")
                return
            yield entry, entry[2]

    with Meter("writing replies") as meter:
        for count, ((group, index, row), example) in enumerate(recorder.record(wanted()), 1):
            if isinstance(example, SurefootError):
                logging.getLogger("surefoot").warning("prompt %r is left out: %s", row.id, example)
            elif example.reply_length > 1:
                example.save(workspace.path_of(group, index))
            workspace.note_recording(time.perf_counter() - started)
            meter.show(workspace.recording_seconds / budget, f"{count} written")


def _target(checkpoint: Checkpoint) -> Target:
    shape = checkpoint.architecture
    vocab_size = usable_vocab_size(checkpoint)
    return Target(
        taps=_taps(len(shape.windows)),
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        intermediate_size=shape.intermediate_size,
        norm_eps=shape.norm_eps,
        embedding=checkpoint.embedding_weight()[:vocab_size],
        output_layer=checkpoint.head_weight()[:vocab_size],
        final_norm=checkpoint.tensor("model.norm.weight", shape.hidden_size),
    )


def _write_held_out(output: Path, entries: Iterator[Entry], workspace: Workspace) -> None:
    """As a workload, so that `surefoot bench` can repeat the evaluation in the engine."""
    left = len(workspace.examples("own-held-out")) + len(workspace.examples("generated-held-out"))
    kept = (row for group, index, row in entries if "held-out" in group and workspace.path_of(group, index).exists())
    with (output / "held-out.jsonl").open("w") as file:
        for row in islice(kept, left):
            file.write(json.dumps({k: v for k, v in dataclasses.asdict(row).items() if v is not None}) + "\n")
