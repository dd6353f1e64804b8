"""Tiny generated models, and the schemas and configs that tests use with them."""

from functools import partial
from unittest import mock

import transformers
from tokenizers import Tokenizer, decoders, models

from surefoot import LLM
from surefoot.engine.models.generated import heads, tiny_models
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.engine.startup.build import start_engine
from tests.helpers import internals

EOS = tiny_models.EOS
byte_tokenizer = tiny_models.byte_tokenizer
random_model = tiny_models.random_model
perturb = tiny_models.perturb
save = tiny_models.save

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PET = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
# Every value is bounded, so even a random model finishes it.
SMALL_PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 30},
        "tags": {"type": "array", "items": {"enum": ["a", "b", "é"]}, "maxItems": 3},
    },
    "required": ["name", "age"],
}


def endless(depth=12):
    """A schema that takes too long to compile: its unions all overlap, so each level multiplies the work."""
    levels = {
        f"d{level}": {
            "oneOf": [{"allOf": [{"$ref": f"#/$defs/d{level + 1}"}], "required": [f"{key}{level}"]} for key in "abc"]
        }
        for level in range(depth)
    }
    return {"json": {"$ref": "#/$defs/d0", "$defs": {**levels, f"d{depth}": {"type": "object"}}}}


HEAD_KINDS = {"dflash": None, "dflash2": "LFM2", "dspark": "Qwen3.5", "mtp": "Qwen3.5", "assistant": "Gemma 4, small"}
"""The heads other than EAGLE's, each with the family of a target for it."""


def save_with_head(folder, kind, tokenizer, **settings):
    """Saves a target with a head of one of `HEAD_KINDS`. Returns the model, its folder and the speculative_config."""
    model = random_model(len(tokenizer), **TINY_FAMILIES.get(HEAD_KINDS[kind], {}) | settings)
    target = save(folder / "target", model, tokenizer)
    if kind == "mtp":
        return model, target, heads.add_mtp_head(folder / "target", model)
    if kind == "assistant":
        return model, target, heads.save_assistant(folder / "head", heads.random_assistant(model, num_centroids=4))
    return model, target, heads.save_dflash_head(folder / "head", model, kind)


def letter_tokenizer():
    """Four tokens: a, the end, b and c."""
    core = Tokenizer(models.BPE({"a": 0, "</s>": EOS, "b": 2, "c": 3}, []))
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def with_graphs(model, capture, **options):
    """An LLM that pads its stages as for CUDA graphs, and captures them with `capture`."""
    with mock.patch("surefoot.engine.llm.start_engine", partial(start_engine, capture=capture)):
        return LLM(model, **options)


def padding_only(function):
    """A capture that runs the stages anew for each replay, which suits the compiled kernels too."""
    function()  # as CUDA's does
    return function


def drafting(model, length=5, **more):
    """A draft model's config. With a length of None the tuner chooses, and seldom drafts for a model this small."""
    return {"method": "draft_model", "model": model, "num_speculative_tokens": length, **more}


def ngram(length=5, **more):
    return {"method": "ngram", "num_speculative_tokens": length, "prompt_lookup_min": 1, **more}


def user(text):
    return [{"role": "user", "content": text}]


def reply_of(results):
    [result] = results
    [output] = result.outputs
    return output


def is_empty(llm):
    """Whether the engine has no requests left, and all its blocks are free."""
    scheduler = internals.scheduler(llm)
    pools = scheduler.pool, getattr(scheduler.hybrid_cache, "pool", scheduler.pool)
    return not internals.engine(llm).is_busy and all(pool.num_free == pool.size for pool in pools)


def following(script):
    """A logits processor under which the model writes these tokens."""

    def processor(logits, prefixes):
        for row, written in enumerate(prefixes.output_lengths.tolist()):
            if written < len(script):
                logits[row, script[written]] += 1000
        return logits

    return processor
