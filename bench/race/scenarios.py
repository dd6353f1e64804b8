"""What is compared: the models, workloads and settings, and the figures that each scenario gives."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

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

    @property
    def model_label(self) -> str:
        precision = " in 8 bits" if self.is_int8 else ""
        speculation = {"off": ", no speculation", "auto": "", "draft_model": " with the draft model"}[self.speculation]
        return self.model_size + precision + speculation


def model_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


DRAFT_MODEL_SIZE = "135M"

_DEFAULT_FLAGS = ""
_DRAFTS = "--spec-type draft-simple"
_DRAFTS_OF_7 = f"{_DRAFTS} --spec-draft-n-max 7 --spec-draft-p-min 0.6"
_DRAFTS_OF_15 = f"{_DRAFTS} --spec-draft-n-max 15 --spec-draft-p-min 0.75"
_NGRAM_DRAFTS = "--spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4 --spec-type ngram-simple"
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
