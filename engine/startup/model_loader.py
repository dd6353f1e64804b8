"""Loads a model's weights, on whichever code runs it and over however many ranks."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch

from surefoot.engine.config import EngineConfig
from surefoot.engine.distributed.leader import LeadingLayers
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.distributed.shard import Split
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.eagle.checkpoint import HeadCheckpoint
from surefoot.engine.models.eagle.network import EagleHead
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.errors import ModelError, OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.cpu.bindings import AVX512_BF16


def check_room(files: ModelFiles, widening: float, device: torch.device) -> None:
    if (needed := files.weight_bytes * widening) > (free := free_bytes(device)):
        raise ModelError(
            f"{files.name!r} needs {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB is free; "
            "free some memory, or choose a smaller model or dtype"
        )


def check_quantization(kernels: Kernels, config: EngineConfig) -> None:
    if kernels.name == AVX512_BF16 and config.quantization:
        raise OptionError(
            f"the {AVX512_BF16} kernels need bfloat16 weights; remove quantization, or set kernels to auto"
        )


class ModelLoader(NamedTuple):
    kernels: Kernels
    config: EngineConfig
    vocab_size: int
    context_length: int

    def load_target(
        self, target: Checkpoint, devices: Sequence[torch.device] | None
    ) -> tuple[LanguageModel, Ranks | None]:
        as_int8 = self.config.quantization == "int8"
        return self.sharded(target, as_int8, devices) if devices else (self.whole(target, as_int8), None)

    def load_drafter(self, files: Checkpoint | HeadCheckpoint, target: LanguageModel) -> LanguageModel | EagleHead:
        if isinstance(files, HeadCheckpoint):
            check_room(files, 1, self.kernels.device)
            return EagleHead(files, target, self.kernels, self._drafts_in_int8)
        return self.whole(files, self._drafts_in_int8, is_drafter=True)

    def drafter_size_ratio(self, drafter: Checkpoint | HeadCheckpoint, target: Checkpoint) -> float:
        """The drafter's weights as a share of the target's, once both are loaded."""
        ratio = drafter.weight_bytes / target.weight_bytes
        return ratio * 2.0 ** ((self.config.quantization == "int8") - self._drafts_in_int8)

    @property
    def _drafts_in_int8(self) -> bool:
        """By default, where it is known to be faster, or where the target is."""
        assert self.config.speculative_config is not None
        if (choice := self.config.speculative_config.quantization) == "auto":
            return self.kernels.name.startswith("avx") or self.config.quantization == "int8"
        return choice == "int8"

    def whole(self, checkpoint: Checkpoint, as_int8: bool, is_drafter: bool = False) -> LanguageModel:
        dtype = self._dtype(checkpoint, as_int8)
        context = min(self.context_length, checkpoint.dims.context_length)
        if checkpoint.is_native:
            return Decoder(checkpoint, self.kernels, dtype, self.vocab_size, context, as_int8)
        from surefoot.engine.models.transformers_backend.decoder import TransformersDecoder  # late, as it takes seconds

        model = TransformersDecoder(checkpoint, self.kernels, dtype, self.vocab_size, context, as_int8)
        if not (model.is_row_invariant or is_drafter):
            fault = f"the code of {checkpoint.name!r} rounds a token's sums differently in different batches"
            if self.config.batch_invariant:
                raise OptionError(f"{fault}; leave out batch_invariant")
            if self.kernels.name not in ("triton", "reference"):  # which do not promise it
                logging.getLogger("surefoot").warning("%s, so one seed may not give one answer", fault)
        return model

    def sharded(self, target: Checkpoint, as_int8: bool, devices: Sequence[torch.device]) -> tuple[Decoder, Ranks]:
        kernels, context = self.kernels, self.context_length
        dtype = self._dtype(target, as_int8, share=1 / len(set(devices)))
        split = Split(
            size=len(devices),
            folder=target.fetched_folder(),
            shape=target.architecture,
            kernels=kernels.name,
            batch_invariant=self.config.batch_invariant,
            dtype=dtype,
            as_int8=as_int8,
            context_length=context,
        )
        layers = LeadingLayers(split, target, kernels, devices)
        try:
            return Decoder(target, kernels, dtype, self.vocab_size, context, as_int8, layers), layers.ranks
        except BaseException:
            layers.ranks.close()
            raise

    def _dtype(self, checkpoint: Checkpoint, as_int8: bool, share: float = 1) -> torch.dtype:
        """Refuses one that the kernels or the memory cannot take."""
        stored = checkpoint.stored_dtype
        dtype: torch.dtype = stored if self.config.dtype == "auto" else getattr(torch, self.config.dtype)
        if self.kernels.name == AVX512_BF16 and dtype != torch.bfloat16 and not as_int8:
            raise OptionError(f"the {AVX512_BF16} kernels need bfloat16 weights; set dtype to that, or kernels to auto")
        check_room(checkpoint, share * (1 if as_int8 else dtype.itemsize) / stored.itemsize, self.kernels.device)
        return dtype
