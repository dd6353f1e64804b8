"""The flags of `surefoot bench`, and the choice between its offline and online modes."""

import argparse
from pathlib import Path

from surefoot import OptionError
from surefoot.bench.common.files import BUILT_IN_WORKLOAD, Workload
from surefoot.bench.offline import command as offline
from surefoot.bench.online import command as online
from surefoot.engine.cli.flags import add_option_flags, read_options
from surefoot.workloads import read_workload

_DEFAULTS = {"temperature": 0.0, "max_tokens": 128}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help="A Hugging Face hub name or a folder. With --url, the server's first model by default.",
    )
    parser.add_argument(
        "--workload",
        type=Path,
        action="append",
        metavar="FILE",
        help="Prompts, as JSON lines, plain text, or Spec-Bench's or BFCL's files. May be repeated. "
        "The default is a small built-in workload.",
    )
    parser.add_argument(
        "--speculative-config",
        dest="speculative_configs",
        action="append",
        metavar="auto|off|JSON",
        help="A config to compare with off, which always runs. May be repeated. Default: auto.",
    )
    parser.add_argument(
        "--num-prompts", type=_positive_int, metavar="N", help="Use only the first N rows of each workload."
    )
    parser.add_argument(
        "--concurrency",
        type=_positive_int,
        action="extend",
        nargs="+",
        metavar="N",
        help="Requests in progress at once. Each value is a run of its own. Default: 1.",
    )
    parser.add_argument(
        "--max-num-seqs", default=argparse.SUPPRESS, metavar="N", help="The same as --concurrency with one value."
    )
    parser.add_argument(
        "--repeats", type=_positive_int, default=1, metavar="N", help="Times to run each row. Default: 1."
    )
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="Save all results, and a plot beside them.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Save the plot here, as PNG, SVG or PDF.")
    online.configure(parser)
    add_option_flags(parser, defaults=_DEFAULTS, without=("speculative_config", "max_num_seqs"))
    parser.set_defaults(run=run)


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def run(args: argparse.Namespace) -> None:
    config, params = read_options(args, _DEFAULTS)
    paths = args.workload or [BUILT_IN_WORKLOAD]
    workloads = [Workload(path, read_workload(path)[: args.num_prompts]) for path in paths]
    if args.url is not None:
        online.run(args, config, params, workloads)
        return
    if args.model is None:
        raise OptionError("the argument MODEL is required; give a model, or --url")
    online_flags = [name.replace("_", "-") for name in online.FLAGS if getattr(args, name) is not None]
    if online_flags:
        raise OptionError(f"--{online_flags[0]} is for measuring a server; add --url, or remove the flag")
    offline.run(args, config, params, workloads)
