"""The three parts of `surefoot selfcheck`: a device, the compiler, and timings."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from surefoot.engine.selfcheck.checks import Check, run_all, skipping
from surefoot.errors import GenerationError, OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.cpu.bindings import runnable_builds
from surefoot.kernels.select import has_triton, pick_device, select_kernels, triton_lack

_FAILURE = "some checks failed; see the lines marked FAILED"


def run_parts(device: str | None, targets: dict[int, int], times: bool) -> None:
    """`targets` is as `compile_checks` takes it. With no part chosen, the default device is checked."""
    if (times or device == "cuda") and not torch.cuda.is_available():
        flag = "--bench" if times else "--device cuda"
        raise OptionError(f"{flag} needs a GPU, and torch finds none; --device interpreter and --compile work without")
    device = device or (None if targets or times else pick_device("auto").type)
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        if device:
            checks = partial(device_checks, device, Path(folder))
            passed.append(_run_part(["--device", device], None if device == "cpu" else device != "cuda", checks))
        if targets:
            names = ",".join(f"sm_{capability}" for capability in targets)
            passed.append(_run_part(["--compile", names], False, partial(_compile_checks, targets)))
        if times:
            passed.append(_run_part(["--bench"], False, partial(_timings, Path(folder))))
    if not all(passed):
        raise GenerationError(_FAILURE)


def _run_part(flags: list[str], interprets: bool | None, checks: Callable[[], Iterable[Check]]) -> bool:
    """Triton settles at import whether it interprets, so a part that needs the other way runs in a new process."""
    if interprets is not None and os.environ.get("TRITON_INTERPRET", "0") != (setting := str(int(interprets))):
        command = [sys.executable, "-m", "surefoot", "selfcheck", *flags]
        environment = {**os.environ, "TRITON_INTERPRET": setting}
        child = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=False)
        sys.stderr.writelines(line for line in child.stderr.splitlines(keepends=True) if _FAILURE not in line)
        return child.returncode == 0
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    triton = f"Triton {version('triton')}" if has_triton() else "no Triton"
    print(f"{' '.join(flags)}: torch {torch.__version__}, {triton}{card}", flush=True)
    outcomes = run_all(checks())
    print(", ".join(f"{outcomes[outcome]} {outcome.lower()}" for outcome in ("ok", "FAILED", "skipped")), flush=True)
    return not outcomes["FAILED"]


def _seeded(prefix: str, checks: Iterable[Check]) -> list[Check]:
    def run_seeded(check: Check) -> str | None:
        torch.manual_seed(0)
        return check.run()

    return [Check(prefix + check.name, partial(run_seeded, check)) for check in checks]


def device_checks(name: str, folder: Path) -> Iterator[Check]:
    # These take seconds to import, which the compiler has no need of.
    from transformers import logging

    from surefoot.engine.selfcheck.generation_checks import Generations
    from surefoot.engine.selfcheck.layer_checks import layer_checks
    from surefoot.engine.selfcheck.logits_checks import logits_checks

    logging.disable_progress_bar()
    device = pick_device("cuda" if name == "cuda" else "cpu")
    if name == "cpu":
        choices, lack = list(runnable_builds()), None if runnable_builds() else "the CPU kernels are not built"
    else:
        choices, lack = ["triton"], triton_lack(device)
    if lack:
        yield from skipping([*layer_checks(Kernels(device), True), *logits_checks(Kernels(device))], lack)
    for choice in [] if lack else choices:
        invariant = select_kernels(device, choice, batch_invariant=True)
        if choice == "triton":
            yield from _seeded("triton: ", layer_checks(select_kernels(device, choice), False))
        yield from _seeded(f"{choice}, batch invariant: ", layer_checks(invariant, True))
        yield from _seeded(f"{choice}: ", logits_checks(invariant))
    generations = Generations(folder, device.type, "reference" if lack else choices[0]).checks()
    yield from skipping(generations, lack) if lack and name == "interpreter" else generations


def _compile_checks(targets: dict[int, int]) -> Iterable[Check]:
    if not has_triton():
        return skipping([Check(f"sm_{capability}", str) for capability in targets], "Triton is not installed")
    from surefoot.engine.selfcheck.compiling import compile_checks

    return compile_checks(targets)


def _timings(folder: Path) -> Iterable[Check]:
    from surefoot.engine.selfcheck.generated import LLAMA_8B
    from surefoot.engine.selfcheck.timing import Timings

    return Timings(folder, pick_device("cuda"), LLAMA_8B).checks()
