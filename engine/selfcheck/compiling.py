"""Compiles every Triton kernel for given GPUs, as real models would launch it. No GPU is needed."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.example_launches import record_launches
from surefoot.engine.selfcheck.pipelining import check_dequantizes_in_registers, check_pipelined
from surefoot.kernels import triton as triton_package
from surefoot.kernels.triton.launch import WARP_SIZE, Launch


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
    launches = record_launches()
    yield Check("every kernel has a configuration", partial(_check_every_kernel_is_launched, set(launches)))
    packed_experts = [launch for launch in launches["expert_gemm_kernel"] if launch.options["LAYOUT"] is not None]
    packed_launches = launches["packed_gemm_kernel"] + packed_experts
    for capability, shared_limit in targets.items():
        for name, kernel_launches in launches.items():
            yield Check(f"sm_{capability} {name}", partial(_check_kernel, kernel_launches, capability, shared_limit))
        check = partial(_check_attention_is_pipelined, launches["attention_kernel"], capability)
        yield Check(f"sm_{capability} attention overlaps its copies with its arithmetic", check)
        check = partial(_check_weights_stay_in_registers, packed_launches, capability)
        yield Check(f"sm_{capability} the packed GEMM copies ahead, and dequantizes in registers", check)
