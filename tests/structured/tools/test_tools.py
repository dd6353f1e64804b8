"""The grammar and the parser of tool calls, and the formats that are learnt from chat templates."""

import json
import random
import re

import jsonschema
import pytest

from surefoot import LLM, SamplingParams
from surefoot.engine.inputs.chat import encode_chat
from surefoot.engine.inputs.known_formats import HERMES_FORMAT
from surefoot.engine.inputs.tool_format import detect_tool_format
from surefoot.engine.inputs.tool_prompt import ToolOptions
from surefoot.structured.constraint import Constraint
from surefoot.structured.tokens.bitmask import allows
from surefoot.structured.tools.formats import CallFormat
from surefoot.structured.tools.parser import CallParser
from surefoot.structured.tools.syntax import CallSyntax
from surefoot.structured.tools.tool_set import ToolSet
from surefoot.structured.tools.value_types import ArgumentTypes
from tests.helpers import internals, tiny
from tests.helpers.call_masks import STOP, checked_allowed_tokens, compilers_for, new_matcher

BARE = CallFormat('{"name": "', '", "parameters": ', "}", None, None)
LISTED = CallFormat('[TOOL_CALLS][{"name": "', '", "arguments": ', "}]", '}, {"name": "', "[TOOL_CALLS]")
NAME_FIRST = CallFormat("[TOOL_CALLS]", "[ARGS]", "", "[TOOL_CALLS]", "[TOOL_CALLS]")
FORMATS = {"hermes": HERMES_FORMAT, "bare": BARE, "listed": LISTED, "name first": NAME_FIRST}
UNIQUE = {"type": "array", "items": {"enum": ["a", "}"]}, "uniqueItems": True}
SCHEMAS = {
    "go": {"properties": {}, "additionalProperties": False},
    "gone": {"properties": {"to": {"properties": {"x": UNIQUE}, "type": "object"}}, "required": ["to"]},
}
ANSWER = {"type": "object", "properties": {"name": {"enum": ["gone", "g"]}}, "required": ["name"]}
CALLS = [("gone", '{"to": {"x": ["}"]}}'), ("go", "{}")]
MAX_WALK_BYTES = 300


def calls_allowed(call_format, calls):
    """Only the first, in a format that makes one call at a time."""
    return calls if call_format.separator else calls[:1]


def render(call_format, calls):
    bodies = [name + call_format.middle + arguments for name, arguments in calls_allowed(call_format, calls)]
    return call_format.opening + (call_format.separator or "").join(bodies) + call_format.closing


def parse(syntax, chunks):
    """Streams the chunks through a parser. Returns the content, and each call's name and arguments."""
    parser = CallParser(syntax)
    content = ""
    calls = []
    for index, chunk in enumerate(chunks):
        new_content, deltas = parser.push(chunk, is_last=index == len(chunks) - 1)
        content += new_content
        for delta in deltas:
            if delta.tool_idx is not None:
                calls.append([list(SCHEMAS)[delta.tool_idx], ""])
            calls[delta.index][1] += delta.arguments
    return content, [tuple(call) for call in calls]


@pytest.fixture(scope="module")
def compilers():
    return compilers_for(f"Hi {render(call_format, CALLS * 2)} {{}}" for call_format in FORMATS.values())


