"""What `surefoot bench` will run: the configs, and the same requests for each of them."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from surefoot import OptionError, SamplingParams
from surefoot.workloads import Row

Speculative = str | dict[str, Any]
OFF = "off"

_CONSTRAINT_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
# A slice ends with the engine half empty. At this length that is a small part of it.
_SLICE_PER_SEQUENCE = 4


@dataclass(frozen=True)
class Job:
    row: Row
    repeat: int
    params: SamplingParams


@dataclass(frozen=True)
class Plan:
    model: str
    engine_options: dict[str, Any]
    params: SamplingParams  # before each job's own constraint, seed and salt
    configs: dict[str, Speculative]  # by label; the first is off
    concurrencies: list[int]
    jobs: list[Job]

    def slices(self, concurrency: int) -> list[list[Job]]:
        """The jobs in order, cut evenly into the pieces on which the configs take turns."""
        total = len(self.jobs)
        count = total if concurrency == 1 else max(1, total // (_SLICE_PER_SEQUENCE * concurrency))
        return [self.jobs[total * index // count : total * (index + 1) // count] for index in range(count)]


def label_configs(given: Sequence[Speculative]) -> dict[str, Speculative]:
    """Off and then each distinct config, under a name that fits a table."""
    configs: dict[str, Speculative] = {}
    for config in (OFF, *given):
        if config not in configs.values():
            label = _label(config)
            configs[f"{label} #{len(configs)}" if label in configs else label] = config
    return configs


def _label(config: Speculative) -> str:
    if isinstance(config, str):
        return config
    rest = {name: value for name, value in config.items() if value is not None}
    model, length = rest.pop("model", None), rest.pop("num_speculative_tokens", None)
    words = [rest.pop("method", "" if model else "auto"), model and PurePath(model).name, length and f"k={length}"]
    words += [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in rest.items()]
    return " ".join(filter(None, words))


def make_jobs(rows: Sequence[Row], params: SamplingParams, repeats: int) -> list[Job]:
    """Different prompts share a salt, and so a cache, as real traffic does. No prompt meets its salt twice."""
    options = params.structured_outputs or {}
    if options and not names_constraint(options) and all(row.schema is None for row in rows):
        raise OptionError("structured_outputs has only options, and no row has a schema for them; remove it")
    jobs: list[Job] = []
    for repeat in range(repeats):
        copies: Counter[str] = Counter()
        for row in rows:
            prompt = _prompt_key(row)
            own = {
                "structured_outputs": _constraint(row, options),
                "cache_salt": f"repeat {repeat}, copy {copies[prompt]}",
                "seed": derived_seed(params.seed, len(jobs)) if params.is_seeded else None,
            }
            copies[prompt] += 1
            jobs.append(Job(row, repeat, params.model_copy(update=own)))
    return jobs


def names_constraint(options: dict[str, Any]) -> bool:
    return any(options.get(kind) is not None for kind in _CONSTRAINT_KINDS)


def _prompt_key(row: Row) -> str:
    return json.dumps([(message["role"], message["content"]) for message in row.messages], sort_keys=True)


def _constraint(row: Row, options: dict[str, Any]) -> dict[str, Any] | None:
    if row.schema is None:
        return options if names_constraint(options) else None
    if names_constraint(options):
        raise OptionError(f"structured_outputs and the row {row.id!r} both give a constraint; keep one")
    return {**options, "json": row.schema}


def derived_seed(seed: int | None, index: int) -> int:
    """With one seed for all, every reply would be drawn with the same noise."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=6).digest())
