"""An event's figures, and how far they are from what the machine allows."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
import transformers

from surefoot.bench.online.load import Load
from surefoot.bench.online.results import Limits, summarise
from surefoot.bench.race.runs import Heat, Outcome
from surefoot.bench.race.scenarios import Event, Measure, Metric, model_name
from surefoot.bench.race.servers import OURS, OURS_PAIRED
from surefoot.kernels.quantization import GROUP


class Standing(NamedTuple):
    measure: Measure
    figures: dict[str, float]  # by entrant
    rival: str  # llama.cpp's best
    bound: float | None  # the best figure that memory, or arithmetic in float32, allows
    failed: int  # requests, of all entrants

    def times_as_fast(self, figure: float, other: float | None = None) -> float:
        other = self.figures[self.rival] if other is None else other
        return other / figure if self.measure.metric == "first token" else figure / other


def _figure(metric: Metric, heats: Sequence[Heat]) -> float:
    done = [pair for heat in heats for pair in heat.done]
    result = summarise(Load(), done, sum(heat.seconds for heat in heats), Limits())
    if metric == "first token":
        return result.seconds_to_first_token.mean if result.seconds_to_first_token else float("inf")
    if metric == "right":
        return sum(bool(reply.right) for reply in result.requests)
    return result.tokens_per_second if metric == "total" else result.decode_tokens_per_second or 0.0


def _bound(event: Event, metric: Metric, heats: Sequence[Heat], outcome: Outcome) -> float | None:
    config = transformers.AutoConfig.from_pretrained(model_name(event.size))
    with torch.device("meta"):
        weights: int = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if metric == "decode" and event.speculation == "off":
        return statistics.median(outcome.bytes_per_second) / (weights * (1 + 2 / GROUP if event.is_int8 else 2))
    exchanges = [exchange for heat in heats for _, exchange in heat.done]
    read = sum(each.prompt_tokens - each.cached_tokens for each in exchanges)
    written = sum(each.output_tokens for each in exchanges)
    each_weight = 2 / statistics.median(outcome.operations_per_second)  # seconds
    reading: float = read * (weights - config.vocab_size * config.hidden_size) * each_weight
    writing = written * weights * each_weight
    bounds = {
        "decode": written / writing,
        "total": written / (reading + writing),
        "first token": reading / len(exchanges),
    }
    return bounds.get(metric)


def standing(event: Event, measure: Measure, outcome: Outcome) -> Standing:
    heats = {name: [h for h in own if h.workload in measure.workloads] for name, own in outcome.heats.items()}
    figures = {name: _figure(measure.metric, own) for name, own in heats.items()}
    rivals = [name for name in figures if name not in (OURS, OURS_PAIRED)]
    best = (min if measure.metric == "first token" else max)(rivals, key=figures.__getitem__)
    failed = sum(each.error is not None for own in heats.values() for heat in own for _, each in heat.done)
    return Standing(measure, figures, best, _bound(event, measure.metric, heats[OURS], outcome), failed)
