"""Shows a model a request's tools and its earlier calls, and works out which calls the reply may make."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from surefoot.engine.inputs.tool_format import ToolFormat
from surefoot.errors import OptionError, PromptError
from surefoot.structured.tools.tool_set import ToolSet

Message = dict[str, Any]
ToolDefinition = Mapping[str, Any]
"""{"type": "function", "function": {"name": ..., "description": ..., "parameters": a JSON Schema}}"""

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_HERMES_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form, once for each call:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


@dataclass(frozen=True)
class ToolOptions:
    """One request's tools, as plain data in the shapes of OpenAI's chat API. The caller has checked those shapes."""

    format: ToolFormat  # the model's; see `detect_tool_format`
    definitions: Sequence[ToolDefinition] = ()
    choice: str | Mapping[str, Any] = "auto"  # none, auto, required, a named function, or allowed_tools
    parallel_calls: bool = True


def build_tool_set(tools: ToolOptions) -> ToolSet | None:
    """The tools that the reply may call, for its grammar. None if it may call none."""
    schemas = _schemas_by_name(tools.definitions)
    choice = tools.choice
    parallel_calls = tools.parallel_calls
    if isinstance(choice, str):
        mode = choice
        names = list(schemas)
    elif choice["type"] == "allowed_tools":
        mode = choice["allowed_tools"]["mode"]
        names = [tool["function"]["name"] for tool in choice["allowed_tools"]["tools"]]
    else:
        mode = "required"
        names = [choice["function"]["name"]]
        parallel_calls = False

    unknown = [name for name in names if name not in schemas]
    if unknown:
        raise OptionError(f"tool_choice names {unknown[0][:128]!r}, which is not in tools; add it there")
    if mode == "required" and not names:
        raise OptionError('tool_choice is "required" and there are no tools; give some')
    if mode == "none" or not names:
        return None
    return ToolSet(
        tools.format.call_format, {name: schemas[name] for name in names}, mode == "required", parallel_calls
    )


def prompt_for_tools(
    messages: Sequence[Message], definitions: Sequence[ToolDefinition], tool_format: ToolFormat
) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages and the further template arguments that show the tools, earlier calls and their results.

    The messages have been through `with_parsed_arguments`. A template with no tool format of its own gets all three as
    ordinary text, in Hermes's format.
    """
    if tool_format.is_native:
        return list(messages), {"tools": list(definitions)} if definitions else {}
    as_text = _with_results_as_text([_with_calls_as_text(message) for message in messages])
    if definitions:
        as_text = _with_instructions(as_text, definitions, tool_format.has_system_role)
    return as_text, {}


def _schemas_by_name(definitions: Sequence[ToolDefinition]) -> dict[str, Mapping[str, Any]]:
    schemas: dict[str, Mapping[str, Any]] = {}
    for definition in definitions:
        function = definition["function"]
        name = function["name"]
        if name in schemas:
            raise OptionError(f"tools has two named {name!r}; rename one")
        schemas[name] = function.get("parameters") or _NO_PARAMETERS
    return schemas


def with_parsed_arguments(message: Message) -> Message:
    """Parses the arguments of the message's tool calls: clients send JSON text, and templates expect values."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"] or {}
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                raise PromptError("the arguments of an earlier tool call are not JSON; fix or drop that call") from None
        calls.append({**call, "function": {"name": call["function"]["name"], "arguments": arguments}})
    return {**message, "tool_calls": calls}


def _with_calls_as_text(message: Message) -> Message:
    """Moves the message's tool calls to the end of its content."""
    lines = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls") or ():
        lines.append(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")
    without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**without_calls, "content": "\n".join(lines)}


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Replaces each run of tool messages with one user message."""
    rewritten: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten.extend(run)
    return rewritten


def _with_instructions(
    messages: list[Message], definitions: Sequence[ToolDefinition], has_system_role: bool
) -> list[Message]:
    """Describes the tools in the system message, or at the start of the chat if the template has no such role."""
    listing = "\n".join(json.dumps(definition["function"], ensure_ascii=False) for definition in definitions)
    instructions = _HERMES_INSTRUCTIONS.format(tools=listing)
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *messages]
    return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]
