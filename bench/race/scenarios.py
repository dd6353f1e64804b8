"""What is compared: the models, workloads and settings, and the figures that each scenario gives."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from surefoot.workloads import Row

Metric = Literal[
    "decode",  # tokens a second, from each reply's first token to its last
    "with prefill",  # tokens a second, over the whole time
    "time to first token",  # the mean, in seconds
    "correct answers",  # a count
]


class Comparison(NamedTuple):
    """One row of the table: a metric over some of a scenario's workloads."""

    workloads: Sequence[str]
    metric: Metric


class Scenario(NamedTuple):
    """A model, its servers' settings, and the requests that they all get."""

    model_size: str  # of SmolLM2
    num_rows: dict[str, int]  # by workload, from the top of its file
    comparisons: Sequence[Comparison]
    llama_cpp_flags: Sequence[str]  # llama.cpp runs once with each entry, and its best result counts
    speculation: Literal["off", "auto", "draft_model"] = "off"
    is_int8: bool = False
    concurrency: int = 1
    max_tokens: int = 128
    max_prompt_chars: int | None = None  # longer rows are passed over
    quant: str | None = None  # the type of the GGUF file that both engines run, such as Q4_K_M; None is 16 bits
    group: str | None = None  # the scenarios of a group run together, and share the requests that they have in common

    @property
    def model_label(self) -> str:
        precision = " in 8 bits" if self.is_int8 else ""
        if self.quant:
            precision = f" {self.quant}"
        if self.speculation == "off":
            return f"{self.model_size}{precision}, no speculation"
        always_has_draft_model = self.speculation == "draft_model" and not self.quant
        return self.model_size + precision + (" with the draft model" if always_has_draft_model else "")

    def rows(self, workload: str, all_rows: Sequence[Row]) -> list[Row]:
        """The rows of a workload that this scenario sends."""
        limit = self.max_prompt_chars or math.inf
        rows = [row for row in all_rows if sum(len(str(message["content"])) for message in row.messages) <= limit]
        return rows[: self.num_rows[workload]]


def model_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


MODEL_SIZES = ("135M", "360M", "1.7B")
DRAFT_MODEL_SIZE = "135M"
DRAFT_MODEL_QUANT = "Q8_0"
DRAFT_MODEL_TYPE = "draft-simple"  # llama.cpp's name for drafting with a model

_DEFAULT_FLAGS = ""
_DRAFTS = f"--spec-type {DRAFT_MODEL_TYPE}"
_DRAFTS_OF_7 = f"{_DRAFTS} --spec-draft-n-max 7 --spec-draft-p-min 0.6"
_DRAFTS_OF_15 = f"{_DRAFTS} --spec-draft-n-max 15 --spec-draft-p-min 0.75"
_NGRAM_DRAFTS = "--spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4 --spec-type ngram-simple"
# llama.cpp multiplies quantized weights by 4 rows at a time, so 3 draft tokens suit it best.
_NGRAM_DRAFTS_OF_3 = "--spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3 --spec-type ngram-simple"
_FLASH_ATTENTION_ON_AND_OFF = ("--flash-attn on", "--flash-attn off")

