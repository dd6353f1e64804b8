"""A constraint starts at the very next byte after the end of the reasoning."""

import json

import jsonschema
import pytest
import torch

from surefoot import LLM, SamplingParams
from surefoot.spec_decode.types import DraftTokens
from tests.helpers import tiny
from tests.helpers.proposers import FakeDrafter

END = "</think>"


@pytest.fixture(scope="module")
def straddling(tmp_path_factory):
    """A model with the tokens `>{"` and `>x`, which complete the marker and go on past it."""
    tokenizer = tiny.byte_tokenizer(262, ['>{"'] * 3 + [">x", "th"] * 2, split=False)
    assert [len(tokenizer.encode(text)) for text in ('>{"', ">x")] == [1, 1]
    return tiny.save(tmp_path_factory.mktemp("straddling"), tiny.random_model(len(tokenizer)), tokenizer)


class ScriptedDrafter(FakeDrafter):
    def __init__(self, llm, script):
        super().__init__(llm)
        self._script = torch.tensor([*script, *[5] * 300])

    def draw(self, slots, offset):
        state = self.device_state.slot_state
        tokens = self._script[state.lengths[slots] - state.prompt_lengths[slots] + offset]
        return DraftTokens(tokens, torch.ones_like(tokens, dtype=torch.bool)), [False] * len(slots)


@pytest.mark.parametrize("ending", [END + '{"name"', END + "x", END + '{{"name"'])
@pytest.mark.parametrize("reasoning", ["", "a", "ab", "a</", "a<{}", "</thi"])
def test_the_marker_may_end_anywhere_in_a_draft_or_a_token(straddling, reasoning, ending):
    llm = LLM(straddling, speculative_config=tiny.ngram(4))
    script = llm.get_tokenizer().encode(reasoning + ending)
    options = {"seed": 1, "reasoning_end": END, "thinking_token_budget": len(script) - 1 if "x" in ending else None}
    params = SamplingParams(
        logits_processors=[tiny.following(script)], structured_outputs={"json": tiny.SMALL_PET}, **options
    )
    expected = tiny.reply_of(llm.generate("hi", params.model_copy(update={"speculation": False})))
    ScriptedDrafter(llm, script)
    [result] = llm.generate("hi", params)
    assert result.outputs == [expected]
    assert result.speculation.accepted >= 4
    assert expected.reasoning == reasoning
    jsonschema.validate(json.loads(expected.text), tiny.SMALL_PET)
    if ending == END + '{"name"':
        assert expected.token_ids[: len(script)] == script


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("constraint", [None, {"choice": ["yes", "no"]}])
def test_a_reasoning_budget_forces_the_marker(speculating, tokenizer, budget, constraint):
    marker = tokenizer.encode(END)
    bias = {tiny.EOS: 100 if constraint else -100, marker[0]: -50}
    params = SamplingParams(
        seed=1, max_tokens=30, thinking_token_budget=budget, structured_outputs=constraint, logit_bias=bias
    )
    output = tiny.reply_of(speculating.generate("hi", params))
    assert output.token_ids[budget : budget + len(marker)] == marker
    assert END not in output.text + output.reasoning
    if constraint:
        assert output.text in constraint["choice"]
        assert not output.cut_short


def test_closing_leaves_room_for_the_marker_and_the_value(speculating):
    constraint = {"json": tiny.PET, "on_length": "close"}
    [result] = speculating.generate(
        "hi", SamplingParams(n=6, max_tokens=40, reasoning_end=END, structured_outputs=constraint)
    )
    for output in result.outputs:
        jsonschema.validate(json.loads(output.text), tiny.PET)
        assert output.cut_short is True
        assert len(output.reasoning) > 5


def test_a_prompt_that_has_ended_its_reasoning_is_constrained_at_once(plain):
    params = SamplingParams(reasoning_end=END, structured_outputs={"choice": ["yes"]})
    output = tiny.reply_of(plain.generate("hi<think>\n\n</think>\n\n", params))
    assert (output.text, output.reasoning) == ("yes", None)


def test_a_special_token_can_be_the_marker(plain):
    params = SamplingParams(
        reasoning_end="<s>", thinking_token_budget=2, structured_outputs={"choice": ["yes"]}, logit_bias={0: -50}
    )
    output = tiny.reply_of(plain.generate("hi", params))
    assert (output.token_ids[2], output.text) == (0, "yes")
