"""The command in a source tree that was copied to a machine: not installed, not compiled, and short of packages."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

NOT_FOR_SELFCHECK = [
    *("fastapi", "starlette", "uvicorn", "prometheus_client", "ray", "opentelemetry"),
    *("matplotlib", "scipy", "openai", "outlines_core"),
]


@pytest.fixture
def python(tmp_path):
    """Runs Python in a copy of the sources, with every installed package but Surefoot and those in `without`."""
    source = tmp_path / "source"
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__", "tests", "docs")
    shutil.copytree(ROOT, source, symlinks=True, ignore=unwanted)

    def run(*arguments, without=()):
        site = tmp_path / "site"
        shutil.rmtree(site, ignore_errors=True)
        site.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if entry.name.partition("-")[0] not in ("surefoot", *without):
                (site / entry.name).symlink_to(entry)
        environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(command, cwd=source, env=environment, capture_output=True, encoding="utf-8")

    return run


def test_the_version_is_known(python):
    done = python("-m", "surefoot", "--version")
    assert done.stdout == f"surefoot {PROJECT['version']}\n", done.stderr


@pytest.mark.slow
def test_selfcheck_passes_with_only_the_engines_packages(python):
    done = python("-m", "surefoot", "selfcheck", without=NOT_FOR_SELFCHECK)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the CPU kernels are not built" in done.stdout
    [grammar_check] = [line for line in done.stdout.splitlines() if "a grammar and penalties" in line]
    assert grammar_check.startswith("ok")


@pytest.mark.slow
def test_the_timings_need_only_the_engines_packages(python):
    """`--bench` itself stops where it finds no GPU, so its module is imported first."""
    code = "import runpy, surefoot.engine.selfcheck.timing.suite; runpy.run_module('surefoot')"
    done = python("-c", code, "selfcheck", "--bench", without=NOT_FOR_SELFCHECK)
    assert done.stderr.startswith("surefoot: error: --bench needs a GPU")


def test_a_missing_package_gets_one_line_with_advice(python):
    done = python("-m", "surefoot", "generate", "model", "hi", without=["transformers"])
    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert "'transformers'" in line
    assert "pip install ." in line