SCENARIOS = {
    "json": Scenario(
        model_size="1.7B",
        num_rows={"extract": 8, "calls": 8},
        comparisons=[
            Comparison(["extract"], "decode"),
            Comparison(["calls"], "decode"),
            Comparison(["extract", "calls"], "with prefill"),
        ],
        llama_cpp_flags=[_DRAFTS, _DRAFTS_OF_7, _DRAFTS_OF_15],
        speculation="draft_model",
    ),
    "chat": Scenario(
        model_size="1.7B",
        num_rows={"chat": 6},
        comparisons=[Comparison(["chat"], "decode")],
        llama_cpp_flags=[_DRAFTS, _DRAFTS_OF_7],
        speculation="draft_model",
    ),
    "plain": Scenario(
        model_size="1.7B",
        num_rows={"extract": 8},
        comparisons=[Comparison(["extract"], "decode")],
        llama_cpp_flags=[_DEFAULT_FLAGS],
    ),
    "small": Scenario(
        model_size="135M",
        num_rows={"extract": 16},
        comparisons=[Comparison(["extract"], "decode")],
        llama_cpp_flags=_FLASH_ATTENTION_ON_AND_OFF,
    ),
    "prefill": Scenario(
        model_size="1.7B",
        num_rows={"calls": 8},
        comparisons=[Comparison(["calls"], "time to first token")],
        llama_cpp_flags=_FLASH_ATTENTION_ON_AND_OFF,
        max_tokens=1,
    ),
    "batch": Scenario(
        model_size="360M",
        num_rows={"extract": 32},
        comparisons=[Comparison(["extract"], "with prefill")],
        llama_cpp_flags=[*_FLASH_ATTENTION_ON_AND_OFF, _NGRAM_DRAFTS],
        speculation="auto",
        concurrency=16,
    ),
    "int8": Scenario(
        model_size="1.7B",
        num_rows={"extract": 8},
        comparisons=[Comparison(["extract"], "decode")],
        llama_cpp_flags=_FLASH_ATTENTION_ON_AND_OFF,
        is_int8=True,
    ),
    "right": Scenario(
        model_size="360M",
        num_rows={"calls": 1000},
        comparisons=[Comparison(["calls"], "correct answers")],
        llama_cpp_flags=[_DEFAULT_FLAGS],
        speculation="auto",
        concurrency=8,
    ),
}
"""The race in 16 bits, by the names in `--events`."""

QUANTIZED_SCENARIOS = {
    "json": Scenario(
        model_size="1.7B",
        num_rows={"extract": 5, "calls": 5},
        comparisons=[
            Comparison(["extract"], "decode"),
            Comparison(["calls"], "decode"),
            Comparison(["extract"], "with prefill"),
            Comparison(["calls"], "with prefill"),
        ],
        llama_cpp_flags=[
            *_FLASH_ATTENTION_ON_AND_OFF,
            *(f"{_DRAFTS} {flash_attention}" for flash_attention in _FLASH_ATTENTION_ON_AND_OFF),
            _DRAFTS_OF_7,
            _NGRAM_DRAFTS_OF_3,
        ],
        speculation="draft_model",
        group="json",
    ),
    "chat": Scenario(
        model_size="1.7B",
        num_rows={"chat": 3},
        comparisons=[Comparison(["chat"], "decode")],
        llama_cpp_flags=[*_FLASH_ATTENTION_ON_AND_OFF, _DRAFTS, _DRAFTS_OF_7],
        speculation="draft_model",
        max_prompt_chars=500,  # which leaves out summaries and RAG, whose replies copy from their prompts
    ),
    "plain": SCENARIOS["plain"]._replace(
        num_rows={"extract": 5}, llama_cpp_flags=_FLASH_ATTENTION_ON_AND_OFF, group="json"
    ),
    "small": SCENARIOS["small"],
    "prefill": SCENARIOS["prefill"]._replace(num_rows={"calls": 5}, group="json"),
    "batch": SCENARIOS["batch"],
    "right": SCENARIOS["right"],
}
"""The race on one GGUF file. `plan_race` gives each scenario its `quant`."""


def plan_race(
    names: Sequence[str], quant: str | None, rows_per_client: int | None = None, model_size: str | None = None
) -> list[list[Scenario]]:
    """Returns the named scenarios, in groups that run together. The last two arguments override their own values."""
    groups: dict[str, list[Scenario]] = {}
    for name in dict.fromkeys(names):
        scenario = QUANTIZED_SCENARIOS[name]._replace(quant=quant) if quant else SCENARIOS[name]
        if rows_per_client:
            num_rows = dict.fromkeys(scenario.num_rows, rows_per_client * scenario.concurrency)
            scenario = scenario._replace(num_rows=num_rows)
        if model_size:
            scenario = scenario._replace(model_size=model_size)
        groups.setdefault(scenario.group or name, []).append(scenario)
    return list(groups.values())
