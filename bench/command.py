"""`surefoot bench`: the table on stdout, and progress on stderr."""

import argparse
import dataclasses
import logging
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import surefoot
from surefoot import GenerationError, OptionError, SamplingParams
from surefoot.bench.common.files import BUILT_IN_WORKLOAD, describe_workload, output_paths, save, save_json
from surefoot.bench.offline.plan import OFF, Plan, Speculative, label_configs, make_jobs, names_constraint
from surefoot.bench.offline.results import FORMAT_VERSION, Report, Run
from surefoot.bench.offline.table import render
from surefoot.bench.online import command as remote
from surefoot.engine.cli.flags import add_option_flags, json_flag, read_options
from surefoot.engine.config import EngineConfig
from surefoot.workloads import Row, read_workload

_DEFAULTS = {"temperature": 0.0, "max_tokens": 128}
_PACKAGES = ("surefoot", "torch", "transformers", "llguidance", "xgrammar", "outlines-core")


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
        "The default is a small built-in one.",
    )
    parser.add_argument(
        "--speculative-config",
        dest="speculative_configs",
        action="append",
        metavar="auto|off|JSON",
        help="A config to compare with off, which always runs. May be repeated. Default: auto.",
    )
    parser.add_argument("--num-prompts", type=_count, metavar="N", help="Use only the first N rows of each workload.")
    parser.add_argument(
        "--concurrency",
        type=_count,
        action="extend",
        nargs="+",
        metavar="N",
        help="Requests in progress at once. Each value is a run of its own. Default: 1.",
    )
    parser.add_argument(
        "--max-num-seqs", default=argparse.SUPPRESS, metavar="N", help="The same as --concurrency with one value."
    )
    parser.add_argument("--repeats", type=_count, default=1, metavar="N", help="Times to run each row. Default: 1.")
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="Save every figure, and a plot beside it.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Save the plot here, as PNG, SVG or PDF.")
    remote.configure(parser)
    add_option_flags(parser, defaults=_DEFAULTS, without=("speculative_config", "max_num_seqs"))
    parser.set_defaults(run=run)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def run(args: argparse.Namespace) -> None:
    config, params = read_options(args, _DEFAULTS)
    files = [(path, read_workload(path)[: args.num_prompts]) for path in args.workload or [BUILT_IN_WORKLOAD]]
    if args.url is not None:
        remote.run(args, config, params, files)
        return
    if args.model is None:
        raise OptionError("the argument MODEL is required; give a model, or --url")
    for name in (name for name in remote.FLAGS if getattr(args, name) is not None):
        raise OptionError(f"--{name.replace('_', '-')} is for measuring a server; add --url, or remove it")
    plan = _plan(args, config, params, [row for _, rows in files for row in rows])
    output, plot = output_paths(args, files)
    _warn_of_idle_options(plan)

    # Imported late, so that a mistake in the flags is reported without waiting for torch.
    from surefoot.bench.common.machine import particulars
    from surefoot.bench.offline.measure import Race, measure
    from surefoot.bench.offline.summary import summarise

    races: list[Race] = []
    complete = False
    try:
        measure(plan, races)
        complete = True
    finally:
        if started := [race for race in races if race.laps]:
            machine = particulars(config.device, config.kernels)
            runs = [summarise(plan, race, exact_kernels=machine["kernels"] != "reference") for race in started]
            report = Report(
                format_version=FORMAT_VERSION,
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                complete=complete,
                model=plan.model,
                machine=machine,
                versions={"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
                options=_recorded_options(args, config, plan),
                workloads=[describe_workload(path, rows) for path, rows in files],
                runs=runs,
            )
            _publish(report, output, plot)
    _raise_for_faults(runs)


def _plan(args: argparse.Namespace, config: EngineConfig, params: SamplingParams, rows: list[Row]) -> Plan:
    if args.concurrency and "max_num_seqs" in args:
        raise OptionError("--concurrency and --max-num-seqs both say how many requests run at once; keep one")
    if params.cache_salt is not None:
        raise OptionError("bench salts each request itself, so that none meets a warm cache; remove cache_salt")
    if not params.speculation:
        raise OptionError("with speculation off for every request there is nothing to compare; remove that option")
    given = {name: getattr(config, name) for name in config.model_fields_set}
    speculative = given.pop("speculative_config", "auto")
    concurrency = given.pop("max_num_seqs", 1)
    concurrencies = list(dict.fromkeys(args.concurrency or [concurrency]))
    wanted = [t if t in ("auto", OFF) else json_flag("speculative_config", t) for t in args.speculative_configs or ()]
    checked = [
        EngineConfig(**given, speculative_config=each, max_num_seqs=max(concurrencies))
        for each in wanted or [speculative]
    ]
    jobs = make_jobs(rows, params, args.repeats)
    if options := params.structured_outputs:  # a fault in these would fail every row
        trial = options if names_constraint(options) else {**options, "json": {"type": "object"}}
        surefoot.compile_grammar(trial, max_compile_seconds=config.max_compile_seconds)
    return Plan(args.model, given, params, label_configs([_as_written(each) for each in checked]), concurrencies, jobs)


def _as_written(config: EngineConfig) -> Speculative:
    if config.speculative_config is None:
        return OFF
    written = config.speculative_config.model_dump(mode="json", exclude_defaults=True)
    return "auto" if written in ({}, {"method": "auto"}) else written


def _warn_of_idle_options(plan: Plan) -> None:
    logger, params = logging.getLogger("surefoot"), plan.params
    if params.temperature == 0 and (params.is_seeded or params.top_k > 0 or params.top_p < 1 or params.min_p > 0):
        logger.warning("decoding is greedy, so seed, top_k, top_p and min_p change nothing; add --temperature")
    if params.temperature > 0 and not params.is_seeded:
        logger.warning("sampled replies can be checked against off only with --seed")
    if (replies := len(plan.jobs) * params.n) < max(plan.concurrencies):
        logger.warning("%d replies cannot fill a concurrency of %d; raise --repeats", replies, max(plan.concurrencies))


def _recorded_options(args: argparse.Namespace, config: EngineConfig, plan: Plan) -> dict[str, Any]:
    return {
        "num_prompts": args.num_prompts,
        "repeats": args.repeats,
        "concurrency": plan.concurrencies,
        "engine": config.model_dump(mode="json", exclude={"speculative_config", "max_num_seqs"}),
        "sampling": plan.params.model_dump(mode="json", exclude={"logits_processors", "speculation", "cache_salt"}),
    }


def _publish(report: Report, output: Path | None, plot: Path | None) -> None:
    """Each of the three is tried, whatever becomes of the one before."""
    try:
        save_json(output, dataclasses.asdict(report))
    finally:
        try:
            print(render(report), flush=True)
        finally:
            if plot:
                from surefoot.bench.offline.plot import save_plot

                save(plot, lambda: save_plot(report, plot))


def _raise_for_faults(runs: Sequence[Run]) -> None:
    configs = [config for run in runs for config in run.configs]
    if broken := dict.fromkeys(config.label for config in configs if config.check and config.check.has_failed):
        raise GenerationError(f"replies under {list(broken)} differ from those under off; please report this as a bug")
    if any(config.failed == len(config.requests) for config in configs):
        raise GenerationError("every request of a config failed; the table gives the reasons")
