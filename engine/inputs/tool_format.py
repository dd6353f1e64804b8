"""Learns how a model writes tool calls, by having its chat template render some."""

import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.structured.tools.reader import CallFormat

HERMES_FORMAT = CallFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    closing="}\n</tool_call>",
    joint='}\n</tool_call>\n<tool_call>\n{"name": "',
    trigger="<tool_call>",
)
"""Hermes's, which many models have seen."""

_NAMES, _ID, _ANSWER = ("probe_one", "probe_two"), "probeid00", "Probe answer"
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A probe."}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS}}
    for name in _NAMES
]
_ARGUMENTS = r'\{\s*"probe_key":\s*"probe_value"\s*\}'
_CALL_ID = re.compile(rf', ?"id": ?"{_ID}"|\[CALL_ID\]{_ID}')  # Mistral's; the server makes these up, not the model
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


def detect_call_format(tokenizer: PreTrainedTokenizerBase) -> CallFormat | None:
    """None unless the template shows tools, and writes a call as its name and then its arguments in JSON."""
    one = re.fullmatch(f"(.*?){_NAMES[0]}(.*?){_ARGUMENTS}(.*)", _calls_text(tokenizer, 1), re.DOTALL)
    if one is None or any(probe in part for part in one.groups() for probe in (_NAMES[0], _ID)):
        return None
    opening, middle, closing = map(re.escape, one.groups())
    pattern = f"{opening}{_NAMES[0]}{middle}{_ARGUMENTS}(.*){_NAMES[1]}{middle}{_ARGUMENTS}{closing}"
    two, tag = re.fullmatch(pattern, _calls_text(tokenizer, 2), re.DOTALL), _TAG.match(one[1])
    joint = two[1] if two and not (tokenizer.eos_token and str(tokenizer.eos_token) in two[1]) else None
    return CallFormat(one[1], one[2], one[3], joint, tag[0] if tag else None)


def _calls_text(tokenizer: PreTrainedTokenizerBase, count: int) -> str:
    """What stands in the place of an ordinary answer. Empty if that cannot be told."""
    functions = [{"name": name, "arguments": {"probe_key": "probe_value"}} for name in _NAMES[:count]]
    calls = [{"id": _ID, "type": "function", "function": function} for function in functions]
    before, found, after = _rendered(tokenizer, content=_ANSWER).partition(_ANSWER)
    text, before, after = _rendered(tokenizer, content="", tool_calls=calls).rstrip(), before.rstrip(), after.strip()
    if not (found and _NAMES[0] in before and text.startswith(before) and text.endswith(after)):
        return ""
    return _CALL_ID.sub("", text.removeprefix(before).removesuffix(after).strip())


def _rendered(tokenizer: PreTrainedTokenizerBase, **reply: Any) -> str:
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", **reply}]
    try:
        return str(tokenizer.apply_chat_template(chat, tools=list(_TOOLS), tokenize=False))
    except Exception:  # a template refuses what it does not know in any way it likes
        return ""
