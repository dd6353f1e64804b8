"""Under a JSON constraint, penalties neither count nor touch keys and punctuation."""

import json
import re
from collections import Counter

import pytest

from surefoot import LLM, SamplingParams
from tests.helpers import internals, tiny

FREQUENCY_PENALTY = 0.5
PRESENCE_PENALTY = 0.25
NAME = {"enum": ["name", "a", 'a"b', "the cat"]}
SCHEMA = {
    "type": "array",
    "items": {"properties": {"name": NAME, "age": {"enum": [4, 44, True]}}, "required": ["name", "age"]},
    "minItems": 3,
    "maxItems": 3,
}
# A key or a string value, whose closing quote may be still to come, or else a value without quotes.
KEY_OR_VALUE = re.compile(r'(?P<lead>[:{,]\s*)"(?P<string>(?:[^"\\]|\\.?)*)"?|:(?P<unquoted>\s*[\w.]+)', re.DOTALL)


def is_inside_a_value(text_before, token_text):
    """Whether a token lies wholly within one value, quotes aside. This shares no code with the engine's scanner."""
    text = text_before + token_text
    for match in KEY_OR_VALUE.finditer(text):
        if match["unquoted"] and token_text.strip():
            start, end = match.span("unquoted")
        elif match["lead"] and match["lead"].startswith(":"):
            start, end = match.span("string")
        else:
            continue
        if start <= len(text_before) and end == len(text):
            return True
    return False


def penalty(count):
    return FREQUENCY_PENALTY * count + PRESENCE_PENALTY if count else 0


def raw_logprobs(llm, prompt_token_ids, token_ids):
    """The target's own distribution at each position of a reply."""
    [result] = llm.generate(prompt_token_ids + token_ids, SamplingParams(max_tokens=1, prompt_logprobs=-1))
    return result.prompt_logprobs[-len(token_ids) :]


@pytest.mark.parametrize("penalize_structure", [False, True])
def test_each_position_is_penalized_by_the_value_tokens_before_it(target, drafter, tokenizer, penalize_structure):
    llm = LLM(
        target, speculative_config=tiny.drafting(drafter, 4), max_logprobs=-1, num_kv_blocks=14, max_model_len=200
    )
    params = SamplingParams(
        seed=1,
        n=5,
        frequency_penalty=FREQUENCY_PENALTY,
        presence_penalty=PRESENCE_PENALTY,
        structured_outputs={"json": SCHEMA, "max_whitespace": 1, "penalize_structure": penalize_structure},
        logprobs=-1,
        logprobs_mode="processed_logprobs",
    )
    [result] = llm.generate("hi", params)
    assert internals.scheduler(llm).num_preemptions > 0

    num_penalized_positions = 0
    for output in result.outputs:
        assert len(json.loads(output.text)) == 3
        raw_tables = raw_logprobs(llm, result.prompt_token_ids, output.token_ids)
        counts = Counter()
        text = ""
        for chosen, processed, raw in zip(output.token_ids, output.logprobs, raw_tables, strict=True):
            penalizable = {
                token for token in processed if penalize_structure or is_inside_a_value(text, tokenizer.decode(token))
            }
            penalties = {token: penalty(counts[token]) if token in penalizable else 0 for token in processed}
            # With the penalties added back, the two distributions differ only by their normalizing constants.
            shifts = [processed[token].logprob - raw[token].logprob + penalties[token] for token in processed]
            assert max(shifts) - min(shifts) < 1e-4, text
            if len(set(penalties.values())) > 1:
                num_penalized_positions += 1
            if chosen in penalizable:
                counts[chosen] += 1
            text += tokenizer.decode(chosen)
    assert num_penalized_positions > 10
