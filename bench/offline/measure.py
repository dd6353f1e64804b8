"""Runs a plan's requests through each config's engine, and times them."""

import contextlib
import gc
import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from surefoot import LLM, GenerationError, SamplingParams
from surefoot.bench.offline.engines import EngineLoader
from surefoot.bench.offline.interleave import PausableLLM, TimedSlice, run_interleaved
from surefoot.bench.offline.plan import Plan, PlannedRequest, has_constraint

_WARM_UP_CHAT = [{"role": "user", "content": "Count from 1 to 9 twice."}]
_WARM_UP_SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "x": {"type": "number"}, "s": {"type": "string"}},
    "required": ["n", "x", "s"],
}
_WARM_UP_SALT = "warm-up"
_WARM_UP_TOKENS = 24
_PROGRESS_LINES = 10  # for each concurrency, where stderr is a log and shows no bar


@dataclass
class Measurement:
    """The timings of all configs at one concurrency."""

    concurrency: int
    interleaved: bool  # False if the engines did not fit in memory together, and ran one after another
    slices: dict[str, list[TimedSlice]] = field(default_factory=dict)  # by label, in the plan's order


def measure(plan: Plan, measurements: list[Measurement]) -> None:
    """Runs the plan. It fills `measurements` as it goes, so that an interrupted caller keeps what was finished."""
    total = len(plan.requests) * len(plan.configs) * len(plan.concurrencies)
    with tqdm(total=total, unit="request", disable=None, leave=False) as bar, _suppress_failure_warnings():
        for concurrency in plan.concurrencies:
            _log(f"concurrency {concurrency}: loading the engines")
            loader = EngineLoader(plan, concurrency)
            with loader.load_all() as engines:
                measurement = Measurement(concurrency, interleaved=engines is not None)
                measurements.append(measurement)
                if engines is not None:
                    _measure_engines(plan, engines, measurement, bar)
                    continue
            _log("the engines do not fit in memory together, so they run one after another")
            for label in plan.configs:
                with loader.load_one(label) as llm:
                    _measure_engines(plan, {label: llm}, measurement, bar)


def _log(message: str) -> None:
    with tqdm.external_write_mode():
        logging.getLogger("surefoot").warning("%s", message)


@contextlib.contextmanager
def _suppress_failure_warnings() -> Iterator[None]:
    """Hides `LLM`'s warning about a failed warm-up request. The report lists the rows that fail for the same cause."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.msg != "request %d failed: %s"

    logging.getLogger("surefoot").addFilter(is_shown)
    try:
        yield
    finally:
        logging.getLogger("surefoot").removeFilter(is_shown)


def _measure_engines(plan: Plan, engines: dict[str, PausableLLM], measurement: Measurement, bar: "tqdm[Any]") -> None:
    for llm in engines.values():
        _warm_up(llm, plan)
    # A full collection over all that torch has imported takes long, and would be charged to whichever config it hit.
    gc.freeze()
    try:
        _run_slices(plan, engines, measurement, bar)
    finally:
        gc.unfreeze()


def _run_slices(plan: Plan, engines: dict[str, PausableLLM], measurement: Measurement, bar: "tqdm[Any]") -> None:
    labels = list(engines)
    slices = plan.slices(measurement.concurrency)
    log_interval = math.ceil(len(slices) / _PROGRESS_LINES)
    for index, requests in enumerate(slices):
        if bar.disable and index % log_interval == 0:
            _log(f"concurrency {measurement.concurrency}: slice {index + 1} of {len(slices)}")
        for llm in engines.values():
            _compile_constraints(llm, requests)
        first = index % len(labels)  # the configs take turns at going first
        rotated = {label: engines[label] for label in labels[first:] + labels[:first]}
        for label, timed in run_interleaved(rotated, requests).items():
            measurement.slices.setdefault(label, []).append(timed)
        bar.update(len(requests) * len(labels))


def _warm_up(llm: PausableLLM, plan: Plan) -> None:
    """Pays the costs of first use before the timing starts, and raises for options that the model cannot take."""
    overrides = {
        "max_tokens": _WARM_UP_TOKENS,
        "min_tokens": 0,
        "cache_salt": _WARM_UP_SALT,
        "structured_outputs": None,
    }
    unconstrained = plan.params.model_copy(update=overrides)
    with contextlib.suppress(GenerationError):
        llm.chat(_WARM_UP_CHAT, unconstrained, use_tqdm=False)

    if any(request.params.structured_outputs for request in plan.requests):
        options = plan.params.structured_outputs or {}
        constraint = options if has_constraint(options) else {**options, "json": _WARM_UP_SCHEMA}
        constrained = unconstrained.model_copy(update={"structured_outputs": constraint})
        llm.chat([_WARM_UP_CHAT], constrained, use_tqdm=False)  # given a list, `chat` does not raise a request's error


def _compile_constraints(llm: LLM, requests: Sequence[PlannedRequest]) -> None:
    """Compiles the requests' grammars before the timing starts, by generating one token under each.

    The engines share the compilers' cache, so otherwise the config that went first would pay for all.
    """
    distinct = {
        json.dumps(request.params.structured_outputs, default=str): SamplingParams(
            temperature=0,
            max_tokens=1,
            structured_outputs=request.params.structured_outputs,
            stop_token_ids=request.params.stop_token_ids,
            speculation=False,
            cache_salt=_WARM_UP_SALT,
        )
        for request in requests
        if request.params.structured_outputs
    }
    if distinct:
        llm.chat([_WARM_UP_CHAT] * len(distinct), list(distinct.values()), use_tqdm=False)
