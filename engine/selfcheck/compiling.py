"""Compiles every Triton kernel for given GPUs, as real models would launch it. No GPU is needed."""

import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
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
from surefoot.engine.selfcheck.pipelining import check_dequantizes_in_registers, check_pipelined
from surefoot.kernels import triton as triton_package
from surefoot.kernels.quantization import INT8
from surefoot.kernels.random_weights import SAMPLE_SPECS, random_quantized
from surefoot.kernels.triton.launch import WARP_SIZE, Launch, build_key, handled_by
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.triton.verify import verify
from surefoot.kernels.types import AttentionSpec, Bias, Masks, Norm, PagedBatch, Penalties, Rule, VerifyBatch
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


def _meta(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor without values. Compiling depends only on shapes and dtypes, so one may fill several arguments."""
    return torch.empty(shape, dtype=dtype, device=_META)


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
    block_table = _meta(65, 512, dtype=int64)
    for rows in _PASS_ROWS:
        indices = _meta(rows, dtype=int64)
        qkv = _meta(rows, (model.heads + 2 * model.kv_heads) * model.head_dim)
        attention(qkv, PagedBatch(indices, indices, indices, block_table, [rows], _CONTEXT_LENGTH))


def _launch_packed_kernels(kernels: TritonKernels) -> None:
    inputs = _MODELS[0].hidden_size
    for name, dtype, rows in _PACKED_CASES:
        layer = kernels.linear(LinearWeight(random_quantized(SAMPLE_SPECS[name], 16, inputs, dtype)))
        layer(_meta(rows, inputs))
    layer.embed(_meta(8, dtype=int64))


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


def _record_launches() -> dict[str, list[Launch]]:
    """Calls every op for each model, and returns a launch of each build that it would use, by the kernel's name."""
    launches: defaultdict[str, dict[Hashable, Launch]] = defaultdict(dict)

    def record(launch: Launch) -> None:
        launches[launch.kernel.__name__][build_key(launch)] = launch

    with handled_by(record):
        for batch_invariant in (False, True):
            for model in _MODELS:
                _launch_layer_kernels(model, TritonKernels(_META, batch_invariant))
        _launch_packed_kernels(TritonKernels(_META, batch_invariant=False))
        for vocab_size in _VOCAB_SIZES:
            _launch_sampling_kernels(vocab_size, TritonKernels(_META, batch_invariant=False))
    return {name: list(builds.values()) for name, builds in launches.items()}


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
        return GPUTarget("cuda", self._capability, WARP_SIZE)


class _ResourceUsage(NamedTuple):
    registers: int
    shared_bytes: int
    spilled_bytes: int


def _compile(launch: Launch) -> Any:
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def _compile_all(launches: list[Launch], capability: int) -> list[Any]:
    driver.set_active(_FakeDriver(capability))
    try:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(_compile, launches))
    finally:
        driver.set_active(None)


def _resource_usage(compiled: Any) -> _ResourceUsage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return _ResourceUsage(figures["REG"], compiled.metadata.shared, figures["STACK"] + figures["LOCAL"])


def _check_kernel(launches: list[Launch], capability: int, shared_limit: int) -> str:
    """Compiles one kernel's launches, and checks that none spills registers or needs too much shared memory."""
    usages = [_resource_usage(compiled) for compiled in _compile_all(launches, capability)]
    registers = max(usage.registers for usage in usages)
    shared = max(usage.shared_bytes for usage in usages)
    spilled = max(usage.spilled_bytes for usage in usages)
    expect(shared <= shared_limit, f"at most {shared_limit} bytes of shared memory, not {shared}")
    expect(not spilled, f"no spills, not {spilled} bytes")
    return f"{len(usages)} builds, up to {registers} registers and {shared / 1024:.0f} KB shared"


def _check_attention_is_pipelined(launches: list[Launch], capability: int) -> str:
    buffers = [check_pipelined(compiled.asm["ttgir"]) for compiled in _compile_all(launches, capability)]
    return f"{len(buffers)} builds, with at least {min(buffers)} buffers each for keys and values"


def _check_weights_stay_in_registers(launches: list[Launch], capability: int) -> str:
    for compiled in _compile_all(launches, capability):
        check_dequantizes_in_registers(compiled.asm["ttgir"])
    return f"{len(launches)} builds"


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
        check = partial(_check_attention_is_pipelined, launches["attention_kernel"], capability)
        yield Check(f"sm_{capability} attention overlaps its copies with its arithmetic", check)
        check = partial(_check_weights_stay_in_registers, launches["packed_gemm_kernel"], capability)
        yield Check(f"sm_{capability} the packed GEMM copies ahead, and dequantizes in registers", check)
