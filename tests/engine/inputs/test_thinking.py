"""Reasoning whose markers come from the chat template."""

import json
import random

import pytest

from surefoot import LLM, OptionError
from surefoot.structured.tokens.bitmask import allowed_tokens
from tests.helpers import chat_templates as templates
from tests.helpers import stand_in, tiny
from tests.helpers.stand_in import ForbiddenError, Reply, tool

AUTO = {"reasoning_end": "auto"}
SCHEMA = {"structured_outputs": {"json": tiny.PET}}
REX = '{"name": "Rex", "age": 4}'
TOOLS = [tool("now", {})]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=now>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALLED = [("now", {})]

CASES = {
    "an open block and a schema": (templates.QWEN3_5, SCHEMA, None, f"Hm.\n</think>\n\n{REX}", (REX, "Hm.", [])),
    "an open block and tools": (templates.QWEN3_5, {}, TOOLS, f"Hm.\n</think>\n\n{XML_CALL}", ("", "Hm.", CALLED)),
    "an open block alone is text": (templates.QWEN3_5, {}, None, "Hm.</think>Hi", ("Hm.</think>Hi", "", [])),
    "an open block that the model ends in": (templates.QWEN3_5, {}, TOOLS, "Hm.", ("", "Hm.", [])),
    "a template that only opens the block": (templates.ALWAYS_THINKS, AUTO, None, "Hm.</think>Hi", ("Hi", "Hm.", [])),
    "no thinking": (templates.QWEN3, AUTO, None, "\n<thin air", ("\n<thin air", "", [])),
    "no thinking, and half a marker": (templates.QWEN3, AUTO, None, "<th", ("<th", "", [])),
    "no thinking, and a schema": (templates.QWEN3, AUTO | SCHEMA, None, REX, (REX, "", [])),
    "no thinking, and tools": (templates.QWEN3, AUTO, TOOLS, CALL, ("", "", CALLED)),
    "no thinking, and a named end": (templates.QWEN3, {"reasoning_end": "</think>"} | SCHEMA, None, REX, (REX, "", [])),
    "no markers": (templates.LLAMA3, AUTO, None, "a</think>b", ("a</think>b", "", [])),
    "blank lines": (templates.QWEN3, AUTO, None, "<think>\nHm.\n</think>\n\nHi\n", ("Hi\n", "Hm.", [])),
    "blank lines after a named end": (
        templates.QWEN3,
        {"reasoning_end": "</think>"} | SCHEMA,
        None,
        f"<think>\nHm.\n</think>\n\n{REX}",
        (REX, "\nHm.\n", []),
    ),
    "a call with no end marker": (templates.QWEN3, AUTO, TOOLS, f"<think>Hm. {CALL}", ("", "Hm. ", CALLED)),
    "a tag in the thinking": (
        templates.QWEN3,
        AUTO,
        TOOLS,
        "<think><tool_call>?</think>Hi",
        ("Hi", "<tool_call>?", []),
    ),
    "Gemma 4": (templates.GEMMA4, {}, None, "<|channel>thought\nHm.<channel|>Sunny", ("Sunny", "Hm.", [])),
    "Gemma 4 and a schema": (templates.GEMMA4, SCHEMA, None, f"<|channel>thought\n<channel|>{REX}", (REX, "", [])),
    "harmony": (templates.HARMONY, {}, None, f"{ANALYSIS}{FINAL}Sunny", ("Sunny", "Hm.", [])),
    "harmony with no analysis": (templates.HARMONY, SCHEMA, None, f"{FINAL}{REX}", (REX, "", [])),
    "harmony's answer beside tools": (templates.HARMONY, SCHEMA, TOOLS, f"{ANALYSIS}{FINAL}{REX}", (REX, "Hm.", [])),
    "harmony's call after a preamble": (
        templates.HARMONY,
        SCHEMA,
        TOOLS,
        ANALYSIS
        + ANALYSIS.replace("analysis", "commentary")
        + "<|channel|>commentary to=functions.now json<|message|>{}",
        ("", "Hm.Hm.", CALLED),
    ),
}


@pytest.mark.parametrize("by_bytes", [False, True], ids=["tokens", "bytes"])
@pytest.mark.parametrize(("template", "params", "tools", "script", "expected"), CASES.values(), ids=CASES)
def test_thinking_is_taken_apart_from_the_answer(stand_ins, template, params, tools, script, expected, by_bytes):
    model = stand_ins.with_template(template)
    assert model.write(script, params=params, by_bytes=by_bytes, tools=tools) == Reply(*expected)


