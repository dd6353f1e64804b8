"""`surefoot selfcheck`: a line on stdout for each check, and status 1 if any fails."""

import argparse
import os
from pathlib import Path

from surefoot.errors import OptionError

# Bytes of shared memory that one Triton program may use, by compute capability, from the CUDA programming guide.
_SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu", "interpreter"],
        help="Compare each kernel with its reference, then whole generations. The default is the GPU, or else the CPU.",
    )
    parser.add_argument(
        "--compile",
        metavar="TARGETS",
        help="Compile every Triton kernel for these GPUs, such as sm_80,sm_90,sm_100. No GPU is needed.",
    )
    parser.add_argument("--bench", action="store_true", help="Time an 8B-shaped model and its kernels on the GPU.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write the JSON of --bench here, not to stdout.")


def run(args: argparse.Namespace) -> None:
    targets = {} if args.compile is None else _parse_targets(args.compile)
    if args.json is not None and not args.bench:
        raise OptionError("--json is for the figures of --bench; add that flag")
    if args.json is not None and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        raise OptionError(f"--json cannot write {str(args.json)!r}; give a file in a folder that exists")

    # Imported late, so that a mistake in the flags is reported without waiting for torch.
    from surefoot.engine.selfcheck.suites import run_suites

    run_suites(args.device, targets, args.bench, args.json)


def _parse_targets(text: str) -> dict[int, int]:
    """Turns the value of --compile into the shared memory limit of each compute capability that it names."""
    capabilities = {f"sm_{capability}": capability for capability in _SHARED_MEMORY}
    targets = {}
    for name in map(str.strip, text.split(",")):
        if name not in capabilities:
            raise OptionError(f"--compile cannot take {name!r}; give some of {','.join(capabilities)}")
        capability = capabilities[name]
        targets[capability] = _SHARED_MEMORY[capability]
    return targets
