"""Under a JSON constraint, penalties neither count nor touch keys and punctuation."""

import json
import re
from collections import Counter

import pytest

from surefoot import LLM, SamplingParams
from tests.helpers import internals, tiny

WORD = {"enum": ["name", "a", 'a"b', "the cat"]}
LIST = {
    "type": "array",
    "items": {"properties": {"name": WORD, "age": {"enum": [4, 44, True]}}, "required": ["name", "age"]},
    "minItems": 3,
    "maxItems": 3,
}


def lies_in_a_value(before, token):
    """By a regular expression over the whole text, which is finished off so that an open string is one too."""
    text = before + token
    for match in re.finditer(r'([:{,]\s*)"((?:[^"\\]|\\.?)*)"?|:(\s*[\w.]+)', text, re.DOTALL):
        group = 3 if match[3] else 2 if match[1].startswith(":") else None
        if (
            group
            and match.start(group) <= len(before)
            and match.end(group) == len(text)
            and (group == 2 or token.strip())
        ):
            return True
    return False


@pytest.mark.parametrize("everything", [False, True])
def test_each_position_is_penalised_by_the_value_tokens_before_it(target, drafter, tokenizer, everything):
    constraint = {"json": LIST, "max_whitespace": 1, "penalize_structure": everything}
    options = {"structured_outputs": constraint, "logprobs": -1, "logprobs_mode": "processed_logprobs"}
    llm = LLM(
        target, speculative_config=tiny.drafting(drafter, 4), max_logprobs=-1, num_kv_blocks=14, max_model_len=200
    )
    [result] = llm.generate("hi", SamplingParams(seed=1, n=5, frequency_penalty=0.5, presence_penalty=0.25, **options))
    assert internals.scheduler(llm).preemptions > 0
    penalised = 0
    for output in result.outputs:
        assert len(json.loads(output.text)) == 3
        scored = SamplingParams(max_tokens=1, prompt_logprobs=-1)
        raw = llm.generate(result.prompt_token_ids + output.token_ids, scored)[0].prompt_logprobs[
            -len(output.token_ids) :
        ]
        counts, before = Counter(), ""
        for token, ours, theirs in zip(output.token_ids, output.logprobs, raw, strict=True):
            subject = {other for other in ours if everything or lies_in_a_value(before, tokenizer.decode(other))}
            costs = {
                other: 0.5 * counts[other] + 0.25 * bool(counts[other]) if other in subject else 0 for other in ours
            }
            shifts = [ours[other].logprob - theirs[other].logprob + costs[other] for other in ours]
            assert max(shifts) - min(shifts) < 1e-4, before
            penalised += len(set(costs.values())) > 1
            counts[token] += token in subject
            before += tokenizer.decode(token)
    assert penalised > 10
