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
from surefoot.kernels import triton as package
from surefoot.kernels.triton.launch import Launch, handled_by
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.triton.verify import verify
from surefoot.kernels.types import (
    AttentionSpec,
    Bias,
    Masks,
    Norm,
    PagedBatch,
    Penalties,
    Projection,
    Rule,
    VerifyBatch,
)
from surefoot.structured.tokens.bitmask import mask_words

_META = torch.device("meta")


class _Model(NamedTuple):
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    norms_heads: bool = False


_MODELS = (
    _Model(4096, 14336, 32, 8, 128, torch.bfloat16),  # Llama 3 8B
    _Model(5120, 17408, 40, 8, 128, torch.float16, norms_heads=True),  # Qwen3 14B
    _Model(576, 1536, 9, 3, 64, torch.float32),  # SmolLM2 135M
)


def _blank(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def _run_layers(model: _Model, kernels: TritonKernels) -> None:
    weight = Projection(_blank(model.inner, model.width, dtype=model.dtype))
    for each in (weight, weight._replace(as_int8=True)):
        kernels.linear(each, each)(_blank(8, model.width), Norm(_blank(model.width), 1e-5))
    norms = [Norm(_blank(model.head_dim), 1e-6)] * 2 * model.norms_heads
    spec = AttentionSpec(model.heads, model.kv_heads, model.head_dim, _blank(8192, model.head_dim), 8192, *norms)
    layer, ids = kernels.attention(spec, 99, model.dtype), _blank(8, dtype=int64)
    for bounds in ([1], [1] * 128, [8], [512] * 8):  # decoding and verifying, with the keys split and not, and prefill
        qkv = _blank(sum(bounds), (model.heads + 2 * model.kv_heads) * model.head_dim)
        layer(qkv, PagedBatch(ids, ids, ids, _blank(65, 512, dtype=int64), bounds, 8192))


def _run_logits(vocab: int, kernels: TritonKernels) -> None:
    logits, ids, table = _blank(8, vocab), _blank(8, dtype=int64), _blank(8, 4, dtype=int64)
    flags, counts = _blank(8, dtype=torch.bool), _blank(8, vocab, dtype=int32)
    masks = Masks(_blank(8, mask_words(vocab), dtype=int32), ids)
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


def launches_by_kernel() -> dict[str, list[Launch]]:
    launches: defaultdict[str, list[Launch]] = defaultdict(list)
    with handled_by(lambda launch: launches[launch.kernel.__name__].append(launch)):
        for is_invariant in (False, True):
            for model in _MODELS:
                _run_layers(model, TritonKernels(_META, is_invariant))
        for vocab in (128_256, 151_665):  # Llama 3's, and Qwen2.5's, which is odd and so has no vector loads
            _run_logits(vocab, TritonKernels(_META, False))
    return launches


class _AbsentGpu:
    """As much of a driver as Triton needs in order to compile. It keeps what it compiled by device."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> str:
        return f"sm_{self._capability}"

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


def _usage(compiled: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    spilt = figures["STACK"] + figures["LOCAL"]
    return {"registers": figures["REG"], "shared": compiled.metadata.shared, "spilt": spilt}


def _compile(launches: list[Launch], capability: int, most_shared: int) -> str:
    def compile_one(launch: Launch) -> Any:
        return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)

    driver.set_active(_AbsentGpu(capability))
    try:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            usages = list(pool.map(_usage, {built.hash: built for built in pool.map(compile_one, launches)}.values()))
    finally:
        driver.set_active(None)
    worst = {name: max(usage[name] for usage in usages) for name in usages[0]}
    expect(worst["shared"] <= most_shared, f"at most {most_shared} bytes of shared memory, not {worst['shared']}")
    expect(not worst["spilt"], f"no spills, not {worst['spilt']} bytes")
    return f"{len(usages)} builds, up to {worst['registers']} registers and {worst['shared'] / 1024:.0f} KB shared"


def _covers_every_kernel(compiled: set[str]) -> None:
    sources = (path.read_text() for path in Path(package.__file__).parent.glob("*.py"))
    defined = {name for source in sources for name in re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)}
    expect(defined == compiled, f"a configuration for {sorted(defined ^ compiled)}")


def compile_checks(targets: dict[int, int]) -> Iterator[Check]:
    """`targets` maps each compute capability to the shared memory that one program may have."""
    launches = launches_by_kernel()
    yield Check("every kernel has a configuration", partial(_covers_every_kernel, set(launches)))
    for capability, most_shared in targets.items():
        for name, own in launches.items():
            yield Check(f"sm_{capability} {name}", partial(_compile, own, capability, most_shared))
