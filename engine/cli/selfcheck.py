"""`surefoot selfcheck`: a line on stdout for each check, and status 1 if any fails."""

import argparse

from surefoot.errors import OptionError

# Bytes that one program may have, by compute capability, from the CUDA programming guide.
_SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Compare each kernel with its reference, then whole generations. The default is the GPU, or else the CPU."
    parser.add_argument("--device", choices=["cuda", "cpu", "interpreter"], help=about)
    about = "Compile every Triton kernel for these GPUs, such as sm_80,sm_90,sm_100. It needs none of them."
    parser.add_argument("--compile", metavar="TARGETS", help=about)
    parser.add_argument("--bench", action="store_true", help="Time an 8B-shaped model and the logits path on the GPU.")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    targets = {} if args.compile is None else _targets(args.compile)

    from surefoot.engine.selfcheck.suites import run_parts  # late, so that other commands do not wait for torch

    run_parts(args.device, targets, args.bench)


def _targets(names: str) -> dict[int, int]:
    known = {f"sm_{capability}": capability for capability in _SHARED_MEMORY}
    for name in (chosen := [name.strip() for name in names.split(",")]):
        if name not in known:
            raise OptionError(f"--compile cannot take {name!r}; give some of {','.join(known)}")
    return {known[name]: _SHARED_MEMORY[known[name]] for name in chosen}
