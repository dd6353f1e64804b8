"""`on_length: "close"`: a reply is valid within its budget, and says whether the budget changed it."""

import json

import jsonschema
import pytest

from surefoot import LLM, GrammarError, OptionError, SamplingParams
from tests.helpers import tiny

ZOO = {
    "type": "object",
    "properties": {
        "keeper": {"type": "string", "format": "email"},
        "pets": {"type": "array", "items": tiny.PET, "minItems": 2, "uniqueItems": True},
        "open": {"type": "boolean"},
    },
    "required": ["pets", "open"],
}


def closing_params(schema, max_tokens, **options):
    return SamplingParams(max_tokens=max_tokens, structured_outputs={"json": schema, "on_length": "close"}, **options)


@pytest.mark.parametrize("rule", ["coupled", "block", "rejection"])
def test_every_budget_ends_in_a_valid_value(target, drafter, rule):
    llm = LLM(target, speculative_config=tiny.drafting(drafter, 4, verification=rule))
    budgets = range(48, 120, 6)
    results = llm.generate(
        ["hi"] * len(budgets), [closing_params(ZOO, budget, n=3, temperature=1.5) for budget in budgets]
    )
    for budget, result in zip(budgets, results, strict=True):
        assert result.error is None
        for output in result.outputs:
            jsonschema.validate(json.loads(output.text), ZOO)
            assert len(output.token_ids) <= budget
            assert output.cut_short == (output.finish_reason == "length")
    assert sum(result.speculation.accepted for result in results) > 100


def test_only_a_budget_below_the_shortest_reply_is_refused(plain, tokenizer):
    min_tokens = len(tokenizer.encode('{"name":"","age":0}'))
    output = tiny.reply_of(plain.generate("hi", closing_params(tiny.PET, min_tokens)))
    assert json.loads(output.text).keys() == {"name", "age"}
    with pytest.raises(GrammarError, match=f"takes {min_tokens} tokens, and there is room for {min_tokens - 1}"):
        plain.generate("hi", closing_params(tiny.PET, min_tokens - 1))


def test_a_reply_is_cut_short_exactly_if_it_needed_more_room(speculating):
    """With one seed, a reply that the budget did not change is the one that an ample budget gives."""
    constraint = {"json": tiny.SMALL_PET, "max_whitespace": 1}
    ample = SamplingParams(seed=5, n=24, structured_outputs=constraint)
    tight = SamplingParams(seed=5, n=24, max_tokens=44, structured_outputs={**constraint, "on_length": "close"})
    ample_outputs, tight_outputs = (result.outputs for result in speculating.generate(["hi"] * 2, [ample, tight]))
    for ample_output, output in zip(ample_outputs, tight_outputs, strict=True):
        assert output.cut_short == (len(ample_output.token_ids) > 44)
        assert output.cut_short or output == ample_output
    assert 0 < sum(output.cut_short for output in tight_outputs) < 24


def test_a_reply_that_the_budget_changed_is_marked_though_it_ends_early(plain, tokenizer):
    schema = {"type": "array", "items": {"const": "x" * 20}}
    bias_to_go_on = dict.fromkeys(tokenizer.convert_tokens_to_ids([",", '"']), 50)
    params = SamplingParams(
        max_tokens=40,
        logit_bias=bias_to_go_on,
        structured_outputs={"json": schema, "on_length": "close", "max_whitespace": 0},
    )
    output = tiny.reply_of(plain.generate("hi", params))
    assert (json.loads(output.text), output.token_ids[-1]) == (["x" * 20], tiny.EOS)
    assert (output.finish_reason, output.cut_short) == ("length", True)


def test_the_completion_uses_only_tokens_that_the_request_allows(speculating, tokenizer):
    allowed_ids = [tiny.EOS, *tokenizer.convert_tokens_to_ids(list('{}":,0namegx'))]
    [result] = speculating.generate("hi", closing_params(tiny.PET, 22, n=8, allowed_token_ids=allowed_ids))
    assert all(json.loads(output.text).keys() == {"name", "age"} for output in result.outputs)
    with pytest.raises(OptionError, match="closing needs a stop token"):
        speculating.generate("hi", closing_params(tiny.PET, 22, allowed_token_ids=allowed_ids[1:]))
