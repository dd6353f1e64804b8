"""The grammar and the parser of tool calls, and the formats that are learnt from chat templates."""

import json
import random
import re

import jsonschema
import pytest

from surefoot import LLM, SamplingParams
from surefoot.engine.server.call_format import OWN_FORMAT, template_format
from surefoot.engine.server.chats import Chats
from surefoot.engine.server.requests import Conversation
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.constraint import Constraint
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.tokens.bitmask import allows, unpacked
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.parser import CallParser
from surefoot.structured.tools.syntax import CallFormat
from surefoot.structured.tools.tool_set import ToolSet
from tests.helpers import tiny

BARE = CallFormat('{"name": "', '", "parameters": ', "}", None, None)
LISTED = CallFormat('[TOOL_CALLS][{"name": "', '", "arguments": ', "}]", '}, {"name": "', "[TOOL_CALLS]")
NAME_FIRST = CallFormat("[TOOL_CALLS]", "[ARGS]", "", "[TOOL_CALLS]", "[TOOL_CALLS]")
FORMATS = {"own": OWN_FORMAT, "bare": BARE, "listed": LISTED, "name first": NAME_FIRST}
UNIQUE = {"type": "array", "items": {"enum": ["a", "}"]}, "uniqueItems": True}
SCHEMAS = {
    "go": {"properties": {}, "additionalProperties": False},
    "gone": {"properties": {"to": {"properties": {"x": UNIQUE}, "type": "object"}}, "required": ["to"]},
}
ANSWER = {"type": "object", "properties": {"name": {"enum": ["gone", "g"]}}, "required": ["name"]}
CALLS = [("gone", '{"to": {"x": ["}"]}}'), ("go", "{}")]


def written(form, calls):
    calls = calls if form.separator else calls[:1]
    return form.opening + (form.separator or "").join(name + form.middle + text for name, text in calls) + form.closing


def parsed(parser, pieces):
    content, calls = "", []
    for at, piece in enumerate(pieces):
        text, parts = parser.push(piece, at == len(pieces) - 1)
        content += text
        for part in parts:
            calls += [] if part.tool is None else [[list(SCHEMAS)[part.tool], ""]]
            calls[part.index][1] += part.arguments
    return content, [tuple(call) for call in calls]


@pytest.fixture(scope="module")
def compilers():
    """For single bytes, and for tokens that are cut from calls with no regard for their parts. Token 0 stops."""
    rng, texts = random.Random(0), [f"Hi {written(form, CALLS * 2)} {{}}".encode() for form in FORMATS.values()]
    cuts = {text[at : at + rng.randint(2, 24)] for text in texts for at in range(len(text))}
    single = [b"", *(bytes([byte]) for byte in range(1, 128))]
    vocabularies = Vocabulary(single), Vocabulary(single + sorted(cuts - set(single)))
    return [(GrammarCompiler(vocabulary), vocabulary) for vocabulary in vocabularies]


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(("is_required", "answer"), [(True, None), (True, ANSWER), (False, None), (False, ANSWER)])
def test_a_token_is_allowed_exactly_if_its_bytes_are_and_calls_are_valid(compilers, form, is_required, answer):
    toolbox, job = ToolSet(form, SCHEMAS, is_required, True), answer and Constraint(json=answer).job
    compiled = [compiler.submit_tools(toolbox, job, 60).result() for compiler, _ in compilers]
    spellings, rng, called = compilers[1][1].grammar_bytes, random.Random(1), set()

    def fits(matcher, data):
        taken = 0
        while taken < len(data) and matcher.consume_token(data[taken]):
            taken += 1
        matcher.rollback(taken)
        return taken == len(data)

    for walk in range(4):
        by_byte, by_token = (
            each.matcher(MatcherOptions([0], each.vocabulary.minimal_tokenizer())) for each in compiled
        )
        text, script = b"", written(form, CALLS[:: 1 if walk % 2 else -1]).encode()
        while len(text) < 300:
            mask, may_stop = by_token.compute_mask().mask, by_byte.compute_mask().may_stop
            tokens = unpacked(mask, len(spellings)).nonzero()[0].tolist()
            assert tokens == [t for t, s in enumerate(spellings) if (fits(by_byte, s) if s else may_stop)], text
            assert all(by_token.consume_token(token) and not by_token.rollback(1) for token in tokens if token)
            if allows(mask, 0) and len(text) >= len(script):
                break
            allowed = [token for token in tokens if token]
            scripted = [token for token in allowed if script.startswith(text + spellings[token])]
            if not allowed:
                break
            token = rng.choice(scripted if scripted and (walk < 2 or len(text) < len(script) / 2) else allowed)
            assert by_token.consume_token(token)
            assert all(map(by_byte.consume_token, spellings[token]))
            text += spellings[token]
        if allows(by_token.compute_mask().mask, 0):
            content, calls = parsed(CallParser(toolbox.syntax(job)), [text.decode()])
            assert walk >= 2 or text == script
            assert calls or not is_required
            assert text.decode().rstrip().endswith(written(form, calls)) or not calls
            for value, schema in [(text, SCHEMAS[name]) for name, text in calls] or [(content, answer)] * bool(answer):
                jsonschema.validate(json.loads(value), schema)
            called |= {name for name, _ in calls}
    assert called == SCHEMAS.keys()


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_the_parser_finds_the_same_wherever_the_text_is_cut(form):
    lead, calls = "é [TOOL <tool_c\n" if form.trigger else "", CALLS if form.separator else CALLS[:1]
    cases = {lead + written(form, CALLS): (lead, calls), "\n" + written(form, CALLS): ("", calls)}
    cases |= {text: (text, []) for text in (" ", '{"name": "other"}', "a <tool_call", "[TOOL_CALLS", '{"name": "go')}
    syntax = ToolSet(form, SCHEMAS, False, True).syntax(None)
    for text, expected in cases.items():
        for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
            assert parsed(CallParser(syntax), pieces) == expected


