"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("kernels/cpu/src")
# Contraction is off so that the compiler cannot fuse a multiply and an add in one loop and not in its twin.
# Python's own flags ask for debugging information, which doubles the time that the unrolled loops take to compile.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]
BUILDS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512bw", "-mavx512vl"]
if platform.machine().lower() in ("aarch64", "arm64"):
    BUILDS["neon"] = ["-march=armv8.2-a+dotprod"]


class BuildKernels(build_ext):
    """Builds plain shared libraries for ctypes, with OpenMP if the compiler has it."""

    def initialize_options(self):
        super().initialize_options()
        self.parallel = True

    def build_extension(self, ext):
        own = copy.copy(self)  # the builds share their sources, so each needs a folder for its object files
        own.build_temp, own.force = str(Path(self.build_temp, ext.name)), True
        flags = ext.extra_compile_args
        try:
            ext.extra_compile_args, ext.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
            build_ext.build_extension(own, ext)
        except CCompilerError:
            ext.extra_compile_args, ext.extra_link_args = flags, []
            build_ext.build_extension(own, ext)

    def get_export_symbols(self, ext):
        return []


setup(
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # the libraries never call Python, so one wheel serves all
    ext_modules=[
        Extension(
            f"surefoot.kernels.cpu.lib_{name}",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # with no compiler the install goes on, and the engine takes the reference path
        )
        for name, flags in BUILDS.items()
    ],
)
