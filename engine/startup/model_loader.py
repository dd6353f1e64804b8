"""Loads the target and the drafter: decides their dtype and quantization, and which code runs them on which ranks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from surefoot.engine.config import EngineConfig
from surefoot.engine.distributed.leader import TensorParallelStack
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.distributed.shard import ShardConfig
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.loading import Head, load_head
from surefoot.engine.models.heads.vocabulary import vocab_weights_beyond_file
from surefoot.engine.models.layers.cache import CacheUse
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.model_files import ModelWeights
from surefoot.engine.models.widened import WidenedModel
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.errors import ModelError, OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import INT8, QUANT_SPECS, QuantSpec
from surefoot.spec_decode.config import MAX_TUNED_DRAFT_LEN
from surefoot.spec_decode.drafters.draft_model import DraftModel

DrafterFiles = Checkpoint | HeadCheckpoint

_EXPERTS_SHARE_OF_WEIGHTS = 0.93  # about, in published mixtures of experts


def check_quantization(kernels: Kernels, config: EngineConfig) -> None:
    """Refuses a quantized target on a backend that is made for one dtype."""
    if kernels.required_dtype is not None and config.quantization:
        raise _required_dtype_error(kernels, "remove quantization, or set kernels to auto")


def check_can_run(checkpoint: Checkpoint) -> None:
    """Refuses a model that the kernels cannot run, as far as that can be told without its weights."""
    _ = checkpoint.dims
    if not checkpoint.is_native:
        from surefoot.engine.models.transformers_backend.dry_run import dry_run  # imported late, as it takes seconds

        dry_run(checkpoint)


def active_expert_share(files: DrafterFiles | None) -> float:
    """The share of a model's experts that one token uses. It is 1 for a dense model, or where it is not known."""
    if files is None or (isinstance(files, Checkpoint) and not files.is_native):
        return 1.0
    experts = files.architecture.experts
    return 1.0 if experts is None else experts.top_k / experts.num_experts


def _share_read_per_token(files: DrafterFiles) -> float:
    return 1 - _EXPERTS_SHARE_OF_WEIGHTS * (1 - active_expert_share(files))


def _required_dtype_error(kernels: Kernels, advice: str) -> OptionError:
    dtype_name = str(kernels.required_dtype).removeprefix("torch.")
    return OptionError(f"the {kernels.name} kernels need {dtype_name} weights; {advice}")


def _loaded_bytes(files: ModelWeights, stored: torch.dtype, dtype: torch.dtype, quant: QuantSpec | None) -> float:
    """The weights' size in memory. Those that are stored quantized keep theirs, and the others go from `stored`."""
    packed_bytes = files.weights.packed_nbytes
    bytes_per_weight = dtype.itemsize if quant is None else quant.bits / 8
    return packed_bytes + (files.weights.nbytes - packed_bytes) * bytes_per_weight / stored.itemsize


def _already_quantized_error(name: str, option: str) -> OptionError:
    return OptionError(f"{name!r} is quantized already, and is never rounded again; remove {option}")


