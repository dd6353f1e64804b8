"""Learns from a chat template how the model marks its reasoning, and how it is told to reason more or less."""

import re
from typing import Any, Literal, get_args

from transformers import PreTrainedTokenizerBase

from surefoot.engine.inputs.known_formats import REASONING_BY_SIGN, THINK_FORMAT
from surefoot.engine.inputs.probes import ANSWER, QUESTION, TAG, render, render_reply
from surefoot.structured.reasoning.reader import ReasoningFormat

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which templates look for a message's reasoning."""

_REASONING = "Probe reasoning"
_REASONING_THEN_ANSWER = re.compile(
    rf"(?P<start>[<\[][^<>\[\]]*(?i:think|thought|reason)[^<>\[\]]*[>\]])\s*{_REASONING}"
    rf"(?P<end>.*?)(?P<tag>{TAG.pattern})\s*{ANSWER['content']}",
    re.DOTALL,
)
_OPENING_TAG = re.compile(r"<(?:\w+:)?(?:think|thinking|thought|reasoning)(?::\w+)?>|\[THINK\]")
_SWITCHES = ("enable_thinking", "thinking")
_LEVEL_VARIABLES = ("reasoning_effort", "reasoning_strength")
_USUAL_EFFORTS = ("low", "medium", "high")


def detect_reasoning_format(tokenizer: PreTrainedTokenizerBase) -> ReasoningFormat | None:
    """The markers that the template writes or names, or else that the tokenizer has. None if there are none."""
    template = str(tokenizer.chat_template)
    for text, form in REASONING_BY_SIGN.items():
        if text in template:
            return form
    reply = {**ANSWER, **dict.fromkeys(REASONING_FIELDS, _REASONING)}
    rendered = render_reply(tokenizer, reply, **dict.fromkeys(_SWITCHES, True))
    parts = _REASONING_THEN_ANSWER.search(rendered)
    if parts is not None and parts["end"].strip():  # a last tag of several is the answer's header
        return ReasoningFormat((parts["start"],), parts["end"].strip(), (parts["tag"],))
    if parts is not None:
        return ReasoningFormat((parts["start"],), parts["tag"])
    # Many templates leave earlier reasoning out, and only open the block or look for its end.
    opening = _OPENING_TAG.search((rendered + template).replace("</", "<").replace("[/", "["))
    if opening is not None:
        return ReasoningFormat((opening[0],), f"{opening[0][0]}/{opening[0][1:]}")
    return THINK_FORMAT if THINK_FORMAT.end in tokenizer.get_added_vocab() else None


def effort_variables(tokenizer: PreTrainedTokenizerBase, effort: str) -> dict[str, Any]:
    """The template's variables that turn reasoning on or off, and that set the nearest level which it knows."""
    template = str(tokenizer.chat_template)

    def prompt(**variables: Any) -> str:
        return render(tokenizer, [QUESTION], add_generation_prompt=True, **variables)

    variables: dict[str, Any] = {}
    switch = next((name for name in _SWITCHES if prompt(**{name: True}) != prompt(**{name: False})), None)
    if switch is not None:
        variables[switch] = effort != "none"
    if f"{effort}_effort" in template:  # as Nemotron's
        variables[f"{effort}_effort"] = True
    variable = next((name for name in _LEVEL_VARIABLES if name in template), None)
    if variable is None:
        return variables

    levels = [level for level in EFFORTS if prompt(**{variable: level})]
    if prompt(**{variable: "unheard-of"}):  # it takes anything, so it does not say which levels the model knows
        levels = list(_USUAL_EFFORTS)
    if effort != "none":
        levels = [level for level in levels if level != "none"]
    if levels:
        variables[variable] = min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
    return variables
