"""Records the Triton launches that real models would make, on tensors without values."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, int32, int64

from surefoot.kernels.experts import ExpertsSpec, ExpertWeights, Routing
from surefoot.kernels.quantization import INT8
from surefoot.kernels.random_weights import SAMPLE_SPECS, random_quantized
from surefoot.kernels.recurrent import DeltaRuleSpec, ShortConvSpec
from surefoot.kernels.triton.attention import TritonAttention
from surefoot.kernels.triton.launch import Launch, build_key, handled_by
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.triton.verify import verify
from surefoot.kernels.types import SILU, AttentionSpec, Bias, Masks, Norm, PagedBatch, Penalties, Rule, VerifyBatch
from surefoot.kernels.weights import LinearWeight
from surefoot.structured.tokens.bitmask import mask_words

_META = torch.device("meta")
_CONTEXT_LENGTH = 8192


class _ModelShape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    has_qk_norm: bool = False


_MODELS = (
    _ModelShape(4096, 14336, 32, 8, 128, torch.bfloat16),  # Llama 3 8B
    _ModelShape(5120, 17408, 40, 8, 128, torch.float16, has_qk_norm=True),  # Qwen3 14B
    _ModelShape(2560, 10240, 8, 4, 256, torch.bfloat16, has_qk_norm=True),  # Gemma 3 4B
    _ModelShape(576, 1536, 9, 3, 64, torch.float32),  # SmolLM2 135M
)
_VOCAB_SIZES = (128_256, 151_665)  # Llama 3's, and Qwen2.5's, which is odd and so gets no vector loads
_PASS_ROWS = (1, 32, 512)  # between them, every tile shape of the GEMMs and of attention
_PACKED_CASES = (  # a format, a dtype and rows: between them, every tile shape and each way to decode an integer
    ("q4_k", torch.bfloat16, 1),
    ("q5_0", torch.float16, 64),
    ("mxfp4", torch.bfloat16, 32),
    ("fp8", torch.bfloat16, 1),
    ("awq", torch.float16, 512),
)
_EXPERT_CASES = (  # a format or None for dense, a dtype and rows: between them, the smallest and the largest tile
    (None, torch.bfloat16, 1),
    (None, torch.bfloat16, 2048),
    ("q4_k", torch.bfloat16, 2048),
)


def _meta(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor without values. Compiling depends only on shapes and dtypes, so one may fill several arguments."""
    return torch.empty(shape, dtype=dtype, device=_META)


def _batch(rows: int) -> PagedBatch:
    indices = _meta(rows, dtype=int64)
    return PagedBatch(indices, indices, indices, _meta(65, 512, dtype=int64), [rows], _CONTEXT_LENGTH)


def _launch_layer_kernels(model: _ModelShape, kernels: TritonKernels) -> None:
    dense = LinearWeight(_meta(model.intermediate_size, model.hidden_size, dtype=model.dtype))
    for weight in (dense, dense.quantized(INT8, _META)):
        layer = kernels.linear(weight, gate=weight)
        for rows in _PASS_ROWS:
            layer(_meta(rows, model.hidden_size), Norm(_meta(model.hidden_size), 1e-5))

    norm = Norm(_meta(model.head_dim), 1e-6) if model.has_qk_norm else None
    rope = _meta(_CONTEXT_LENGTH, model.head_dim)
    spec = AttentionSpec(model.heads, model.kv_heads, model.head_dim, rope, _CONTEXT_LENGTH, norm, norm)
    attention = kernels.attention(spec, 99, model.dtype)
    for rows in _PASS_ROWS:
        qkv = _meta(rows, (model.heads + 2 * model.kv_heads) * model.head_dim)
        attention(qkv, _batch(rows))


def _launch_packed_kernels(kernels: TritonKernels) -> None:
    inputs = _MODELS[0].hidden_size
    for name, dtype, rows in _PACKED_CASES:
        layer = kernels.linear(LinearWeight(random_quantized(SAMPLE_SPECS[name], 16, inputs, dtype)))
        layer(_meta(rows, inputs))
    layer.embed(_meta(8, dtype=int64))


def _launch_attention_variants(kernels: TritonKernels) -> None:
    """The attention of the newer families, in prefill, whose tiles need the most registers."""

    def spec(heads: int, kv_heads: int, head_dim: int, rotated: int) -> AttentionSpec:
        norm = Norm(_meta(head_dim), 1e-6)
        return AttentionSpec(heads, kv_heads, head_dim, _meta(_CONTEXT_LENGTH, rotated), _CONTEXT_LENGTH, norm, norm)

    rows = max(_PASS_ROWS)
    for variant in (
        replace(spec(16, 2, 256, 64), has_output_gate=True),  # Qwen3.5 35B
        replace(spec(32, 4, 512, 128), norms_values=True),  # Gemma 4 31B
        replace(spec(64, 8, 64, 64), sinks=_meta(64), soft_cap=50.0),  # gpt-oss, with Gemma 2's cap
        replace(spec(32, 8, 128, 128), is_causal=False),  # a DFlash head
        spec(0, 8, 128, 128),  # its context
    ):
        attention = kernels.attention(variant, 99, torch.bfloat16)
        assert isinstance(attention, TritonAttention)
        batch = _batch(rows)
        attention.run(_meta(rows, sum(variant.input_heads) * variant.head_dim), batch, attention.plan(batch)[-1:])


