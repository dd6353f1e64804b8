"""Requests with random options, for the tests of one seed, one answer."""

import torch

from surefoot import SamplingParams
from tests.helpers import tiny
from tests.helpers.quotes import QUOTE, or_null, record

SOURCE = 'the cat sat on the "red" mat\\\nthe cat ate 12 😀 北京'
QUOTED = record(a=QUOTE, b=or_null({**QUOTE, "pattern": "^[0-9]+$"}), c=or_null({**QUOTE, "pattern": "@"}))
QUOTE_GRAMMARS = [
    {"json": QUOTED, "source": SOURCE, "max_whitespace": 1},
    {"json": {"type": "array", "items": QUOTE, "uniqueItems": True}, "source": SOURCE, "on_length": "close"},
]
GRAMMARS = [
    {"json": tiny.SMALL_PET},
    {"json_object": True},
    {"json": tiny.PET, "on_length": "close"},
    {"json": {"type": "array", "items": tiny.SMALL_PET, "uniqueItems": True}, "on_length": "close", "key_order": "any"},
    {"json": {"type": "array", "items": {"type": "integer", "multipleOf": 3}}, "backend": "outlines"},
    {"regex": "([a-e]{1,4} ){3,9}[0-9]+"},
    {"choice": ["the cat sat", "the cat", "red"]},
    {"grammar": 'root ::= "(" root* ")" | "a"'},
]


def penalize_echo(logits, prefixes):
    """Depends on the true prefix, drafts included."""
    logits[torch.arange(len(logits)), prefixes.last(2)[:, 0]] -= 1.0 + prefixes.output_lengths % 3
    return logits


def random_request(rng, stem, vocab):
    def ids(count):
        return rng.sample(range(vocab), count)

    options = {
        "top_k": rng.choice([1, 5, 40]),
        "top_p": rng.choice([0.3, 0.9]),
        "min_p": 0.1,
        "repetition_penalty": rng.choice([0.7, 1.4]),
        "frequency_penalty": rng.uniform(-1, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "logit_bias": {token: rng.uniform(-5, 7) for token in [tiny.EOS, *ids(5)]},
        "allowed_token_ids": [tiny.EOS, *ids(rng.choice([4, 200]))],
        "bad_words": ["a", "ab", "cat", "((", '":'],
        "logits_processors": [penalize_echo],
        "min_tokens": rng.randint(1, 8),
        "stop": ["e", "a ", '", '][rng.randint(0, 2) :],
        "stop_token_ids": ids(6),
        "ignore_eos": True,
        "n": rng.randint(2, 3),
        "logprobs": rng.randint(0, 5),
        "prompt_logprobs": rng.randint(0, 2),
        "logprobs_mode": "processed_logprobs",
        "structured_outputs": rng.choice(GRAMMARS),
        "thinking_token_budget": rng.randint(0, 6),
        "speculation": False,
        "cache_salt": rng.choice("ab"),
    }
    chances = {"logprobs": 0.7, "structured_outputs": 0.4, "speculation": 0.1, "thinking_token_budget": 0.1}
    chosen = {name: value for name, value in options.items() if rng.random() < chances.get(name, 0.22)}
    temperature = rng.choice([0.5, 1, 1.5] if "n" in chosen else [0, 0, 0.5, 1, 1.5])
    seed = rng.randrange(99)
    if "structured_outputs" in chosen and seed % 5 == 0:
        chosen["structured_outputs"] = QUOTE_GRAMMARS[seed % 2]
    params = SamplingParams(temperature=temperature, seed=seed, max_tokens=rng.choice([8, 21, 56, 57]), **chosen)
    return stem[: rng.choice([0, 16, 33, 50])] + ids(rng.randint(1, 5)), params


def answer(result):
    return result.outputs, result.prompt_logprobs, result.error is None