@dataclass(frozen=True)
class ModelLoader:
    """Loads the networks of one engine. Their caches are allocated later, once the memory that is left is known."""

    kernels: Kernels
    config: EngineConfig
    vocab_size: int
    context_length: int

    def load_target(
        self, target: Checkpoint, devices: Sequence[torch.device] | None
    ) -> tuple[LanguageModel, Ranks | None]:
        """With `devices`, the layers are sharded over one rank on each, and the other ranks are returned too."""
        if target.weights.is_quantized:
            if self.config.quantization:
                raise _already_quantized_error(target.name, "quantization")
            if self.kernels.required_dtype is not None:
                raise _required_dtype_error(self.kernels, f"set kernels to auto, as {target.name!r} is quantized")
        if devices:
            return self._load_sharded(target, devices)
        return self._load_model(target, self._target_quant, is_target=True), None

    def load_drafter(self, files: DrafterFiles, target: LanguageModel) -> DraftModel | Head:
        if isinstance(files, HeadCheckpoint):
            self._check_free_memory(files.name, files.weights.nbytes)
            return load_head(files, target, self.kernels, self._drafter_quant(files))
        model = self._load_model(files, self._drafter_quant(files), is_target=False)
        return model if model.vocab_size == self.vocab_size else WidenedModel(model, self.vocab_size)

    def drafter_size_ratio(self, drafter: DrafterFiles, target: Checkpoint) -> float:
        """Estimates the weights that a token of the drafter reads, as a share of those that one of the target does."""
        target_bytes = _loaded_bytes(target, target.stored_dtype, self._dtype(target), self._target_quant)
        like = drafter if isinstance(drafter, Checkpoint) else target  # a head takes its target's dtype
        quant = self._drafter_quant(drafter)
        drafter_bytes = _loaded_bytes(drafter, like.stored_dtype, self._dtype(like), quant)
        drafter_bytes *= _share_read_per_token(drafter)
        if isinstance(drafter, HeadCheckpoint):
            is_packed = quant is not None or drafter.weights.is_quantized or target.weights.is_quantized
            drafter_bytes += vocab_weights_beyond_file(drafter) * (1 if is_packed else self._dtype(target).itemsize)
        return drafter_bytes / (target_bytes * _share_read_per_token(target))

    @property
    def _target_quant(self) -> QuantSpec | None:
        return None if self.config.quantization is None else QUANT_SPECS[self.config.quantization]

    def _drafter_quant(self, drafter: ModelWeights) -> QuantSpec | None:
        """By default a drafter is int8 where that is known to be faster, and otherwise is stored as the target is."""
        assert self.config.speculative_config is not None
        choice = self.config.speculative_config.quantization
        if drafter.weights.is_quantized:
            if choice in QUANT_SPECS:
                raise _already_quantized_error(drafter.name, "quantization from speculative_config")
            return None
        if choice == "auto":
            return INT8 if self.kernels.int8_is_faster else self._target_quant
        return None if choice == "none" else QUANT_SPECS[choice]

    def _load_model(self, checkpoint: Checkpoint, quant: QuantSpec | None, is_target: bool) -> LanguageModel:
        dtype = self._choose_dtype(checkpoint, quant)
        context_length = min(self.context_length, checkpoint.dims.context_length)
        vocab_size = min(self.vocab_size, checkpoint.dims.vocab_size)
        if checkpoint.is_native:
            cache_use = self._cache_use(is_target)
            return Decoder(checkpoint, self.kernels, dtype, vocab_size, context_length, quant, cache_use=cache_use)
        # Imported late, as it takes seconds.
        from surefoot.engine.models.transformers_backend.decoder import TransformersDecoder

        model = TransformersDecoder(checkpoint, self.kernels, dtype, vocab_size, context_length, quant)
        if is_target and not model.is_batch_invariant:
            self._report_batch_dependence(checkpoint.name)
        return model

    def _cache_use(self, is_target: bool) -> CacheUse:
        """The rings of recurrent layers have one size for every draft length that the tuner could choose."""
        speculative = self.config.speculative_config
        draft_len = max(MAX_TUNED_DRAFT_LEN, (speculative and speculative.num_speculative_tokens) or 0)
        if is_target:
            return CacheUse(frees_windows=True, max_unconfirmed=draft_len)
        return CacheUse(max_unconfirmed=2 * draft_len + 1)  # a drafter also runs the tokens of a step in flight

    def _report_batch_dependence(self, name: str) -> None:
        """Refuses if batch invariance was asked for, and warns if the kernels would otherwise have given it."""
        fault = f"the code of {name!r} rounds a token's sums differently in different batches"
        if self.config.batch_invariant:
            raise OptionError(f"{fault}; leave out batch_invariant")
        if self.kernels.is_batch_invariant:
            logging.getLogger("surefoot").warning("%s, so one seed may not give one answer", fault)

    def _load_sharded(self, target: Checkpoint, devices: Sequence[torch.device]) -> tuple[Decoder, Ranks]:
        quant = self._target_quant
        dtype = self._choose_dtype(target, quant, num_devices=len(set(devices)))
        shard_config = ShardConfig(
            world_size=len(devices),
            weights_path=target.weights_path(),
            architecture=target.architecture,
            kernels=self.kernels.name,
            batch_invariant=self.config.batch_invariant,
            dtype=dtype,
            quant=quant,
            context_length=self.context_length,
            cache_use=self._cache_use(is_target=True),
            weights=None if target.adapter is None else target.weights,
        )
        stack = TensorParallelStack(shard_config, target.weights, self.kernels, devices)
        try:
            decoder = Decoder(target, self.kernels, dtype, self.vocab_size, self.context_length, quant, stack)
        except BaseException:
            stack.ranks.close()
            raise
        return decoder, stack.ranks

    def _choose_dtype(self, checkpoint: Checkpoint, quant: QuantSpec | None, num_devices: int = 1) -> torch.dtype:
        """Resolves the `dtype` option. Refuses a dtype that the kernels cannot take, or the memory cannot hold."""
        dtype = self._dtype(checkpoint)
        has_float_weights = quant is None and not checkpoint.weights.is_quantized
        if has_float_weights and self.kernels.required_dtype not in (None, dtype):
            raise _required_dtype_error(self.kernels, "set dtype to that, or kernels to auto")
        needed = _loaded_bytes(checkpoint, checkpoint.stored_dtype, dtype, quant)
        self._check_free_memory(checkpoint.name, needed / num_devices)
        if warning := checkpoint.weights.expansion_warning(dtype):
            logging.getLogger("surefoot").warning("%s", warning)
        return dtype

    def _dtype(self, checkpoint: Checkpoint) -> torch.dtype:
        return checkpoint.stored_dtype if self.config.dtype == "auto" else getattr(torch, self.config.dtype)

    def _check_free_memory(self, name: str, needed: float) -> None:
        free = free_bytes(self.kernels.device)
        if needed > free:
            raise ModelError(
                f"{name!r} needs {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB is free; "
                "free some memory, or choose a smaller model or dtype"
            )
