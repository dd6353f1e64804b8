"""Tools as agents use them: options, histories and fall-backs, on stand-in models and through the library."""

import asyncio
import json

import jsonschema
import pytest

from surefoot import LLM, AsyncLLM, GrammarError, OptionError, SamplingParams, ToolCall
from tests.helpers import chat_templates as templates
from tests.helpers import tiny
from tests.helpers.stand_in import ForbiddenError, tool

INTEGER = {"type": "integer"}
READ = tool("read", {"path": {"type": "string"}, "offset": INTEGER, "limit": INTEGER}, ["path"])
ARGUMENTS = {"path": "notes/today.txt", "limit": 5, "offset": 20}
HERMES_CALL = f"<tool_call>\n{json.dumps({'name': 'read', 'arguments': ARGUMENTS})}\n</tool_call>"
XML_CALL = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
XML_CALL = f"<tool_call>\n<function=read>\n{XML_CALL}</function>\n</tool_call>"
GEMMA_CALL = '<|tool_call>call:read{path:<|"|>notes/today.txt<|"|>,limit:5,offset:20}<tool_call|>'
LLAMA_CALL = json.dumps({"name": "read", "parameters": ARGUMENTS})
UNENFORCEABLE = {"a": {"type": "string", "pattern": r"(a+)\1"}}
NO_THINKING = {"enable_thinking": False}


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (templates.QWEN3, HERMES_CALL),
        (templates.GEMMA3, HERMES_CALL),
        (templates.QWEN3_5, XML_CALL),
        (templates.GEMMA4, GEMMA_CALL),
        (templates.LLAMA3, "<|python_tag|>" + LLAMA_CALL),
        (
            templates.MISTRAL_NEMO,
            f'[TOOL_CALLS][{{"name": "read", "arguments": {json.dumps(ARGUMENTS)}, "id": "a1b2c3d4e"}}]',
        ),
        (templates.HARMONY, f" to=functions.read<|channel|>commentary json<|message|>{json.dumps(ARGUMENTS)}<|call|>"),
    ],
    ids=["Qwen3", "Gemma 3", "Qwen3.5", "Gemma 4", "Llama 3", "Mistral Nemo", "harmony"],
)
def test_a_call_in_the_models_own_format_keeps_optional_arguments_in_any_order(stand_ins, template, script):
    reply = stand_ins.with_template(template).write(script, tools=[READ], chat_template_kwargs=NO_THINKING)
    assert reply == ("", "", [("read", ARGUMENTS)])


def test_options_of_structured_outputs_apply_to_tools(stand_ins):
    model = stand_ins.with_template(templates.QWEN3)
    with pytest.raises(ForbiddenError, match=r'"limit": 5$'):
        model.write(HERMES_CALL, params={"structured_outputs": {"key_order": "schema"}}, by_bytes=True, tools=[READ])
    with pytest.raises(OptionError, match="exactly one of"):
        model.start(params={"structured_outputs": {"key_order": "schema"}})
    with pytest.raises(OptionError, match="cannot close a tool call"):
        model.start(params={"structured_outputs": {"on_length": "close"}}, tools=[READ])


@pytest.mark.parametrize(("fields", "options"), [({"strict": False}, None), ({}, {"strict": False})])
def test_a_keyword_that_cannot_be_enforced_is_refused_unless_the_advice_is_followed(stand_ins, fields, options):
    model = stand_ins.with_template(templates.QWEN3)
    with pytest.raises(GrammarError, match=r"tool 'odd'.*strict"):
        model.start(tools=[READ, tool("odd", UNENFORCEABLE)])
    seq = model.start(params={"structured_outputs": options}, tools=[READ, tool("odd", UNENFORCEABLE, **fields)])
    [note] = [note for note in seq.request.schema_notes if note.kind == "dropped"]
    assert note.keyword == "pattern"
    assert "'odd'" in note.reason