def template(calls, each="", between=""):
    """Shows the tools, and puts `each` call in the place of the % in `calls`."""
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + each + "{% if not loop.last %}" + between
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: {% if m.tool_calls %}"
        + calls.replace("%", loop + "{% endif %}{% endfor %}")
        + "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}{{ '<s>assistant: ' if add_generation_prompt }}"
    )


ONE_ONLY = "{{ raise_exception('one call at a time') }}"
TAGGED = template("%", "<tool_call>\n{{ f | tojson }}\n</tool_call>", "{{ '\\n' }}")
TEMPLATES = [
    (TAGGED, OWN_FORMAT),
    (template("%", '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', ONE_ONLY), BARE),
    (template("[TOOL_CALLS][%]", '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", "), LISTED),
    (template("%", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"), NAME_FIRST),
    (template("%", "<f={{ f.name }}>{% for k in f.arguments %}<{{ k }}>{{ f.arguments[k] }}{% endfor %}</f>"), None),
    (TAGGED.removeprefix("{{ tools | tojson if tools }}"), None),
    ("{{ raise_exception('no') }}", None),
]


@pytest.mark.parametrize(("text", "form"), TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_templates_own_format_is_learnt_or_left_alone(text, form):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = text
    assert template_format(tokenizer) == form


def test_calls_in_special_tokens_are_the_same_with_every_proposer(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool_call>", "</tool_call>", "<other>"]})
    tokenizer.chat_template = TAGGED
    model = tiny.random_model(len(tokenizer), max_position_embeddings=2048)
    folder, tag = tiny.save(tmp_path, model, tokenizer), tokenizer.convert_tokens_to_ids("<tool_call>")
    tools = [{"function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
    params = SamplingParams(n=6, seed=2, max_tokens=400, logit_bias={tag: 8}, frequency_penalty=0.3)
    prompt = Chats(tokenizer).encode(Conversation(messages=tiny.user("Go"), tools=tools), params)
    assert prompt.text.startswith(json.dumps([{"type": "function", **tool} for tool in tools]))

    def replies(config):
        [result] = LLM(folder, speculative_config=config)._run(prompt, False, lambda *_: prompt, params, False)
        assert (result.speculation.accepted > 0) == (config != "off")
        return [(output.text, output.token_ids) for output in result.outputs if output.finish_reason == "stop"]

    plain = replies("off")
    found = [re.findall(r"<tool_call>\n(.*?)\n</tool_call>", text, re.DOTALL) for text, ids in plain if tag in ids]
    assert found
    for call in (json.loads(call) for calls in found for call in calls):
        jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])
    assert all(found)
    for config in (tiny.ngram(), tiny.drafting(folder, 4, combine=True)):
        assert replies(config) == plain
