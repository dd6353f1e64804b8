"""Turns a request's messages and tools into a prompt."""

import inspect
import json
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.engine.inputs.prompts import EncodedPrompt, encode_chat
from surefoot.engine.inputs.tool_format import HERMES_FORMAT, detect_call_format
from surefoot.engine.server.protocol import AllowedTools, ChatFields, Json, Message, NamedTool, ToolCall, text_of
from surefoot.errors import OptionError, PromptError
from surefoot.sampling.params import SamplingParams
from surefoot.structured.tools.toolbox import Toolbox

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form, once for each call:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


class ChatRequestEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._format = detect_call_format(tokenizer)
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._takes_system = self._shows_system_messages()

    def encode(self, body: ChatFields, params: SamplingParams | None) -> EncodedPrompt:
        # These would reach transformers rather than the template, and one of them is a program to run.
        for name in self._reserved.intersection(body.chat_template_kwargs):
            raise OptionError(f"chat_template_kwargs cannot set {name!r}; leave it out")
        if body.continue_final_message and body.add_generation_prompt:
            raise OptionError("continue_final_message and add_generation_prompt are both true; set one to false")
        toolbox, options = self._toolbox(body), dict(body.chat_template_kwargs)
        tools = [{"type": "function", **tool.model_dump(exclude_unset=True)} for tool in body.tools] if toolbox else []
        messages = [_for_a_template(message) for message in body.messages]
        if self._format is None:
            messages = self._with_tools_as_text(messages, tools)
        elif tools:
            options["tools"] = tools
        opens_reply = body.add_generation_prompt is not False
        encoded = encode_chat(self._tokenizer, messages, params, options, body.continue_final_message, opens_reply)
        return replace(encoded, toolbox=toolbox)

    def _toolbox(self, body: ChatFields) -> Toolbox | None:
        schemas: dict[str, Json] = {}
        for function in (tool.function for tool in body.tools):
            if function.name in schemas:
                raise OptionError(f"tools has two named {function.name!r}; rename one")
            schemas[function.name] = function.parameters or _NO_PARAMETERS
        choice, is_parallel = body.tool_choice, body.parallel_tool_calls
        if isinstance(choice, NamedTool):
            names, mode, is_parallel = [choice.function.name], "required", False
        elif isinstance(choice, AllowedTools):
            names, mode = [tool.function.name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
        else:
            names, mode = list(schemas), choice
        for name in set(names) - schemas.keys():
            raise OptionError(f"tool_choice names {name[:128]!r}, which is not in tools; add it there")
        if mode == "required" and not names:
            raise OptionError('tool_choice is "required" and there are no tools; give some')
        if mode == "none" or not names:
            return None
        if body.continue_final_message:
            raise OptionError('continue_final_message does not work with tools; set tool_choice to "none"')
        return Toolbox(self._format or HERMES_FORMAT, {n: schemas[n] for n in names}, mode == "required", is_parallel)

    def _with_tools_as_text(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """For a template that knows nothing of tools, calls or their results."""
        plain: list[Json] = []
        follows_result = False
        for message in messages:
            if calls := message.pop("tool_calls", None):
                written = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
                lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in written)]
                message["content"] = "\n".join(filter(None, lines))
            if is_result := message["role"] == "tool":
                earlier = plain.pop()["content"] + "\n" if follows_result else ""
                content = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
                plain.append({"role": "user", "content": content})
            else:
                plain.append(message)
            follows_result = is_result
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            instructions, first = _INSTRUCTIONS.format(tools=listed), plain[0]
            if first["role"] == "system":
                first["content"] += f"\n\n{instructions}"
            elif self._takes_system:
                plain.insert(0, {"role": "system", "content": instructions})
            else:
                first["content"] = f"{instructions}\n\n{first['content']}"
        return plain

    def _shows_system_messages(self) -> bool:
        chat = [{"role": "system", "content": "A probe"}, {"role": "user", "content": "A question"}]
        try:
            return "A probe" in str(encode_chat(self._tokenizer, chat, None).text)
        except PromptError:
            return False


def _for_a_template(message: Message) -> Json:
    entries = {
        "role": "system" if message.role == "developer" else message.role,
        "content": text_of(message.content or message.refusal),
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call(call) for call in message.tool_calls or ()] or None,
    }
    return {name: value for name, value in entries.items() if value is not None}


def _call(call: ToolCall) -> Json:
    arguments: Any = call.function.arguments or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise PromptError("the arguments of an earlier tool call are not JSON; mend or drop that call") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({} if call.id is None else {"id": call.id})