def walk(matcher, byte_matcher, script, num_scripted_bytes, rng):
    """Generates a text that follows the script for so many bytes, and then takes any allowed tokens."""
    token_bytes = matcher.vocabulary.grammar_bytes
    text = b""
    while len(text) < MAX_WALK_BYTES:
        allowed = checked_allowed_tokens(matcher, byte_matcher, text)
        candidates = [token for token in allowed if token != STOP]
        if not candidates or (STOP in allowed and len(text) >= len(script)):
            break
        scripted = [token for token in candidates if script.startswith(text + token_bytes[token])]
        token = rng.choice(scripted if scripted and len(text) < num_scripted_bytes else candidates)
        assert matcher.consume_token(token)
        for byte in token_bytes[token]:
            assert byte_matcher.consume_token(byte)
        text += token_bytes[token]
    return text


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("is_required", [True, False], ids=["required", "optional"])
@pytest.mark.parametrize("answer", [None, ANSWER], ids=["free answer", "json answer"])
@pytest.mark.parametrize("seed", range(4))
def test_a_token_is_allowed_exactly_if_its_bytes_are_and_calls_are_valid(
    compilers, call_format, is_required, answer, seed
):
    tools = ToolSet(call_format, SCHEMAS, is_required, is_parallel=True)
    answer_job = None if answer is None else Constraint(json=answer).job
    byte_matcher, matcher = (new_matcher(compiler, tools, answer_job) for compiler in compilers)
    # Seeds 0 and 1 follow the script to its end, with each tool first once. The others leave it halfway.
    is_fully_scripted = seed < 2
    scripted_calls = calls_allowed(call_format, CALLS if seed % 2 else CALLS[::-1])
    script = render(call_format, scripted_calls).encode()
    num_scripted_bytes = len(script) if is_fully_scripted else len(script) / 2

    text = walk(matcher, byte_matcher, script, num_scripted_bytes, random.Random(seed))

    if not allows(matcher.compute_mask().mask, STOP):
        assert not is_fully_scripted
        return
    content, calls = parse(matcher.call_syntax, [text.decode()])
    if is_fully_scripted:
        assert text == script
        assert calls == scripted_calls
    if calls:
        assert all(arguments in text.decode() for _, arguments in calls)
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    else:
        assert not is_required
        if answer is not None:
            jsonschema.validate(json.loads(content), answer)


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_the_parser_finds_the_same_wherever_the_text_is_split(call_format):
    content = "é [TOOL <tool_c\n" if call_format.trigger else ""
    calls = calls_allowed(call_format, CALLS)
    cases = {content + render(call_format, calls): (content, calls), "\n" + render(call_format, calls): ("", calls)}
    cases |= {text: (text, []) for text in (" ", '{"name": "other"}', "a <tool_call", "[TOOL_CALLS", '{"name": "go')}
    syntax = CallSyntax(call_format, dict.fromkeys(SCHEMAS, ArgumentTypes()), False, True, None)
    for text, expected in cases.items():
        assert parse(syntax, list(text)) == expected
        for split in range(len(text) + 1):
            assert parse(syntax, [text[:split], text[split:]]) == expected


def template(calls, each="", between=""):
    """A chat template that shows the tools. It writes `calls`, with the % replaced by `each` for each call."""
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + each + "{% if not loop.last %}" + between
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: {% if m.tool_calls %}"
        + calls.replace("%", loop + "{% endif %}{% endfor %}")
        + "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}{{ '<s>assistant: ' if add_generation_prompt }}"
    )


ID = ', "id": "{id}"'
ONE_ONLY = "{{ raise_exception('one call at a time') }}"
TAGGED = template("%", "<tool_call>\n{{ f | tojson }}\n</tool_call>", "{{ '\\n' }}")
TEMPLATES = [
    (TAGGED, HERMES_FORMAT),
    (template("%", '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', ONE_ONLY), BARE),
    (
        template("[TOOL_CALLS][%]", '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", "),
        LISTED._replace(closing=ID + "}]", separator=ID + LISTED.separator),
    ),
    (
        template("%", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        NAME_FIRST._replace(middle="[CALL_ID]{id}[ARGS]"),
    ),
    (template("%", "<f={{ f.name }}>{% for k in f.arguments %}<{{ k }}>{{ f.arguments[k] }}{% endfor %}</f>"), None),
    (TAGGED.removeprefix("{{ tools | tojson if tools }}"), HERMES_FORMAT),
    ("{{ raise_exception('no') }}", None),
]


@pytest.mark.parametrize(("text", "call_format"), TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_templates_own_format_is_learnt_or_left_alone(text, call_format):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = text
    learnt = detect_tool_format(tokenizer)
    assert (None if learnt.fallback_reason else learnt.call_format) == call_format


def test_calls_in_special_tokens_are_the_same_with_every_proposer(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool_call>", "</tool_call>", "<other>"]})
    tokenizer.chat_template = TAGGED
    model = tiny.random_model(len(tokenizer), max_position_embeddings=2048)
    folder = tiny.save(tmp_path, model, tokenizer)
    tag = tokenizer.convert_tokens_to_ids("<tool_call>")
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
    params = SamplingParams(n=6, seed=2, max_tokens=400, logit_bias={tag: 8}, frequency_penalty=0.3)
    prompt = encode_chat(tokenizer, tiny.user("Go"), params, tools=ToolOptions(detect_tool_format(tokenizer), tools))
    assert prompt.text.startswith(json.dumps(tools))

    def replies(config):
        llm = LLM(folder, speculative_config=config)
        engine = internals.engine(llm)
        result = engine.add(prompt, params)[0].request
        while engine.is_busy:
            engine.step()
        assert result.error is None
        assert (result.speculation.accepted > 0) == (config != "off")
        return [(output.text, output.token_ids) for output in result.outputs if output.finish_reason == "stop"]

    plain = replies("off")
    calls_by_reply = [re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL) for text, ids in plain if tag in ids]
    assert calls_by_reply
    for call in (json.loads(call) for calls in calls_by_reply for call in calls):
        jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])
    assert all(calls_by_reply)
    for config in (tiny.ngram(), tiny.drafting(folder, 4, combine=True)):
        assert replies(config) == plain
