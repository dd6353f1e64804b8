"""Small chat templates, each with the habits of one family's real ones."""

_SHOW_TOOLS = "{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}"
_HERMES_CALL = "<tool_call>\n{{ {'name': f.name, 'arguments': f.arguments} | tojson }}\n</tool_call>"
_XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_CLOSED_IF_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def _template(call="", reasoning="", generation="", check="", between="{{ '\\n' }}", start=_SHOW_TOOLS):
    """`check` runs for each message `m`, and `call` for each call `c` with its function `f`."""
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% if not loop.last %}" + between
    calls += "{% endif %}{% endfor %}"
    turn = "<s>{{ m.role }}:" + reasoning + "{{ m.content }}" + (calls if call else "") + "</s>"
    prompt = "{% if add_generation_prompt %}<s>assistant:" + generation + "{% endif %}"
    return start + "{% for m in messages %}" + check + turn + "{% endfor %}" + prompt


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


QWEN3 = _template(_HERMES_CALL, _THOUGHT, _CLOSED_IF_OFF)
"""The model opens its reasoning itself."""
QWEN3_5 = _template(_XML_CALL, _THOUGHT, _CLOSED_IF_OFF.replace("{% endif %}", "{% else %}<think>\n{% endif %}"))
"""The prompt opens the reasoning."""
ALWAYS_THINKS = _template(generation="<think>\n", start="")
GEMMA4 = _template(
    call="<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
    reasoning="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
    between="",
    start=_SHOW_TOOLS + "{{ '<|think|>' if enable_thinking }}{% macro value(v) %}{% if v is string %}"
    '<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}'
    "{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ value(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
)
GEMMA3 = _template(check=_refuse("(m.role == 'user') != loop.index0 is even"), start="")
LLAMA3 = _template(
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', between="{{ raise_exception('one call') }}"
)
MISTRAL_NEMO = _template(
    call=_refuse("c.id | length != 9") + "{{ '[TOOL_CALLS][' if loop.first }}{{ (f | tojson)[:-1] }}"
    """, "id": "{{ c.id }}"}{{ ']' if loop.last }}""",
    check=_refuse("m.role == 'tool' and m.tool_call_id | length != 9")
    + _refuse("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"),
    between=", ",
)
HARMONY = (
    "Reasoning: {{ reasoning_effort | default('medium') }}" + _SHOW_TOOLS + "{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
WITH_LEVELS = _template(
    start=_refuse("reasoning_effort | default('low') not in ['low', 'xhigh']") + "{{ reasoning_effort }}"
)
NAMES_AS_TAGS = _template("<{{ f.name }}>{% for k, v in f.arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}")
"""Its calls cannot be described, as each key is written twice."""

ALL = (QWEN3, QWEN3_5, GEMMA4, LLAMA3, MISTRAL_NEMO, HARMONY, "<|python_tag|>")