def test_a_special_token_after_a_call_ends_the_reply_and_does_not_become_a_call(stand_ins):
    reply = stand_ins.with_template(templates.QWEN3).write(HERMES_CALL + "<|start|>", tools=[READ])
    assert reply == ("", "", [("read", ARGUMENTS)])


def test_an_escape_beyond_ascii_is_allowed_in_a_value(stand_ins):
    script = '<tool_call>\n{"name": "read", "arguments": {"path": "caf\\u00e9"}}\n</tool_call>'
    assert stand_ins.with_template(templates.QWEN3).write(script, tools=[READ]).calls == [("read", {"path": "café"})]


@pytest.mark.parametrize(
    "template",
    [templates.MISTRAL_NEMO, templates.GEMMA3, templates.LLAMA3, templates.HARMONY],
    ids=["short ids", "alternating roles", "one call at a time", "later calls dropped"],
)
def test_a_history_that_the_template_would_refuse_is_served_whole(stand_ins, template):
    calls = [
        {"id": f"call_{path}", "function": {"name": "read", "arguments": json.dumps({"path": path})}}
        for path in ("one", "two")
    ]
    results = [{"role": "tool", "tool_call_id": f"call_{path}", "content": path.upper()} for path in ("two", "one")]
    chat = [*tiny.user("Hi"), {"role": "assistant", "tool_calls": calls}, *results, *tiny.user("Thanks")]
    model = stand_ins.with_template(template)
    prompt = model.prompt(chat, tools=[READ])
    assert prompt.index('"one"') < prompt.index("ONE") < prompt.index("Thanks")
    assert prompt.index('"two"') < prompt.index("TWO") < prompt.index("ONE")
    assert model.prompt(chat, tools=[READ]) == prompt


def test_a_named_format_replaces_the_fallback_in_the_prompt_and_the_reply(stand_ins, caplog):
    model = stand_ins.with_template(templates.GEMMA3, tool_call_parser="qwen3_coder")
    assert "<function=function_name>\n<parameter=argument_name>" in model.prompt(tiny.user("Hi"), tools=[READ])
    assert model.write(XML_CALL, tools=[READ]).calls == [("read", ARGUMENTS)]
    assert "hermes" not in caplog.text


def test_a_named_format_keeps_the_templates_own_version_of_it(stand_ins):
    own, named = (
        stand_ins.with_template(templates.MISTRAL_NEMO, tool_call_parser=name) for name in ("auto", "mistral")
    )
    assert named.processor.chat_encoder.tool_format == own.processor.chat_encoder.tool_format


def test_a_template_whose_calls_are_not_supported_is_named_at_start(long_target, caplog):
    LLM(long_target, chat_template=templates.QWEN3)
    assert "hermes" not in caplog.text
    LLM(long_target, chat_template=templates.NAMES_AS_TAGS)
    assert "a form that is not supported, so tools fall back to the hermes format" in caplog.text


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stand_ins):
    model = tiny.random_model(len(stand_ins.tokenizer), max_position_embeddings=4096)
    return tiny.save(tmp_path_factory.mktemp("tools"), model, stand_ins.tokenizer)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(
        folder, chat_template=templates.QWEN3_5, speculative_config={"method": "auto", "num_speculative_tokens": 8}
    )


def saying(llm, script, **params):
    tokens = [*llm.get_tokenizer().encode(script, add_special_tokens=False), tiny.EOS]
    return SamplingParams(temperature=0, logits_processors=[tiny.following(tokens)], **params)


def test_the_library_runs_a_tool_loop_and_reuses_the_first_turns_prefix(llm):
    chat = tiny.user("Read notes/today.txt, please.")
    [first] = llm.chat(chat, saying(llm, f"Hm.\n</think>\n\nOne moment.{XML_CALL}"), tools=[READ])
    [output] = first.outputs
    [call] = output.tool_calls
    assert (output.reasoning, output.text, output.finish_reason) == ("Hm.", "One moment.", "stop")
    assert call == ToolCall("read", json.dumps(ARGUMENTS))

    asked = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    chat += [
        {"role": "assistant", "content": output.text, "reasoning": output.reasoning, "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": call.id, "content": "Milk"},
    ]
    [second] = llm.chat(chat, saying(llm, "</think>Buy milk."), tools=[READ])
    assert (second.outputs[0].text, second.outputs[0].tool_calls) == ("Buy milk.", [])
    assert second.num_cached_tokens >= len(first.prompt_token_ids)


