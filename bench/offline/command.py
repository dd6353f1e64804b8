"""Runs `surefoot bench MODEL`. The table goes to stdout, and progress to stderr."""

import argparse
import dataclasses
import logging
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import surefoot
from surefoot import GenerationError, OptionError, SamplingParams
from surefoot.bench.common.files import FORMAT_VERSION, Workload, output_paths, save_json, saving
from surefoot.bench.offline.plan import OFF, ConfigValue, Plan, has_constraint, label_configs, make_requests
from surefoot.bench.offline.results import Report, RunResult
from surefoot.bench.offline.table import render
from surefoot.engine.cli.flags import json_flag
from surefoot.engine.config import EngineConfig
from surefoot.packages import package_version
from surefoot.workloads import Row

_RECORDED_PACKAGES = ("surefoot", "torch", "transformers", "llguidance", "xgrammar", "outlines-core")


def run(args: argparse.Namespace, config: EngineConfig, params: SamplingParams, workloads: Sequence[Workload]) -> None:
    """Measures and reports. After Ctrl-C or an error, it still reports the slices that had finished."""
    plan = _make_plan(args, config, params, [row for workload in workloads for row in workload.rows])
    json_path, plot_path = output_paths(args, workloads)
    _warn_of_ineffective_options(plan)

    # Imported late, so that a mistake in the flags is reported without waiting for torch.
    from surefoot.bench.common.machine import machine_info
    from surefoot.bench.offline.measure import Measurement, measure
    from surefoot.bench.offline.summary import summarise

    measurements: list[Measurement] = []
    complete = False
    try:
        measure(plan, measurements)
        complete = True
    finally:
        measurements = [measurement for measurement in measurements if measurement.slices]
        if measurements:
            exact_kernels = _has_batch_invariant_kernels(config)
            runs = [summarise(plan, measurement, exact_kernels) for measurement in measurements]
            report = Report(
                format_version=FORMAT_VERSION,
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                complete=complete,
                model=plan.model,
                machine=machine_info(config.device, config.kernels),
                versions=_recorded_versions(),
                options=_recorded_options(args, config, plan),
                workloads=[workload.info() for workload in workloads],
                runs=runs,
            )
            _save_and_print(report, json_path, plot_path)
    _raise_if_failed(runs)


def _make_plan(args: argparse.Namespace, config: EngineConfig, params: SamplingParams, rows: list[Row]) -> Plan:
    """Turns the options into a plan, and refuses all that can be refused before a model is loaded."""
    if args.concurrency and "max_num_seqs" in args:
        raise OptionError("--concurrency and --max-num-seqs both say how many requests run at once; keep one")
    if params.cache_salt is not None:
        raise OptionError("bench sets each request's cache salt itself, to keep the cache cold; remove cache_salt")
    if not params.speculation:
        raise OptionError("with speculation off for every request there is nothing to compare; remove that option")

    # A config file may set these two options. The flags override it.
    engine_options = {name: getattr(config, name) for name in config.model_fields_set}
    default_speculative = engine_options.pop("speculative_config", "auto")
    default_concurrency = engine_options.pop("max_num_seqs", 1)
    concurrencies = list(dict.fromkeys(args.concurrency or [default_concurrency]))
    from_flags = [
        text if text in ("auto", OFF) else json_flag("speculative_config", text)
        for text in args.speculative_configs or ()
    ]
    validated = [
        EngineConfig(**engine_options, speculative_config=speculative, max_num_seqs=max(concurrencies))
        for speculative in from_flags or [default_speculative]
    ]

    requests = make_requests(rows, params, args.repeats)
    if options := params.structured_outputs:  # a mistake in these would fail every row, so try them first
        constraint = options if has_constraint(options) else {**options, "json": {"type": "object"}}
        surefoot.compile_grammar(constraint, max_compile_seconds=config.max_compile_seconds)
    configs = label_configs([_config_value(each) for each in validated])
    return Plan(args.model, engine_options, params, configs, concurrencies, requests)


def _config_value(config: EngineConfig) -> ConfigValue:
    """The shortest value of --speculative-config that gives this config."""
    if config.speculative_config is None:
        return OFF
    value = config.speculative_config.model_dump(mode="json", exclude_defaults=True)
    return "auto" if value in ({}, {"method": "auto"}) else value


def _warn_of_ineffective_options(plan: Plan) -> None:
    logger = logging.getLogger("surefoot")
    params = plan.params
    if params.temperature == 0 and (params.is_seeded or params.top_k > 0 or params.top_p < 1 or params.min_p > 0):
        logger.warning("decoding is greedy, so seed, top_k, top_p and min_p change nothing; add --temperature")
    if params.temperature > 0 and not params.is_seeded:
        logger.warning("sampled replies can be checked against off only with --seed")
    num_seqs = len(plan.requests) * params.n
    if num_seqs < max(plan.concurrencies):
        logger.warning("%d replies cannot fill a concurrency of %d; raise --repeats", num_seqs, max(plan.concurrencies))


def _has_batch_invariant_kernels(config: EngineConfig) -> bool:
    """Whether the engines' kernels give the same tokens with and without speculation."""
    from surefoot.kernels.select import pick_device, select_kernels  # imported late, as it imports torch

    device = pick_device(config.device, config.kernels)
    return select_kernels(device, config.kernels, config.batch_invariant).is_batch_invariant


def _recorded_versions() -> dict[str, str]:
    """The versions of Python, and of those of the recorded packages that are installed."""
    versions = {"python": platform.python_version()}
    for name in _RECORDED_PACKAGES:
        if version := package_version(name):
            versions[name] = version
    return versions


def _recorded_options(args: argparse.Namespace, config: EngineConfig, plan: Plan) -> dict[str, Any]:
    return {
        "num_prompts": args.num_prompts,
        "repeats": args.repeats,
        "concurrency": plan.concurrencies,
        "engine": config.model_dump(mode="json", exclude={"speculative_config", "max_num_seqs"}),
        "sampling": plan.params.model_dump(mode="json", exclude={"logits_processors", "speculation", "cache_salt"}),
    }


def _save_and_print(report: Report, json_path: Path | None, plot_path: Path | None) -> None:
    """Saves the JSON, prints the table and saves the plot. Each is tried even if an earlier one failed."""
    try:
        if json_path:
            save_json(json_path, dataclasses.asdict(report))
    finally:
        try:
            print(render(report), flush=True)
        finally:
            if plot_path:
                from surefoot.bench.offline.plot import save_plot  # matplotlib is slow to import

                with saving(plot_path):
                    save_plot(report, plot_path)


def _raise_if_failed(runs: Sequence[RunResult]) -> None:
    configs = [config for run in runs for config in run.configs]
    inexact = list(dict.fromkeys(config.label for config in configs if config.broke_exactness))
    if inexact:
        raise GenerationError(f"replies under {inexact} differ from those under off; please report this as a bug")
    if any(config.failed == len(config.requests) for config in configs):
        raise GenerationError("every request of a config failed; the table gives the reasons")
