"""Runs a plan's requests through each config's engine, and times them."""

import contextlib
import gc
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from surefoot import LLM, GenerationError, SamplingParams
from surefoot.bench.offline.engines import Engines
from surefoot.bench.offline.interleave import Lap, PausableLLM, run_relay
from surefoot.bench.offline.plan import Job, Plan, names_constraint

_WARM_UP_CHAT = [{"role": "user", "content": "Count from 1 to 9 twice."}]
_WARM_UP_SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "x": {"type": "number"}, "s": {"type": "string"}},
    "required": ["n", "x", "s"],
}
_WARM_UP_SALT = "warm-up"
_WARM_UP_TOKENS = 24


@dataclass
class Race:
    """All configs at one concurrency. Each config's laps are in the order of the slices."""

    concurrency: int
    alternating: bool
    laps: dict[str, list[Lap]] = field(default_factory=dict)


def measure(plan: Plan, races: list[Race]) -> None:
    """Adds to `races` as it goes, so that the caller has what was done if it is interrupted."""
    total = len(plan.jobs) * len(plan.configs) * len(plan.concurrencies)
    with tqdm(total=total, unit="request", disable=None, leave=False) as bar, _without_failure_warnings():
        for concurrency in plan.concurrencies:
            _say(f"concurrency {concurrency}: loading the engines")
            engines = Engines(plan, concurrency)
            with engines.together() as loaded:
                races.append(race := Race(concurrency, alternating=loaded is not None))
                if loaded is not None:
                    _take_turns(plan, loaded, race, bar)
                    continue
            _say("the engines do not fit in memory together, so they run one after another")
            for label in plan.configs:
                with engines.alone(label) as llm:
                    _take_turns(plan, {label: llm}, race, bar)


def _say(message: str) -> None:
    with tqdm.external_write_mode():
        logging.getLogger("surefoot").warning("%s", message)


@contextlib.contextmanager
def _without_failure_warnings() -> Iterator[None]:
    """`LLM` would warn of a warm-up that fails. The report names the rows that fail for the same cause."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.msg != "request %d failed: %s"

    logging.getLogger("surefoot").addFilter(is_kept)
    try:
        yield
    finally:
        logging.getLogger("surefoot").removeFilter(is_kept)


def _take_turns(plan: Plan, engines: dict[str, PausableLLM], race: Race, bar: "tqdm[Any]") -> None:
    for llm in engines.values():
        _warm_up(llm, plan, race.concurrency)
    # A full collection over all that torch has imported takes long, and would be charged to whichever config it hit.
    gc.freeze()
    try:
        _run_slices(plan, engines, race, bar)
    finally:
        gc.unfreeze()


def _run_slices(plan: Plan, engines: dict[str, PausableLLM], race: Race, bar: "tqdm[Any]") -> None:
    labels, slices = list(engines), plan.slices(race.concurrency)
    for index, jobs in enumerate(slices):
        # A log has no bar, and gets a line for each tenth of the work.
        if bar.disable and index % -(-len(slices) // 10) == 0:
            _say(f"concurrency {race.concurrency}: slice {index + 1} of {len(slices)}")
        for llm in engines.values():
            _compile_constraints(llm, jobs)
        first = index % len(labels)
        for label, lap in run_relay({each: engines[each] for each in labels[first:] + labels[:first]}, jobs).items():
            race.laps.setdefault(label, []).append(lap)
        bar.update(len(jobs) * len(labels))


def _warm_up(llm: PausableLLM, plan: Plan, concurrency: int) -> None:
    """Pays for what is done on first use. It raises for options that the model cannot take."""
    brief = {"max_tokens": _WARM_UP_TOKENS, "min_tokens": 0, "cache_salt": _WARM_UP_SALT, "structured_outputs": None}
    params = plan.params.model_copy(update=brief)
    with contextlib.suppress(GenerationError):
        llm.chat(_WARM_UP_CHAT, params, use_tqdm=False)
    kinds = [params]
    if any(job.params.structured_outputs for job in plan.jobs):
        options = plan.params.structured_outputs or {}
        constraint = options if names_constraint(options) else {**options, "json": _WARM_UP_SCHEMA}
        kinds.append(params.model_copy(update={"structured_outputs": constraint}))
        llm.chat([_WARM_UP_CHAT], kinds[-1], use_tqdm=False)
    # Graphs are captured as their shapes come up, so a batch must dwindle through every size.
    for turn, kind in enumerate(kinds * 2 if llm.captures_graphs else []):
        lengths = [{"max_tokens": 16 + 4 * i, "cache_salt": f"{_WARM_UP_SALT} {turn} {i}"} for i in range(concurrency)]
        llm.chat([_WARM_UP_CHAT] * concurrency, [kind.model_copy(update=each) for each in lengths], use_tqdm=False)


def _compile_constraints(llm: LLM, jobs: Sequence[Job]) -> None:
    """Outside the clock: the compilers are shared and remember, so whichever config went first would pay for all."""
    distinct = {
        json.dumps(job.params.structured_outputs, default=str): SamplingParams(
            temperature=0,
            max_tokens=1,
            structured_outputs=job.params.structured_outputs,
            stop_token_ids=job.params.stop_token_ids,
            speculation=False,
            cache_salt=_WARM_UP_SALT,
        )
        for job in jobs
        if job.params.structured_outputs
    }
    if distinct:
        llm.chat([_WARM_UP_CHAT] * len(distinct), list(distinct.values()), use_tqdm=False)
