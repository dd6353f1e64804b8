"""Any decoder that transformers has code for, as a `LanguageModel`."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from surefoot.engine.models.dims import cannot_run
from surefoot.engine.models.hidden_states import HiddenStateSink
from surefoot.engine.models.transformers_backend.attention import IMPLEMENTATION, PagedCaches, Pass, UnfitError
from surefoot.engine.models.transformers_backend.invariance import RowInvariance
from surefoot.engine.models.transformers_backend.weights import pack
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import ModelError, one_line
from surefoot.kernels.base import Kernels
from surefoot.kernels.cpu.bindings import AVX512_BF16
from surefoot.kernels.types import Linear, Masks, Norm, PagedBatch

_PROBE_TOKENS = 12  # within one block
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.1  # as a share of the logits' spread


class TransformersDecoder:
    """The constructor's arguments are `Decoder`'s."""

    final_norm: Norm | None = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        vocab_size: int,
        context_length: int,
        as_int8: bool,
    ) -> None:
        self.dtype, self.vocab_size, self.context_length, self.is_int8 = dtype, vocab_size, context_length, as_int8
        # A float32 cache makes the probe sharper, but a GPU may lack the shared memory to attend to one.
        self._caches = PagedCaches(kernels, context_length, torch.float32 if kernels.device.type == "cpu" else dtype)
        with _quietly():
            model = _read(checkpoint, dtype)
            try:
                pack(model, kernels, as_int8)
                self._adopt(model, kernels)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:  # a model's code may fail in any way
                failure = f"its code fails on the paged kernels ({type(error).__name__}: {one_line(error)})"
                reason = str(error) if isinstance(error, UnfitError) else failure
                raise cannot_run(checkpoint.name, checkpoint.raw_config, reason) from error

    @torch.inference_mode()
    def _adopt(self, model: Any, kernels: Kernels) -> None:
        """Splits the model at its last hidden state, and tries it. A few tokens that come in two passes must give the
        logits of transformers' own attention, so whatever else carries state between tokens is found out here."""
        count = min(_PROBE_TOKENS, self.context_length)
        tokens = (torch.arange(count, device=kernels.device) * 37 + 11) % self.vocab_size
        expected = model(input_ids=tokens[None], use_cache=False).logits[0, :, : self.vocab_size]

        model.set_attn_implementation(IMPLEMENTATION)
        name, body = next((n, m) for n, m in model.named_children() if isinstance(m, transformers.PreTrainedModel))
        self._body = getattr(body, "decoder", body)
        self._top = copy.copy(model)
        self._top._modules = {**model._modules, name: _Bypass()}
        self.embedding: Linear = model.get_input_embeddings().weight.linear
        self.head: Linear = model.get_output_embeddings().weight.linear

        states = self._in_passes(tokens, (0, count // 2, count))
        if not self._caches.specs:
            raise UnfitError("its code does not use transformers' attention interface")
        self.width = states.shape[1]
        rounds = self.dtype != torch.float32 and (
            kernels.device.type != "cpu" or kernels.name in (AVX512_BF16, "triton")
        )
        error = (self.logits(states) - expected).norm() / (expected - expected.mean(1, keepdim=True)).norm()
        if not error <= (_ROUNDED_TOLERANCE if rounds else _TOLERANCE):
            raise UnfitError("its logits change when its tokens come through the paged cache")
        # On a GPU, torch's sums in the model's norms may change their order at any number of rows.
        self.is_row_invariant = kernels.device.type == "cpu" and states.equal(self._in_passes(tokens, (0, 1, count)))

    def _in_passes(self, tokens: Tensor, cuts: tuple[int, ...]) -> Tensor:
        zero, states = tokens.new_zeros(1), []
        for start, end in itertools.pairwise(cuts):
            batch = PagedBatch.of(zero[None], zero, zero + start, [end - start], len(tokens))
            states.append(self.forward(tokens[start:end], batch))
        return torch.cat(states)

    @property
    def block_bytes(self) -> int:
        return self._caches.block_bytes(self.dtype)

    def allocate_cache(self, num_blocks: int) -> None:
        self._caches.allocate(num_blocks, self.dtype)

    @torch.inference_mode()
    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        with RowInvariance():
            output = self._body(
                input_ids=tokens[None],
                position_ids=batch.positions[None],
                use_cache=False,
                output_hidden_states=sink is not None,
                surefoot_pass=Pass(self._caches, batch, itertools.count()),
            )
        if sink is not None:
            sink.write([output.hidden_states[boundary][0].contiguous() for boundary in sink.taps], batch)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    @torch.inference_mode()
    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """Through the model's own code, which may scale or cap them."""
        logits: Tensor = self._top(inputs_embeds=hidden[None], use_cache=False).logits
        return logits[0, :, : self.vocab_size].contiguous()


class _Output:
    """A model's output, of which every other field is absent."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getattr__(self, _: str) -> None:
        return None

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]


class _Bypass(nn.Module):
    """Stands in for a model's layers, so that what it is given goes straight to the output layer."""

    def forward(self, *_: object, inputs_embeds: Tensor, **__: object) -> _Output:
        return _Output(inputs_embeds)

    decoder = forward  # OPT and its kin have their layers one level down


def _read(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """transformers would make up the weights that are missing."""
    if "transformers_weights" in checkpoint.raw_config:  # it would read that file, even a pickle
        raise ModelError(
            f"the config of {checkpoint.name!r} names a weights file of its own, and only model.safetensors or its "
            "shards are read; remove transformers_weights from it"
        )
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.source,
            **checkpoint.origin,
            dtype=dtype,
            use_safetensors=True,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,  # so that they are reported below
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises many kinds
        raise ModelError(
            f"transformers cannot load {checkpoint.name!r} ({one_line(error)}); restore its files"
        ) from error
    model, report = loaded
    for kind, fault in {"missing": "lacks", "mismatched": "has another shape than its config gives for"}.items():
        for entry in sorted(report[f"{kind}_keys"]):
            raise ModelError(
                f"{checkpoint.name!r} {fault} the tensor {entry if isinstance(entry, str) else entry[0]!r}; "
                "use the config.json that was saved with these weights"
            )
    if spare := sorted(report["unexpected_keys"]):  # not refused, as many models ship layers for drafting
        message = "%r has %d tensors that its config has no place for, such as %r; they are left out"
        logging.getLogger("surefoot").warning(message, checkpoint.name, len(spare), spare[0])
    return model.eval()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Whatever matters of transformers' reports becomes an error of ours."""
    reports = transformers.logging
    verbosity, had_bars = reports.get_verbosity(), reports.is_progress_bar_enabled()
    reports.set_verbosity_error()
    reports.disable_progress_bar()
    try:
        yield
    finally:
        reports.set_verbosity(verbosity)
        if had_bars:
            reports.enable_progress_bar()
