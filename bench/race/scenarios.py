"""What is raced, with which settings, and what Surefoot aims at."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Metric = Literal["decode", "total", "first token", "right"]


class Measure(NamedTuple):
    label: str
    workloads: Sequence[str]
    metric: Metric
    goal: float | None  # times as fast as llama.cpp


class Event(NamedTuple):
    size: str  # of SmolLM2
    rows: dict[str, int]  # the first so many of each workload
    measures: Sequence[Measure]
    rival_flags: Sequence[str]  # llama.cpp runs with each, and the best counts
    speculation: Literal["off", "auto", "135M"] = "off"
    is_int8: bool = False
    clients: int = 1
    max_tokens: int = 128


def model_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


_DRAFTS = "--spec-type draft-simple"
_LONG_DRAFTS = f"{_DRAFTS} --spec-draft-n-max 7 --spec-draft-p-min 0.6"
_COPIES = "--spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4 --spec-type ngram-simple"
_EITHER_ATTENTION = ("--flash-attn on", "--flash-attn off")

EVENTS = {
    "json": Event(
        "1.7B",
        {"extract": 8, "calls": 8},
        [
            Measure("1.7B with the drafter, extract, decode", ["extract"], "decode", 2.0),
            Measure("1.7B with the drafter, calls, decode", ["calls"], "decode", 2.0),
            Measure("1.7B with the drafter, both, with prefill", ["extract", "calls"], "total", 1.4),
        ],
        [_DRAFTS, _LONG_DRAFTS, f"{_DRAFTS} --spec-draft-n-max 15 --spec-draft-p-min 0.75"],
        speculation="135M",
    ),
    "chat": Event(
        "1.7B",
        {"chat": 6},
        [Measure("1.7B with the drafter, chat, decode", ["chat"], "decode", 1.5)],
        [_DRAFTS, _LONG_DRAFTS],
        speculation="135M",
    ),
    "plain": Event(
        "1.7B",
        {"extract": 8},
        [Measure("1.7B plain, extract, decode", ["extract"], "decode", 1.15)],
        [""],
    ),
    "small": Event(
        "135M",
        {"extract": 16},
        [Measure("135M plain, extract, decode", ["extract"], "decode", 1.1)],
        _EITHER_ATTENTION,
    ),
    "prefill": Event(
        "1.7B",
        {"calls": 8},
        [Measure("1.7B plain, calls, first token", ["calls"], "first token", 0.95)],
        _EITHER_ATTENTION,
        max_tokens=1,
    ),
    "batch": Event(
        "360M",
        {"extract": 32},
        [Measure("360M, 16 clients, extract, with prefill", ["extract"], "total", 1.7)],
        [*_EITHER_ATTENTION, _COPIES],
        speculation="auto",
        clients=16,
    ),
    "int8": Event(
        "1.7B",
        {"extract": 8},
        [Measure("1.7B plain, 8 bits, extract, decode", ["extract"], "decode", 1.3)],
        _EITHER_ATTENTION,
        is_int8=True,
    ),
    "right": Event(
        "360M",
        {"calls": 1000},
        [Measure("360M, all of calls, right", ["calls"], "right", None)],
        [""],
        speculation="auto",
        clients=8,
    ),
}
