"""Shows a model a request's tools, and works out which calls the reply may make."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from surefoot.engine.inputs.known_formats import HERMES_FORMAT
from surefoot.engine.inputs.tool_format import ToolFormat
from surefoot.engine.inputs.tool_history import Message, history_for_template
from surefoot.errors import OptionError
from surefoot.structured.tools.formats import write_calls
from surefoot.structured.tools.tool_set import ToolSet

ToolDefinition = Mapping[str, Any]
"""{"type": "function", "function": {"name": ..., "description": ..., "parameters": a JSON Schema}}"""
ToolChoice = str | Mapping[str, Any]
"""none, auto, required, a named function, or allowed_tools."""
TOOL_NAME_PATTERN = r"^[A-Za-z0-9_.:/-]{1,128}$"

_TOOL_SHAPE = '{"type": "function", "function": {"name": name, "parameters": schema}}'
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form, once for each call:
{example}"""
_HERMES_EXAMPLE = '<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'


@dataclass(frozen=True)
class ToolOptions:
    """One request's tools, as plain data in the shapes of OpenAI's chat API."""

    format: ToolFormat  # the model's; see `detect_tool_format`
    definitions: Sequence[ToolDefinition] = ()
    choice: ToolChoice = "auto"
    parallel_calls: bool = True


def build_tool_set(tools: ToolOptions) -> ToolSet | None:
    """The tools that the reply may call, for its grammar. None if it may call none."""
    functions = _functions_by_name(tools.definitions)
    mode, names, is_parallel = _read_choice(tools.choice, list(functions))
    unknown = [name for name in names if name not in functions]
    if unknown:
        raise OptionError(f"tool_choice names {unknown[0][:128]!r}, which is not in tools; add it there")
    if mode == "required" and not names:
        raise OptionError('tool_choice is "required" and there are no tools; give some')
    if mode == "none" or not names:
        return None
    return ToolSet(
        tools.format.call_format,
        schemas={name: functions[name].get("parameters") or _NO_PARAMETERS for name in names},
        is_required=mode == "required",
        is_parallel=is_parallel and tools.parallel_calls,
        lenient_names=frozenset(name for name in names if functions[name].get("strict") is False),
    )


def prompt_for_tools(
    messages: Sequence[Message], definitions: Sequence[ToolDefinition], tool_format: ToolFormat
) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages and the further template arguments that show the tools, earlier calls and their results.

    The messages have been through `with_parsed_arguments`. What the template cannot render, it gets as ordinary text.
    """
    history = history_for_template(messages, tool_format)
    if not definitions:
        return history, {}
    if not tool_format.shows_tools:
        return _with_instructions(history, definitions, tool_format), {}
    if tool_format.needs_descriptions:
        definitions = [{**each, "function": _described(each["function"])} for each in definitions]
    return history, {"tools": list(definitions)}


def _described(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return {**function, "description": function.get("description") or "", "parameters": parameters}


def _functions_by_name(definitions: Sequence[ToolDefinition]) -> dict[str, Mapping[str, Any]]:
    if isinstance(definitions, str) or not isinstance(definitions, Sequence):
        raise OptionError(f"tools is a {type(definitions).__name__}; give a list of {_TOOL_SHAPE}")
    functions: dict[str, Mapping[str, Any]] = {}
    for definition in definitions:
        function = definition.get("function") if isinstance(definition, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("parameters") or {}, Mapping):
            raise OptionError(f"{reprlib.repr(definition)} is not a tool; give {_TOOL_SHAPE}")
        name = function.get("name")
        if not isinstance(name, str) or not re.fullmatch(TOOL_NAME_PATTERN, name):
            raise OptionError(f"a tool cannot be named {reprlib.repr(name)}; use up to 128 letters, digits and _.:/-")
        if name in functions:
            raise OptionError(f"tools has two named {name!r}; rename one")
        functions[name] = function
    return functions


def _read_choice(choice: ToolChoice, all_names: list[str]) -> tuple[str, list[str], bool]:
    """Returns the mode, the names of the tools that may be called, and whether several calls may be made."""
    match choice:
        case "none" | "auto" | "required":
            return str(choice), all_names, True
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            return mode, [name for tool in tools for name in _read_choice(tool, [])[1]], True
        case {"function": {"name": str(name)}}:
            return "required", [name], False
    raise OptionError(
        f'tool_choice cannot be {reprlib.repr(choice)}; give none, auto, required or {{"type": "function", '
        '"function": {"name": name}}'
    )


def _with_instructions(
    messages: list[Message], definitions: Sequence[ToolDefinition], tool_format: ToolFormat
) -> list[Message]:
    """Describes the tools in the system message, or at the start of the chat if the template has no such role."""
    listing = "\n".join(json.dumps(definition["function"], ensure_ascii=False) for definition in definitions)
    example = _HERMES_EXAMPLE
    if tool_format.call_format != HERMES_FORMAT:
        example = write_calls(tool_format.call_format, [("function_name", {"argument_name": "value"})])
    instructions = _INSTRUCTIONS.format(tools=listing, example=example)
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    if tool_format.has_system_role:
        return [{"role": "system", "content": instructions}, *messages]
    return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]
