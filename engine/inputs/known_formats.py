"""The formats of tool calls and of reasoning that can be asked for by name. The names are those of vLLM's parsers.

As a rule no name is needed, as the formats are learnt from the chat template.
"""

from surefoot.structured.reasoning.reader import ReasoningFormat
from surefoot.structured.tools.formats import ArgumentFormat, CallFormat

HERMES_FORMAT = CallFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    closing="}\n</tool_call>",
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    trigger="<tool_call>",
)
"""The fallback for a template that shows no format of its own. Many models have seen it in training."""

_PYTHON_ARGUMENTS = ArgumentFormat("", "=", ", ", ")", ")", quote='"', has_escapes=True)
_PYTHONIC = CallFormat("[", "(", "]", ", ", None, _PYTHON_ARGUMENTS)
LFM2_FORMAT = _PYTHONIC._replace(
    opening="<|tool_call_start|>[", closing="]<|tool_call_end|>", trigger="<|tool_call_start|>"
)
_LLAMA = CallFormat('{"name": "', '", "parameters": ', "}", None, None)
_QWEN_XML = CallFormat(
    opening="<tool_call>\n<function=",
    middle=">",
    closing="\n</tool_call>",
    separator="\n</tool_call>\n<tool_call>\n<function=",
    trigger="<tool_call>",
    arguments=ArgumentFormat(
        first="\n<parameter=",
        assign=">\n",
        between="\n</parameter>\n<parameter=",
        last="\n</parameter>\n</function>",
        empty="\n</function>",
    ),
)
_HARMONY = CallFormat(" to=functions.", "<|channel|>commentary json<|message|>", "", None, None, None, "<|call|>")


def _glm(gap: str) -> CallFormat:
    arguments = ArgumentFormat(
        first=f"{gap}<arg_key>",
        assign=f"</arg_key>{gap}<arg_value>",
        between=f"</arg_value>{gap}<arg_key>",
        last=f"</arg_value>{gap}</tool_call>",
        empty=f"{gap}</tool_call>",
    )
    return CallFormat("<tool_call>", "", "", f"{gap}<tool_call>", "<tool_call>", arguments)


def _deepseek_tag(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


def _deepseek(before_name: str, middle: str, after_arguments: str, gap: str) -> CallFormat:
    trigger = _deepseek_tag("tool calls begin")
    begin = _deepseek_tag("tool call begin") + before_name
    end = after_arguments + _deepseek_tag("tool call end")
    return CallFormat(trigger + begin, middle, end + _deepseek_tag("tool calls end"), end + gap + begin, trigger)


CALL_FORMATS = {
    "hermes": HERMES_FORMAT,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": CallFormat("[TOOL_CALLS]", "[ARGS]", "", "[TOOL_CALLS]", "[TOOL_CALLS]"),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "gemma4": CallFormat(
        opening="<|tool_call>call:",
        middle="{",
        closing="<tool_call|>",
        separator="<tool_call|><|tool_call>call:",
        trigger="<|tool_call>",
        arguments=ArgumentFormat("", ":", ",", "}", "}", quote='<|"|>', has_bare_keys=True),
        end_of_turn="<|tool_response>",
    ),
    "openai": _HARMONY,
    "harmony": _HARMONY,
    "deepseek_v3": _deepseek("function" + _deepseek_tag("tool sep"), "\n```json\n", "\n```", "\n"),
    "deepseek_v31": _deepseek("", _deepseek_tag("tool sep"), "", ""),
    "pythonic": _PYTHONIC,
    "llama4_pythonic": _PYTHONIC,
    "lfm2": LFM2_FORMAT,
    "olmo3": CallFormat("<function_calls>", "(", "</function_calls>", "\n", "<function_calls>", _PYTHON_ARGUMENTS),
}

THINK_FORMAT = ReasoningFormat(("<think>",), "</think>")
_GEMMA4_REASONING = ReasoningFormat(("<|channel>thought",), "<channel|>")
_HARMONY_REASONING = ReasoningFormat(
    starts=("<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"),
    end="<|end|><|start|>assistant",
    answer_starts=tuple(
        f"<|channel|>final{kind}<|message|>" for kind in ("", " <|constrain|>json", "<|constrain|>json", " json")
    ),
)

REASONING_BY_SIGN = {
    "<channel|>": _GEMMA4_REASONING,
    "<|channel|>analysis": _HARMONY_REASONING,
    "to=self<|message|>": ReasoningFormat(
        (" to=self<|message|>", " to=commentary<|message|>"), "<|eom|><|start|>assistant", (" to=user<|message|>",)
    ),
}
"""The formats that a rendered reply does not show in full, by a text that only their templates hold."""

REASONING_FORMATS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2"), THINK_FORMAT),
    **dict.fromkeys(("minimax_m2", "nemotron_v3", "olmo3", "qwen3", "step3"), THINK_FORMAT),
    "gemma4": _GEMMA4_REASONING,
    "mistral": ReasoningFormat(("[THINK]",), "[/THINK]"),
    "openai_gptoss": _HARMONY_REASONING,
    "seed_oss": ReasoningFormat(("<seed:think>",), "</seed:think>"),
}
