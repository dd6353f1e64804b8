"""Engines that do all the arithmetic of a full-size target and heads, and are steered to recorded replies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.generated import heads
from surefoot.engine.models.generated.full_size import GeneratedCheckpoint, weight_shapes
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.dflash.checkpoint import DFlashCheckpoint
from surefoot.engine.models.heads.eagle.checkpoint import EagleCheckpoint
from surefoot.engine.models.heads.loading import Head, load_head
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
from surefoot.sampling.pipeline import LogitRows
from surefoot.spec_decode.drafters.sampling import SamplingDrafter
from surefoot.spec_decode.types import DraftLogits, HiddenStateSink
from surefoot.structured.tokens.vocabulary import Vocabulary

CONFIG_NAMES = ("off", "auto", "head", "dspark")  # "head" is EAGLE-3's
HEAD_AGREEMENT = 0.72  # the share of tokens that either head gets right
HEAD_SIZE_RATIOS = {"head": 0.05, "dspark": 0.2}  # of the weights that a pass reads, to an 8B target's
DSPARK_BLOCK_SIZE = 7

_HEAD_METHODS = {"head": "eagle3", "dspark": "dspark"}
_EAGLE_VOCAB_SIZE = 32_000
_DSPARK_LAYERS = 5  # each with an aux hidden state of its own, as published
_MARKOV_RANK = 256
_WEIGHT_STD = 0.02
_NUM_BLOCKS = 2048  # 32k tokens, which is 4 GB for an 8B model
_STEERING_BOOST = 100.0  # far above any logit that random weights give, and any penalty


def speculative_config(name: str) -> dict[str, Any] | None:
    """The config of one of `CONFIG_NAMES`. Requests recur, so drafting from earlier replies is turned off."""
    method = {"method": _HEAD_METHODS[name], "model": "generated"} if name in _HEAD_METHODS else {"method": "auto"}
    return None if name == "off" else method | {"suffix_history_tokens": 0}


class _SteeredTarget:
    """A target whose hidden states have one more column: the token that its logits are to favour."""

    def __init__(self, network: Decoder, script: Script) -> None:
        self._network = network
        self._script = script
        self.width = network.width + 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        next_tokens = self._script.tokens(batch.slots, batch.positions + 1)
        return torch.cat([self._network.forward(tokens, batch, sink), next_tokens[:, None]], dim=1)

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        logits = self._network.logits(hidden[:, :-1].contiguous(), wanted)
        return logits.scatter_(1, hidden[:, -1:].long(), _STEERING_BOOST)


def _steer(drafter: SamplingDrafter, script: Script) -> None:
    """Makes the drafter's logits favour the script's guesses. Its estimate of acceptance is noise, so it goes."""
    logits_of = drafter.logits

    def steered(rows: LogitRows) -> DraftLogits:
        guesses = script.guesses(rows, HEAD_AGREEMENT)
        return DraftLogits(logits_of(rows).logits.scatter_(1, guesses[:, None], _STEERING_BOOST))

    drafter.logits = steered  # type: ignore[method-assign]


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
            head = self._load_head(name) if name in _HEAD_METHODS else None
            drafter = make_drafter(config.speculative_config, state, head, config.max_num_batched_tokens)
            if isinstance(drafter, SamplingDrafter):
                _steer(drafter, script)
            ratio = HEAD_SIZE_RATIOS.get(name, 0)
            proposer = speculation.make_proposer(config, state, drafter, ratio, self._tokenizer, self._vocabulary)
        drafts = speculation.make_draft_buffer(config, state, proposer)
        target = cast(Decoder, _SteeredTarget(self._target, script))
        runner = ModelRunner(target, state, drafts, proposer, config.max_num_batched_tokens)
        runner.allocate_cache(CacheSize(_NUM_BLOCKS))
        stop_ids = frozenset([stop_token])
        return assemble_engine(
            config, runner, self._tokenizer, self._vocabulary, stop_ids, self._context_length, CacheSize(_NUM_BLOCKS)
        )

    def _load_head(self, name: str) -> Head:
        folder = self._folder / name
        config = self._model_config
        checkpoint: HeadCheckpoint
        if name == "dspark":
            _save_random(folder, *_dspark_head(config), self._kernels.device)
            checkpoint = DFlashCheckpoint(folder, None, self._checkpoint)
        else:
            _save_random(folder, *_eagle_head(config), self._kernels.device)
            last_layer = config.num_hidden_layers - 1
            checkpoint = EagleCheckpoint(folder, None, self._checkpoint, "eagle3", [0, last_layer // 2, last_layer])
        return load_head(checkpoint, self._target, self._kernels, None)


def _save_random(folder: Path, config: dict[str, Any], shapes: heads.Shapes, device: torch.device) -> None:
    """A head with a draft vocabulary drafts the first token ids."""
    weights = heads.random_weights(shapes, _WEIGHT_STD, dtype=torch.bfloat16, device=device)
    if "draft_vocab_size" in config:
        weights["d2t"] = torch.zeros(config["draft_vocab_size"], dtype=torch.int64)
    heads.save_head(folder, config, weights)


def _dspark_head(target_config: Any) -> tuple[dict[str, Any], heads.Shapes]:
    num_layers = min(_DSPARK_LAYERS, target_config.num_hidden_layers)
    aux_layers = [index * target_config.num_hidden_layers // num_layers for index in range(num_layers)]
    sizes = {"num_hidden_layers": num_layers, "head_dim": target_config.head_dim, "markov_rank": _MARKOV_RANK}
    config = heads.dflash_config(target_config, "dspark", aux_layers, block_size=DSPARK_BLOCK_SIZE, **sizes)
    return config, heads.dflash_shapes(config)


def _eagle_head(target_config: Any) -> tuple[dict[str, Any], heads.Shapes]:
    width = target_config.hidden_size
    draft_vocab_size = min(_EAGLE_VOCAB_SIZE, target_config.vocab_size // 2)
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
    return target_config.to_dict() | {"num_hidden_layers": 1, "draft_vocab_size": draft_vocab_size}, shapes