@pytest.mark.parametrize("deltas", [False, True])
def test_a_stream_of_calls_adds_up_to_the_whole(folder, llm, deltas):
    async def outputs():
        async with AsyncLLM(folder, chat_template=templates.GEMMA4, speculative_config="off") as streaming:
            params = saying(llm, "Sure." + GEMMA_CALL * 2)
            return [
                each.outputs[0] async for each in streaming.chat(tiny.user("Go"), params, deltas=deltas, tools=[READ])
            ]

    parts = asyncio.run(outputs())
    parts = parts if deltas else parts[-1:]
    assert "".join(part.text for part in parts) == "Sure."
    for index in range(2):
        pieces = [call for part in parts for call in part.tool_calls if call.index == index]
        assert json.loads("".join(call.arguments for call in pieces)) == ARGUMENTS
        assert {(call.name, call.id) for call in pieces} == {("read", pieces[0].id)}


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (templates.QWEN3, HERMES_CALL),
        (templates.QWEN3_5, XML_CALL),
        (templates.GEMMA4, GEMMA_CALL),
        (templates.LLAMA3, LLAMA_CALL),
    ],
    ids=["Hermes", "XML", "Gemma 4", "Llama 3"],
)
def test_the_lookup_drafters_foresee_a_formats_fixed_text(llm, template, script):
    params = saying(llm, script, cache_salt=script)  # with no earlier reply to copy
    options = {"chat_template": template, "chat_template_kwargs": NO_THINKING, "tools": [READ]}
    [result] = llm.chat(tiny.user("Read notes/today.txt with limit 5 and offset 20."), params, **options)
    [output] = result.outputs
    assert output.tool_calls == [ToolCall("read", output.tool_calls[0].arguments)]
    assert result.speculation.mean_acceptance_length > 5
    assert result.speculation.accepted_by_source["grammar"] > len(output.token_ids) / 3  # the path is copied


@pytest.mark.parametrize(
    "template", [templates.QWEN3_5, templates.GEMMA4, templates.HARMONY], ids=["XML", "Gemma 4", "harmony"]
)
def test_a_seed_gives_the_same_calls_with_every_proposer(folder, llm, template):
    tools = [tool("pet", tiny.SMALL_PET["properties"], ["name"]), tool("now", {})]
    params = SamplingParams(n=6, seed=3, max_tokens=300, thinking_token_budget=3, frequency_penalty=0.3)
    options = {"chat_template": template, "tools": tools, "tool_choice": "required"}
    [plain] = llm.chat(tiny.user("Go"), params.model_copy(update={"speculation": False}), **options)
    calls = [call for output in plain.outputs if output.finish_reason == "stop" for call in output.tool_calls]
    assert len(calls) >= 4
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), tiny.SMALL_PET | {"required": ["name"] * (call.name == "pet")})
    for engine in (llm, LLM(folder, speculative_config=tiny.drafting(folder, 4, combine=True))):
        [result] = engine.chat(tiny.user("Go"), params, **options)
        assert result.outputs == plain.outputs
        assert result.speculation.accepted > 0


@pytest.mark.real_model
def test_a_real_model_that_wants_a_line_break_after_its_call_makes_one_call():
    weather = tool("get_weather", {"city": {"type": "string"}}, ["city"])
    output = tiny.reply_of(
        LLM(tiny.SMOL).chat(
            tiny.user("Weather in Paris?"),
            SamplingParams(temperature=0, max_tokens=150),
            tools=[weather],
            tool_choice="required",
        )
    )
    assert [(call.name, json.loads(call.arguments)) for call in output.tool_calls] == [
        ("get_weather", {"city": "Paris"})
    ]
    assert output.finish_reason == "stop"
