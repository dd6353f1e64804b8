"""Compiles every Triton kernel for given GPUs, as real models would launch it. No GPU is needed."""

import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, int32, int64
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.kernels import triton as triton_package
from surefoot.kernels.quantization import INT8
from surefoot.kernels.triton.launch import Launch, handled_by
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.triton.verify import verify
from surefoot.kernels.types import AttentionSpec, Bias, Masks, Norm, PagedBatch, Penalties, Rule, VerifyBatch
from surefoot.kernels.weights import LinearWeight
from surefoot.structured.tokens.bitmask import mask_words

_META = torch.device("meta")
_CONTEXT_LENGTH = 8192
_WARP_SIZE = 32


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
    _ModelShape(576, 1536, 9, 3, 64, torch.float32),  # SmolLM2 135M
)
_VOCAB_SIZES = (128_256, 151_665)  # Llama 3's, and Qwen2.5's, which is odd and so gets no vector loads
_QUERY_LENGTHS = ([1], [1] * 128, [8], [512] * 8)  # decoding with the keys split and not, verification, and prefill


def _meta(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor without values. Compiling depends only on shapes and dtypes, so one may fill several arguments."""
    return torch.empty(shape, dtype=dtype, device=_META)


def _launch_layer_kernels(model: _ModelShape, kernels: TritonKernels) -> None:
    dense = LinearWeight(_meta(model.intermediate_size, model.hidden_size, dtype=model.dtype))
    for weight in (dense, dense.quantized(INT8, _META)):
        kernels.linear(weight, gate=weight)(_meta(8, model.hidden_size), Norm(_meta(model.hidden_size), 1e-5))

    norm = Norm(_meta(model.head_dim), 1e-6) if model.has_qk_norm else None
    rope = _meta(_CONTEXT_LENGTH, model.head_dim)
    spec = AttentionSpec(model.heads, model.kv_heads, model.head_dim, rope, _CONTEXT_LENGTH, norm, norm)
    attention = kernels.attention(spec, 99, model.dtype)
    indices = _meta(8, dtype=int64)
    block_table = _meta(65, 512, dtype=int64)
    for lengths in _QUERY_LENGTHS:
        qkv = _meta(sum(lengths), (model.heads + 2 * model.kv_heads) * model.head_dim)
        attention(qkv, PagedBatch(indices, indices, indices, block_table, lengths, _CONTEXT_LENGTH))


def _launch_sampling_kernels(vocab_size: int, kernels: TritonKernels) -> None:
    logits = _meta(8, vocab_size)
    ids = _meta(8, dtype=int64)
    table = _meta(8, 4, dtype=int64)
    flags = _meta(8, dtype=torch.bool)
    counts = _meta(8, vocab_size, dtype=int32)
    masks = Masks(_meta(8, mask_words(vocab_size), dtype=int32), ids)
    kernels.adjust(logits, ids, masks, None, None)
    kernels.adjust(logits, ids, masks, Bias(logits, flags), Penalties(logits, counts, table, flags, masks))
    kernels.truncate(logits, logits)
    kernels.log_softmax(logits)
    kernels.draw(logits, ids, ids, flags)
    verify(VerifyBatch(logits, table, table, ids, logits, table, ids, frozenset(Rule), ids, flags, table, table))
    kernels.prepare_inputs(table, ids, ids, ids, 8, 0)
    kernels.commit(table, ids, ids, table, ids, None)
    kernels.commit(table, ids, ids, table, ids, (counts, flags))
    kernels.find_ngram(table, ids, ids, 8, 2, 5)


def _record_launches() -> dict[str, list[Launch]]:
    """Calls every op for each model, and returns the launches that it would make, by the kernel's name."""
    launches: defaultdict[str, list[Launch]] = defaultdict(list)
    with handled_by(lambda launch: launches[launch.kernel.__name__].append(launch)):
        for batch_invariant in (False, True):
            for model in _MODELS:
                _launch_layer_kernels(model, TritonKernels(_META, batch_invariant))
        for vocab_size in _VOCAB_SIZES:
            _launch_sampling_kernels(vocab_size, TritonKernels(_META, batch_invariant=False))
    return launches


class _FakeDriver:
    """As much of a GPU driver as Triton needs in order to compile."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> str:
        """Triton caches compiled kernels by device, so each capability poses as a device of its own."""
        return f"sm_{self._capability}"

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, _WARP_SIZE)


class _ResourceUsage(NamedTuple):
    registers: int
    shared_bytes: int
    spilled_bytes: int


def _compile(launch: Launch) -> Any:
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def _resource_usage(compiled: Any) -> _ResourceUsage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return _ResourceUsage(figures["REG"], compiled.metadata.shared, figures["STACK"] + figures["LOCAL"])


def _check_kernel(launches: list[Launch], capability: int, shared_limit: int) -> str:
    """Compiles one kernel's launches, and checks that none spills registers or needs too much shared memory."""
    driver.set_active(_FakeDriver(capability))
    try:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            distinct = {compiled.hash: compiled for compiled in pool.map(_compile, launches)}
            usages = list(pool.map(_resource_usage, distinct.values()))
    finally:
        driver.set_active(None)
    registers = max(usage.registers for usage in usages)
    shared = max(usage.shared_bytes for usage in usages)
    spilled = max(usage.spilled_bytes for usage in usages)
    expect(shared <= shared_limit, f"at most {shared_limit} bytes of shared memory, not {shared}")
    expect(not spilled, f"no spills, not {spilled} bytes")
    return f"{len(usages)} builds, up to {registers} registers and {shared / 1024:.0f} KB shared"


def _check_every_kernel_is_launched(launched: set[str]) -> None:
    sources = (path.read_text() for path in Path(triton_package.__file__).parent.glob("*.py"))
    defined = {name for source in sources for name in re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)}
    expect(defined == launched, f"a configuration for {sorted(defined ^ launched)}")


def compile_checks(targets: dict[int, int]) -> Iterator[Check]:
    """`targets` maps each compute capability to the bytes of shared memory that one program may have."""
    launches = _record_launches()
    yield Check("every kernel has a configuration", partial(_check_every_kernel_is_launched, set(launches)))
    for capability, shared_limit in targets.items():
        for name, kernel_launches in launches.items():
            yield Check(f"sm_{capability} {name}", partial(_check_kernel, kernel_launches, capability, shared_limit))