def _launch_recurrent_kernels(kernels: TritonKernels) -> None:
    """The convolution of LFM2 1.2B, and the delta rule of Qwen3.5 35B."""
    kernels.short_conv(ShortConvSpec(_meta(3, 2048), _meta(2048)), 99)(_meta(8, 3 * 2048), _batch(8))
    norm = Norm(_meta(128), 1e-6)
    spec = DeltaRuleSpec(16, 32, 128, 128, _meta(4, 8192), _meta(32), _meta(32), norm, False, max_unconfirmed=16)
    kernels.delta_rule(spec, 64, 64)(_meta(8, spec.output_width + spec.ring_width), _batch(8))


def _launch_expert_kernels(name: str | None, dtype: torch.dtype, rows: int, kernels: TritonKernels) -> None:
    """The routed experts of Qwen3.5 35B, with biases. Only one is held, as each takes time to pack."""
    hidden_size = 2048
    size = 512

    def weight(outputs: int, inputs: int) -> LinearWeight:
        if name is None:
            return LinearWeight(_meta(outputs, inputs, dtype=dtype), _meta(outputs))
        one_row = random_quantized(SAMPLE_SPECS[name], 1, inputs, dtype).to(_META)
        return LinearWeight(one_row[_meta(outputs, dtype=int64)], _meta(outputs))

    expert = ExpertWeights(weight(size, hidden_size), weight(size, hidden_size), weight(hidden_size, size))
    routing = Routing(256, 8, has_shared_expert=True)
    router = LinearWeight(_meta(routing.num_logits, hidden_size, dtype=dtype))
    norm = Norm(_meta(hidden_size), 1e-6)
    kernels.experts(ExpertsSpec(routing, router, norm, norm, SILU, [0], lambda _: expert))(_meta(rows, hidden_size))


def _launch_family_kernels(kernels: TritonKernels) -> None:
    """The ops that Llama lacks."""
    _launch_attention_variants(kernels)
    _launch_recurrent_kernels(kernels)
    for name, dtype, rows in _EXPERT_CASES:
        _launch_expert_kernels(name, dtype, rows, kernels)
    x = _meta(8, 5376)  # Gemma 4 31B
    kernels.rms_norm(x, Norm(x[0], 1e-6), x)
    kernels.soft_cap(_meta(8, 262_144), 30.0)


def _launch_sampling_kernels(vocab_size: int, kernels: TritonKernels) -> None:
    logits = _meta(8, vocab_size)
    ids = _meta(8, dtype=int64)
    table = _meta(8, 4, dtype=int64)
    flags = _meta(8, dtype=torch.bool)
    counts = _meta(8, vocab_size, dtype=int32)
    masks = Masks(_meta(8, mask_words(vocab_size), dtype=int32), ids)
    kernels.adjust(logits, ids, masks, Bias(logits, flags), Penalties(logits, counts, table, flags, masks))
    kernels.truncate(logits, logits)
    kernels.log_softmax(logits)
    kernels.draw(logits, ids, ids, flags)
    verify(VerifyBatch(logits, table, table, ids, logits, table, ids, frozenset(Rule), ids, flags, table, table))
    kernels.prepare_inputs(table, ids, ids, ids, 8, 0)
    kernels.commit(table, ids, ids, table, ids, (counts, flags))
    kernels.find_ngram(table, ids, ids, 8, 2, 5)


def record_launches() -> dict[str, list[Launch]]:
    """Calls every op for each model, and returns a launch of each build that it would use, by the kernel's name."""
    launches: defaultdict[str, dict[Hashable, Launch]] = defaultdict(dict)

    def record(launch: Launch) -> None:
        launches[launch.kernel.__name__][build_key(launch)] = launch

    with handled_by(record):
        for batch_invariant in (False, True):
            for model in _MODELS:
                _launch_layer_kernels(model, TritonKernels(_META, batch_invariant))
        _launch_packed_kernels(TritonKernels(_META, batch_invariant=False))
        _launch_family_kernels(TritonKernels(_META, batch_invariant=False))
        for vocab_size in _VOCAB_SIZES:
            _launch_sampling_kernels(vocab_size, TritonKernels(_META, batch_invariant=False))
    return {name: list(builds.values()) for name, builds in launches.items()}
