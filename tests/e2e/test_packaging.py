"""The package as users get it: built, and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest

from tests.helpers import tiny

ROOT = Path(__file__).parents[2]


def run_python(*arguments, cwd, **environment):
    """Runs Python in a subprocess, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_wheel_built_from_the_sdist_runs(tmp_path, target, has_compiler):
    source = tmp_path / "source"
    site = tmp_path / "site"
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=unwanted)
    environment = {} if has_compiler else {"CC": "no-such-compiler"}
    run_python("-m", "build", "--no-isolation", cwd=source, **environment)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"surefoot"}
        assert "surefoot/py.typed" in wheel.namelist()
        wheel.extractall(site)

    constraint = json.dumps({"json": tiny.SMALL_PET})
    done = run_python("-m", "surefoot", "generate", target, "hi", "--structured-outputs", constraint, cwd=site)
    jsonschema.validate(json.loads(done.stdout), tiny.SMALL_PET)
    assert done.stderr.count("reference path") == (0 if has_compiler else 1)


@pytest.mark.slow
def test_our_folders_do_not_shadow_what_transformers_imports():
    """transformers imports a package named `kernels`, and the checkout has a folder of that name."""
    run_python("-c", "from transformers.models.llama.modeling_llama import LlamaModel", cwd=ROOT)
