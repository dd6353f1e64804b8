"""What the comparison will run: the speculative configs, and the same requests for each of them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from surefoot import OptionError, SamplingParams
from surefoot.bench.common.request_params import derived_seed
from surefoot.workloads import Row

ConfigValue = str | dict[str, Any]  # a speculative config as a user writes it: "off", "auto" or an object
OFF = "off"  # the baseline's config, and its label

_CONSTRAINT_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
# The batch drains at the end of each slice. With this many requests for each sequence, that is a small part of a slice.
_MIN_REQUESTS_PER_SEQ = 4


@dataclass(frozen=True)
class PlannedRequest:
    """One repeat of one row, with its own constraint, seed and cache salt."""

    row: Row
    repeat: int
    params: SamplingParams


@dataclass(frozen=True)
class Plan:
    """Every config runs every request, at each concurrency."""

    model: str
    engine_options: dict[str, Any]
    params: SamplingParams  # as the user gave them
    configs: dict[str, ConfigValue]  # by label; the first is off
    concurrencies: list[int]
    requests: list[PlannedRequest]

    def slices(self, concurrency: int) -> list[list[PlannedRequest]]:
        """Cuts the requests, in order, into even slices. All configs finish a slice before any starts the next."""
        total = len(self.requests)
        count = total if concurrency == 1 else max(1, total // (_MIN_REQUESTS_PER_SEQ * concurrency))
        return [self.requests[total * index // count : total * (index + 1) // count] for index in range(count)]


def label_configs(given: Sequence[ConfigValue]) -> dict[str, ConfigValue]:
    """Returns off and then each distinct config, under a unique label that is short enough for a table."""
    configs: dict[str, ConfigValue] = {}
    for config in (OFF, *given):
        if config in configs.values():
            continue
        label = _label(config)
        if label in configs:
            label += f" #{len(configs)}"
        configs[label] = config
    return configs


def _label(config: ConfigValue) -> str:
    """For example "draft_model SmolLM2-135M-Instruct k=5 combine=false"."""
    if isinstance(config, str):
        return config
    options = {name: value for name, value in config.items() if value is not None}
    model = options.pop("model", None)
    draft_length = options.pop("num_speculative_tokens", None)
    words = [options.pop("method", "" if model else "auto")]
    if model:
        words.append(PurePath(model).name)
    if draft_length:
        words.append(f"k={draft_length}")
    words += [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in options.items()]
    return " ".join(filter(None, words))


def make_requests(rows: Sequence[Row], params: SamplingParams, repeats: int) -> list[PlannedRequest]:
    """Returns a request for each repeat of each row.

    Different prompts share a cache salt, and so share prefixes as real traffic does. Copies of one prompt never share
    a salt, so no prompt finds itself in the cache.
    """
    options = params.structured_outputs or {}
    if options and not has_constraint(options) and all(row.schema is None for row in rows):
        raise OptionError("structured_outputs gives options but no constraint, and no row has a schema; remove it")
    requests: list[PlannedRequest] = []
    for repeat in range(repeats):
        copies_seen: Counter[str] = Counter()
        for row in rows:
            prompt = _prompt_key(row)
            overrides = {
                "structured_outputs": _constraint(row, options),
                "cache_salt": f"repeat {repeat}, copy {copies_seen[prompt]}",
                "seed": derived_seed(params.seed, len(requests)) if params.is_seeded else None,
            }
            copies_seen[prompt] += 1
            requests.append(PlannedRequest(row, repeat, params.model_copy(update=overrides)))
    return requests


def has_constraint(structured_outputs: dict[str, Any]) -> bool:
    """Whether it gives a constraint, such as `regex`, rather than only options, such as `on_length`."""
    return any(structured_outputs.get(kind) is not None for kind in _CONSTRAINT_KINDS)


def _prompt_key(row: Row) -> str:
    return json.dumps([(message["role"], message["content"]) for message in row.messages], sort_keys=True)


def _constraint(row: Row, options: dict[str, Any]) -> dict[str, Any] | None:
    """Merges the row's schema with the user's `structured_outputs`."""
    if row.schema is None:
        return options if has_constraint(options) else None
    if has_constraint(options):
        raise OptionError(f"structured_outputs and the row {row.id!r} both give a constraint; keep one")
    return {**options, "json": row.schema}
