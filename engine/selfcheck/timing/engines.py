"""Engines that do all the arithmetic of a full-size target and head, and are steered to recorded replies."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.generated.full_size import GeneratedCheckpoint, weight_shapes
from surefoot.engine.models.heads.eagle.checkpoint import EagleCheckpoint
from surefoot.engine.models.heads.eagle.network import EagleHead
from surefoot.engine.selfcheck.timing.recording import RecordedReply, Script
from surefoot.engine.startup import speculation
from surefoot.engine.startup.build import assemble_engine, make_device_state
from surefoot.engine.startup.drafter import make_drafter
from surefoot.engine.worker.model_runner import ModelRunner
from surefoot.kernels.paging import CacheSize
from surefoot.kernels.runtime.cuda_graphs import CudaCapture
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import Masks, PagedBatch
from surefoot.spec_decode.drafters.eagle import EagleDrafter
from surefoot.spec_decode.types import HiddenStateSink
from surefoot.structured.tokens.vocabulary import Vocabulary

CONFIG_NAMES = ("off", "auto", "head")
HEAD_AGREEMENT = 0.72  # the share of tokens that the head gets right
HEAD_SIZE_RATIO = 0.05  # of an EAGLE-3 head's weights to an 8B target's

_HEAD_VOCAB_SIZE = 32_000
_NUM_BLOCKS = 2048  # 32k tokens, which is 4 GB for an 8B model
_STEERING_BOOST = 100.0  # far above any logit that random weights give, and any penalty


def speculative_config(name: str) -> dict[str, Any] | None:
    """The config of one of `CONFIG_NAMES`. Requests recur, so drafting from earlier replies is turned off."""
    method = {"method": "eagle3", "model": "generated"} if name == "head" else {"method": "auto"}
    return None if name == "off" else method | {"suffix_history_tokens": 0}


class _Steered:
    """A network whose hidden states have one more column: the token that its logits are to favour."""

    def __init__(self, network: Any, script: Script) -> None:
        self._network = network
        self._script = script
        self.width = network.width + 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        logits: Tensor = self._network.logits(hidden[:, :-1].contiguous(), wanted)
        return logits.scatter_(1, hidden[:, -1:].long(), _STEERING_BOOST)


class _SteeredTarget(_Steered):
    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        next_tokens = self._script.tokens(batch, lookahead=1)
        return torch.cat([self._network.forward(tokens, batch, sink), next_tokens[:, None]], dim=1)


class _SteeredHead(_Steered):
    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor:
        guesses = self._script.guesses(batch, lookahead=2, agreement=HEAD_AGREEMENT)
        return torch.cat([self._network.forward(tokens, features, batch), guesses[:, None]], dim=1)

    def feedback(self, hidden: Tensor) -> Tensor:
        return cast(Tensor, self._network.feedback(hidden[:, :-1]))


class SteeredEngines:
    """Starts one engine after another on the same weights. Starting one ends the use of the one before."""

    def __init__(
        self, folder: Path, device: torch.device, model_config: Any, tokenizer: Any, replies: Sequence[RecordedReply]
    ) -> None:
        self._folder = folder
        self._model_config = model_config
        self._tokenizer = tokenizer
        self._replies = replies
        self._kernels = select_kernels(device, "auto")
        self._vocabulary = Vocabulary.of(tokenizer, model_config.vocab_size)
        self._context_length = model_config.max_position_embeddings
        model_config.save_pretrained(folder / "target")
        tokenizer.save_pretrained(folder / "target")
        self._checkpoint = GeneratedCheckpoint(folder / "target", device)
        vocab_size = model_config.vocab_size
        self._target = Decoder(self._checkpoint, self._kernels, torch.bfloat16, vocab_size, self._context_length)

    def start(self, name: str) -> Engine:
        kernels = self._kernels
        options: dict[str, Any] = {"speculative_config": speculative_config(name)}
        config = EngineConfig(**options).with_device_defaults(is_gpu=kernels.device.type == "cuda")
        capture = CudaCapture() if kernels.supports_cuda_graphs else None
        timeline = Timeline(kernels.device)
        state = make_device_state(config, kernels, timeline, capture, self._context_length, self._vocabulary.size)
        stop_token = self._tokenizer.eos_token_id
        script = Script(self._replies, stop_token, state.slot_state)
        proposer = None
        if config.speculative_config is not None:
            drafter = make_drafter(config.speculative_config, state, None, config.max_num_batched_tokens)
            if name == "head":
                head = cast(EagleHead, _SteeredHead(self._head, script))
                drafter = EagleDrafter(head, state, 2 * config.max_num_batched_tokens)
            ratio = HEAD_SIZE_RATIO if name == "head" else 0
            proposer = speculation.make_proposer(config, state, drafter, ratio, self._tokenizer, self._vocabulary)
        drafts = speculation.make_draft_buffer(config, state, proposer)
        target = cast(Decoder, _SteeredTarget(self._target, script))
        runner = ModelRunner(target, state, drafts, proposer, config.max_num_batched_tokens)
        runner.allocate_cache(CacheSize(_NUM_BLOCKS))
        stop_ids = frozenset([stop_token])
        return assemble_engine(
            config, runner, self._tokenizer, self._vocabulary, stop_ids, self._context_length, CacheSize(_NUM_BLOCKS)
        )

    @cached_property
    def _head(self) -> EagleHead:
        folder = self._folder / "head"
        _save_head(folder, self._model_config, self._kernels.device)
        last_layer = self._model_config.num_hidden_layers - 1
        checkpoint = EagleCheckpoint(folder, None, self._checkpoint, "eagle3", [0, last_layer // 2, last_layer], None)
        return EagleHead(checkpoint, self._target, self._kernels)


def _save_head(folder: Path, target_config: Any, device: torch.device) -> None:
    """Saves an EAGLE-3 head with random weights, in the published layout. It drafts the first token ids."""
    width = target_config.hidden_size
    draft_vocab_size = min(_HEAD_VOCAB_SIZE, target_config.vocab_size // 2)
    shapes = {
        name.replace("model.layers.0.", "midlayer."): list(shape)
        for name, shape in weight_shapes(target_config).items()
        if name.startswith("model.layers.0.")
    }
    for projection in "qkv":  # attention reads the embedding and the feature side by side
        shapes[f"midlayer.self_attn.{projection}_proj.weight"][1] = 2 * width
    shapes["midlayer.hidden_norm.weight"] = shapes["norm.weight"] = [width]
    shapes["fc.weight"] = [width, 3 * width]
    shapes["lm_head.weight"] = [draft_vocab_size, width]
    weights = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device).normal_("norm" in name, 0.02).cpu()
        for name, shape in shapes.items()
    }
    weights["d2t"] = torch.zeros(draft_vocab_size, dtype=torch.int64)
    weights["t2d"] = torch.arange(target_config.vocab_size) < draft_vocab_size
    folder.mkdir()
    config = target_config.to_dict() | {"num_hidden_layers": 1, "draft_vocab_size": draft_vocab_size}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
