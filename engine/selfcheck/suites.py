"""The three suites of `surefoot selfcheck`: `--device`, `--compile` and `--bench`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from surefoot.engine.selfcheck.checks import Check, run_all, skip_all
from surefoot.errors import GenerationError, OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.cpu.bindings import runnable_builds
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.select import has_triton, pick_device, select_kernels, triton_unavailable_reason

_FAILURE_MESSAGE = "some checks failed; see the lines marked FAILED"

# Whether each value of --device needs Triton to interpret. The CPU's checks run either way.
_NEEDS_INTERPRETER = {"cuda": False, "interpreter": True, "cpu": None}


def run_suites(device: str | None, compile_targets: dict[int, int], bench: bool, json_path: Path | None) -> None:
    """Runs the chosen suites, and raises if any check fails. With none chosen, it checks the default device.

    `compile_targets` maps each compute capability to the bytes of shared memory that one program may have. The
    timings go to `json_path`, or without one to stdout.
    """
    if (bench or device == "cuda") and not torch.cuda.is_available():
        flag = "--bench" if bench else "--device cuda"
        raise OptionError(
            f"{flag} needs a GPU, and torch finds none; without one, use --device interpreter or --compile"
        )
    if not (device or compile_targets or bench):
        device = pick_device("auto").type
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        if device:
            make_checks = partial(device_checks, device, Path(folder))
            passed.append(_run_suite(["--device", device], make_checks, interpret=_NEEDS_INTERPRETER[device]))
        if compile_targets:
            names = ",".join(f"sm_{capability}" for capability in compile_targets)
            passed.append(_run_suite(["--compile", names], partial(_compile_checks, compile_targets), interpret=False))
        if bench:
            flags = ["--bench"] if json_path is None else ["--bench", "--json", str(json_path)]
            passed.append(_run_suite(flags, partial(_timing_checks, Path(folder), json_path), interpret=False))
    if not all(passed):
        raise GenerationError(_FAILURE_MESSAGE)


def _run_suite(flags: list[str], make_checks: Callable[[], Iterable[Check]], interpret: bool | None) -> bool:
    """Runs the suite that `flags` select, and returns whether it passed.

    Triton decides on import whether it interprets. If this process has the wrong setting, the suite runs in a new one.
    """
    if interpret is not None:
        setting = "1" if interpret else "0"
        if os.environ.get("TRITON_INTERPRET", "0") != setting:
            return _run_in_subprocess(flags, {**os.environ, "TRITON_INTERPRET": setting})
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    triton = f"Triton {version('triton')}" if has_triton() else "no Triton"
    print(f"{' '.join(flags)}: torch {torch.__version__}, {triton}{gpu}", flush=True)
    outcomes = run_all(make_checks())
    print(f"{outcomes['ok']} ok, {outcomes['FAILED']} failed, {outcomes['skipped']} skipped", flush=True)
    return not outcomes["FAILED"]


def _run_in_subprocess(flags: list[str], environment: dict[str, str]) -> bool:
    command = [sys.executable, "-m", "surefoot", "selfcheck", *flags]
    child = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=False)
    # This process reports the failure itself, once, after every suite has run.
    sys.stderr.writelines(line for line in child.stderr.splitlines(keepends=True) if _FAILURE_MESSAGE not in line)
    return child.returncode == 0


def _seeded(label: str, checks: Iterable[Check]) -> list[Check]:
    """Puts the label before each check's name, and makes its random inputs the same in every run."""

    def run_seeded(check: Check) -> str | None:
        torch.manual_seed(0)
        return check.run()

    return [Check(f"{label}: {check.name}", partial(run_seeded, check)) for check in checks]


def _model_op_checks(kernels: Kernels, is_invariant: bool) -> Iterator[Check]:
    """The checks of the ops that a model's layers are made of."""
    from surefoot.engine.selfcheck.attention_checks import attention_checks
    from surefoot.engine.selfcheck.expert_checks import expert_checks
    from surefoot.engine.selfcheck.format_checks import format_checks
    from surefoot.engine.selfcheck.layer_checks import layer_checks
    from surefoot.engine.selfcheck.op_list_checks import op_list_checks
    from surefoot.engine.selfcheck.recurrent_checks import recurrent_checks

    for checks in (layer_checks, attention_checks, recurrent_checks, expert_checks, format_checks):
        yield from checks(kernels, is_invariant)
    yield from op_list_checks(kernels)


def device_checks(name: str, folder: Path) -> Iterator[Check]:
    """The checks of `--device NAME`: each backend's kernels against the reference, and then whole generations."""
    # These take seconds to import, and `--compile` needs none of them.
    from transformers import logging

    from surefoot.engine.selfcheck.family_checks import family_checks
    from surefoot.engine.selfcheck.generation_checks import GenerationChecks
    from surefoot.engine.selfcheck.logits_checks import logits_checks

    logging.disable_progress_bar()
    device = pick_device("cuda" if name == "cuda" else "cpu")
    if name == "cpu":
        backends = list(runnable_builds())  # fastest first
        skip_reason = None if backends else "the CPU kernels are not built"
    else:
        backends = ["triton"]
        skip_reason = triton_unavailable_reason(device)

    def generations(kernels: str) -> Iterator[Check]:
        yield from GenerationChecks(folder, device.type, kernels).checks()
        yield from family_checks(folder, device.type, kernels)

    if skip_reason:
        reference = ReferenceKernels(device)
        kernel_checks = [*_model_op_checks(reference, True), *logits_checks(reference)]
        yield from skip_all((check.name for check in kernel_checks), skip_reason)
        generation_checks = generations("reference")
        if name == "interpreter":
            yield from skip_all((check.name for check in generation_checks), skip_reason)
        else:  # the engine falls back to the reference kernels on this device, so those are worth checking
            yield from generation_checks
        return

    for backend in backends:
        invariant_kernels = select_kernels(device, backend, batch_invariant=True)
        if backend == "triton":  # the C kernels are always batch invariant, but Triton has a second set of layers
            kernels = select_kernels(device, backend)
            yield from _seeded(backend, _model_op_checks(kernels, False))
        yield from _seeded(f"{backend}, batch invariant", _model_op_checks(invariant_kernels, True))
        yield from _seeded(backend, logits_checks(invariant_kernels))
    yield from generations(backends[0])


def _compile_checks(targets: dict[int, int]) -> Iterable[Check]:
    if not has_triton():
        return skip_all((f"sm_{capability}" for capability in targets), "Triton is not installed")
    from surefoot.engine.selfcheck.compiling import compile_checks

    return compile_checks(targets)


def _timing_checks(folder: Path, json_path: Path | None) -> Iterator[Check]:
    """Yields the timings, and gives their report once they have run."""
    from surefoot.engine.models.generated.full_size import CONFIG_8B
    from surefoot.engine.selfcheck.timing.suite import Timings

    timings = Timings(folder, pick_device("auto"), CONFIG_8B)
    try:
        yield from timings.checks()
    finally:  # after Ctrl-C too
        print("", *timings.report.traffic_table(), "", sep="\n")
        if json_path is None:
            print(timings.report.to_json())
        else:
            json_path.write_text(timings.report.to_json() + "\n", encoding="utf-8")
