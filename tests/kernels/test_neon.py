"""The NEON build gives the bits of the portable build, under qemu."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from surefoot.kernels.cpu.bindings import runnable_builds
from surefoot.kernels.cpu.linear import quant_struct
from tests.kernels.test_cpu_quantized import SPECS

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "kernels/cpu/src"
COMPILER = "aarch64-linux-gnu-gcc"
EMULATOR = "qemu-aarch64"


def run_layers(*command):
    formats = b"".join(bytes(quant_struct(spec)) for spec in SPECS.values())
    return subprocess.run(command, input=formats, stdout=subprocess.PIPE, check=True).stdout


def run_on_arm(program, architecture, optimization):
    flags = [optimization, f"-march={architecture}", "-std=gnu11", "-ffp-contract=off", "-Wno-psabi", "-static"]
    sources = [HERE / "run_layers.c", *SOURCES.glob("*.c")]
    subprocess.run([COMPILER, *flags, f"-I{SOURCES}", *sources, "-lm", "-o", program], check=True)
    return run_layers(EMULATOR, program)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}")
def test_neon_gives_the_bits_of_the_portable_build(tmp_path):
    neon = run_on_arm(tmp_path / "neon", "armv8.2-a+dotprod", "-O3")
    results = np.frombuffer(neon, np.float32)
    assert np.isfinite(results).all()
    assert len(np.unique(results)) > 50_000
    # The portable build is slow to optimize, and must give the same bits either way.
    assert np.array_equal(results, np.frombuffer(run_on_arm(tmp_path / "portable", "armv8-a", "-O0"), np.float32))
    if library := runnable_builds().get("avx2"):  # which the other tests compare with torch
        subprocess.run(
            ["gcc", f"-I{SOURCES}", HERE / "run_layers.c", library._name, "-o", tmp_path / "x86"], check=True
        )
        assert np.array_equal(results, np.frombuffer(run_layers(tmp_path / "x86"), np.float32))
