"""A stand-in model writes what each published chat template renders for a call, and the call must come back whole.

The templates are the `.jinja` files in the folder SUREFOOT_CHAT_TEMPLATES.
"""

import json
import os
import re
from pathlib import Path

import pytest

from tests.helpers import stand_in, tiny
from tests.helpers.stand_in import tool

FOLDER = os.environ.get("SUREFOOT_CHAT_TEMPLATES")
TEMPLATES = {path.stem: path.read_text() for path in sorted(Path(FOLDER).glob("*.jinja"))} if FOLDER else {}
pytestmark = pytest.mark.skipif(not FOLDER, reason="SUREFOOT_CHAT_TEMPLATES is not set")

# Its calls start with the tool's bare name, in a message of their own.
UNSUPPORTED = {"inkling"}
AWKWARD = {
    "zip": "01310",
    "text": 'He said "it\'s <b>fine</b>", C:\\new {a: [1]}\n\n  é 你好 😀\n',
    "word": "true",
    "empty": "",
    "count": -3,
    "ratio": 1.5e-07,
    "flag": False,
    "nothing": None,
    "maybe": "nullable",
    "items": ["a'b", "", 'c"]', "\\"],
    "nested": {"z": [{"k": True}, {}], "a b": None, "n": 0.25},
}
STRING = {"type": "string", "description": "Text."}
PROPERTIES = {
    **dict.fromkeys(("word", "text", "empty"), STRING),
    "nested": {"type": "object", "description": "Anything."},
    "items": {"type": "array", "items": STRING, "description": "A list."},
    **{
        key: {"type": name, "description": "A value."}
        for key, name in {"count": "integer", "ratio": "number", "flag": "boolean"}.items()
    },
    **{key: {"anyOf": [STRING, {"type": "null"}], "description": "Optional."} for key in ("nothing", "maybe")},
    "zip": STRING | {"pattern": r"^\d{5}$"},
}
TOOLS = [tool("get", {}, description="Gets."), tool("get_it", PROPERTIES, ["zip"], description="Gets it.")]
CALLS = [("get_it", AWKWARD), ("get", {})]
REASONING = "Hm, <b> or </b>?"
QUESTION = tiny.user("A question")
EMPTY_BLOCK = re.compile(r"\s*(<think>)?\s*</think>|<\|channel>thought\n<channel\|>")


def reply_message(calls, reasoning=None, as_text=False):
    tool_calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, values) in enumerate(calls)
        for arguments in [json.dumps(values, ensure_ascii=False) if as_text else values]
    ]
    fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning) if reasoning else {}
    return {"role": "assistant", "content": "", "tool_calls": tool_calls, **fields}


def rendered_turn(tokenizer, calls, reasoning=None, **switches):
    """What the template writes after the question for these calls, and which of them it has written."""
    for some_calls in (calls, calls[:1]):
        for as_text in (False, True):
            chat = [*QUESTION, reply_message(some_calls, reasoning, as_text)]
            try:
                text = tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False, **switches)
            except Exception:
                continue
            turn = text.rpartition("A question")[2]
            if all(re.search(rf"\b{name}\b", turn) for name, _ in some_calls):
                return turn, some_calls
    return "", []


def script_after(prompt, turn):
    """The turn as a model would write it after this prompt, which may have opened or closed the reasoning itself."""
    prompt = prompt.rpartition("A question")[2]
    if turn.startswith(prompt):
        return turn.removeprefix(prompt)
    shared = re.sub(r"(<[^<>]*|<think>\s*)\Z", "", os.path.commonprefix([prompt, turn]))
    rest = turn.removeprefix(shared)
    block = EMPTY_BLOCK.match(rest)
    rest = rest[block.end() :] if block else rest
    return f"{REASONING}</think>{rest}" if prompt.rstrip().endswith("<think>") else rest


@pytest.fixture(scope="module")
def models():
    tokenizer = tiny.byte_tokenizer()
    turns = set()
    for template in TEMPLATES.values():
        tokenizer.chat_template = template
        turns.add(rendered_turn(tokenizer, CALLS, REASONING, enable_thinking=True)[0])
    return stand_in.StandIn(stand_in.tokenizer_for(turns, size=1200))


@pytest.fixture(scope="module")
def passed_cases():
    return set()


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_the_template_renders_is_allowed_and_parses_back(models, passed_cases, name):
    model = models.with_template(TEMPLATES[name])
    encoder = model.processor.chat_encoder
    fallback = encoder.tool_format.fallback_reason
    if not rendered_turn(model.tokenizer, CALLS)[1]:
        assert fallback == "has no form for tool calls" or name.startswith("lfm2")
        return
    if name in UNSUPPORTED:
        assert "not supported" in fallback
        return
    assert fallback is None

    for thinks in (True, False):
        switches = {"enable_thinking": thinks, "thinking": thinks}
        options = {"tools": TOOLS, "chat_template_kwargs": switches}
        turn, calls = rendered_turn(model.tokenizer, CALLS, REASONING if thinks else None, **switches)
        prompt = model.prompt(QUESTION, **options)
        script = script_after(prompt, turn)
        # Many templates differ only in their system prompts, which no mask depends on.
        case = (encoder.tool_format.call_format, encoder.reasoning_format, prompt.rpartition("A question")[2], script)
        if case in passed_cases:
            continue
        expected = ("", REASONING if REASONING in script else "", calls)
        for tool_choice, by_bytes in (("auto", thinks), ("required", not thinks)):
            reply = model.write(
                script, QUESTION, {"reasoning_end": "auto"}, by_bytes, tool_choice=tool_choice, **options
            )
            assert (reply.content, reply.reasoning.strip(), reply.calls) == expected
            assert json.dumps(reply.calls, sort_keys=True) == json.dumps(calls, sort_keys=True)  # False is not 0
        seq = model.last_seq
        assert all(stand_in.parse_in_two(seq, split).calls == calls for split in range(len(seq.output.text) + 1))
        passed_cases.add(case)


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_agents_history_is_served_and_extends_the_first_prompt(models, name):
    model = models.with_template(TEMPLATES[name])
    if "A question" not in model.prompt(QUESTION):  # a vision model's template, which wants content in parts
        return
    message = reply_message([("get_it", {"zip": "01310"}), ("get_it", {"zip": "99501"})], as_text=True)
    for index, call in enumerate(message["tool_calls"]):
        call["id"] = f"call_of_another_api_{index}"
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {index}"}
        for index, call in enumerate(message["tool_calls"])
    ]
    tools = [*TOOLS, tool("bare")]
    first = model.prompt(QUESTION, tools=tools)
    second = model.prompt([*QUESTION, message, *results], tools=tools)
    third = model.prompt([*QUESTION, message, *results, *tiny.user("Thanks")], tools=tools)

    assert "Gets it." in first
    assert second.startswith(first.rpartition("A question")[0])
    assert all(text in second for text in ("01310", "99501", "Result 0", "Result 1"))
    assert all(text in third for text in ("01310", "99501", "Result 0", "Result 1", "Thanks"))