@pytest.mark.parametrize(
    ("template", "script", "written"),
    [
        (templates.QWEN3, "Rex", ""),
        (templates.QWEN3, "<think>Hm.</think>\n\nRex", "<think>Hm.</think>\n\n"),
        (templates.QWEN3, "<think>Hm.", "<think>Hm."),
        (templates.HARMONY, f"{ANALYSIS}{FINAL}Rex", ANALYSIS + FINAL),
    ],
)
def test_the_constraint_holds_whether_the_model_thinks_or_not(stand_ins, template, script, written):
    with pytest.raises(ForbiddenError) as forbidden:
        stand_ins.with_template(template).write(script, params=AUTO | SCHEMA, by_bytes=True)
    assert forbidden.value.args == (written,)


@pytest.mark.parametrize("template", [templates.QWEN3, templates.QWEN3_5, templates.GEMMA4, templates.HARMONY])
def test_a_reply_that_must_close_does_so_wherever_its_thinking_starts(stand_ins, template):
    model = stand_ins.with_template(template)
    rng = random.Random(0)
    for max_tokens in range(30, 80, 2):
        constraint = {"json": tiny.PET, "on_length": "close"}
        seq = model.start(params={**AUTO, "max_tokens": max_tokens, "structured_outputs": constraint})
        while not seq.is_finished:
            allowed = [
                token for token in allowed_tokens(seq.matcher.compute_mask().mask) if token < len(model.tokenizer)
            ]
            stand_in.append(seq, rng.choice(allowed))
        assert seq.request.error is None
        assert tiny.PET["required"] == list(json.loads(seq.output.text))


def test_with_a_named_end_a_message_to_continue_is_reasoning(stand_ins):
    chat = [*tiny.user("Hi"), {"role": "assistant", "content": "Let me see"}]
    model = stand_ins.with_template(templates.ALWAYS_THINKS)
    reply = model.write(
        f" more</think>{REX}", chat, {"reasoning_end": "</think>"} | SCHEMA, continue_final_message=True
    )
    assert reply == (REX, " more", [])


def test_a_reasoning_parser_turns_it_on_and_names_markers_that_the_template_lacks(stand_ins):
    assert stand_ins.with_template(templates.QWEN3).write("<think>a</think>b").content == "<think>a</think>b"
    assert stand_ins.with_template(templates.QWEN3, reasoning_parser="qwen3").write("<think>a</think>b")[:2] == (
        "b",
        "a",
    )
    assert stand_ins.with_template(templates.LLAMA3, reasoning_parser="mistral").write("[THINK]a[/THINK]b")[:2] == (
        "b",
        "a",
    )


@pytest.mark.parametrize("option", ["reasoning_parser", "tool_call_parser"])
def test_an_unknown_parser_is_refused_before_the_model_loads(option):
    with pytest.raises(OptionError, match=f"{option} cannot be 'qwen9'; give auto, .*gemma4"):
        LLM("no/such-model", **{option: "qwen9"})


@pytest.mark.parametrize(
    ("template", "effort", "start", "end"),
    [
        (templates.QWEN3, "none", "", "</think>\n\n"),
        (templates.QWEN3_5, "low", "", ":<think>\n"),
        (templates.GEMMA4, "high", "<|think|>", ""),
        (templates.GEMMA4, "none", "<s>user", ""),
        (templates.HARMONY, "high", "Reasoning: high", ""),
        (templates.HARMONY, "minimal", "Reasoning: low", ""),
        (templates.WITH_LEVELS, "high", "xhigh", ""),
        (templates.WITH_LEVELS, "minimal", "low", ""),
    ],
)
def test_reasoning_effort_sets_the_templates_switch_or_nearest_level(stand_ins, template, effort, start, end):
    prompt = stand_ins.with_template(template).prompt(tiny.user("Hi"), reasoning_effort=effort)
    assert prompt.startswith(start)
    assert prompt.endswith(end)


def test_the_requests_own_template_variables_go_over_the_effort_and_the_defaults(stand_ins):
    model = stand_ins.with_template(templates.QWEN3, default_chat_template_kwargs={"enable_thinking": False})
    chat = tiny.user("Hi")
    assert "</think>" in model.prompt(chat)
    assert "</think>" not in model.prompt(chat, reasoning_effort="low")
    assert "</think>" in model.prompt(chat, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})
    with pytest.raises(OptionError, match="reasoning_effort cannot be 'huge'"):
        model.prompt(chat, reasoning_effort="huge")


def test_no_effort_ends_the_thinking_at_once_where_the_template_has_no_switch(stand_ins):
    model = stand_ins.with_template(templates.ALWAYS_THINKS)
    assert model.write("</think>Hi", reasoning_effort="none")[:2] == ("Hi", "")
    with pytest.raises(ForbiddenError):
        model.write("Hm.</think>Hi", reasoning_effort="none")


@pytest.mark.parametrize("template", [templates.QWEN3, templates.GEMMA4, templates.HARMONY])
def test_earlier_reasoning_reaches_the_template_under_the_key_that_it_reads(stand_ins, template):
    chat = [
        *tiny.user("Hi"),
        {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting"},
        *tiny.user("Go"),
    ]
    assert "A greeting" in stand_ins.with_template(template).prompt(chat)
