"""Reads files of prompts: our own format, and Spec-Bench's and BFCL's as they are published."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.errors import OptionError, one_line
from surefoot.files import read_text

# BFCL names types as Python, Java and JavaScript do. Its "any" becomes a schema without a type.
_BFCL_TYPES = {
    "object": ("object", "dict", "hashmap", "hashtable"),
    "array": ("array", "list", "tuple", "arraylist", "queue", "stack"),
    "string": ("string", "char"),
    "integer": ("integer", "byte", "short", "long", "bigint"),
    "number": ("number", "float", "double"),
    "boolean": ("boolean", "bool"),
}
_JSON_TYPE_OF = {name: json_type for json_type, names in _BFCL_TYPES.items() for name in names}


@dataclass(frozen=True)
class Row:
    """One request. `schema` is None where the reply is free text."""

    id: str
    category: str
    messages: list[dict[str, Any]]
    schema: Any | None
    expected: Any | None = None  # the right reply's value
    accepted: dict[str, list[Any]] | None = None  # or each key's right values; "" means that it may be left out


class _BadRow(Exception):
    """What is wrong with a row, before it is known where the row stands."""


def read_workload(path: Path) -> list[Row]:
    """The rows of a file. One without an id is named by its place, and one without a category by the file."""
    text = read_text(path, "workload")
    rows = []
    for unit, number, entry in _entries(path, text):
        try:
            rows.append(_row(entry, f"{path.stem}-{number}", path.stem))
        except (_BadRow, RecursionError) as error:
            raise _refusal(path, f"{unit} {number}", str(error)) from None
    if not rows:
        raise OptionError(f"the workload file {str(path)!r} has no prompts; write one to a line")
    return rows


def _refusal(path: Path, place: str, problem: str) -> OptionError:
    return OptionError(f"the workload file {str(path)!r}, {place}: {one_line(problem)}")


def _entries(path: Path, text: str) -> Iterator[tuple[str, int, Any]]:
    """Each entry with its place in the file: a line, or a row of an array."""
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if path.suffix.lower() == ".txt":
        yield from (("line", number, line) for number, line in lines)
        return
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    position, line_number = 0, 1
    # A value may run over several lines, as it does in a file that was pretty-printed.
    while (start := _skip_space(text, position)) < len(text):
        line_number += text.count("\n", position, start)
        try:
            entry, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else error
            problem = f"not valid JSON ({reason}); correct it, or name the file .txt if each line is a prompt"
            raise _refusal(path, f"line {line_number}", problem) from None
        is_whole_file = line_number == lines[0][0] and _skip_space(text, position) == len(text)
        if is_whole_file and isinstance(entry, list) and not any(map(_is_message, entry)):
            yield from (("row", number, item) for number, item in enumerate(entry, 1))
        else:
            yield "line", line_number, entry
        line_number += text.count("\n", start, position)


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def _row(entry: Any, default_id: str, default_category: str) -> Row:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise _BadRow('a row is an object such as {"messages": [...]} or {"prompt": "..."}, or a string')
    schema = entry.get("schema")
    if schema is not None and not isinstance(schema, dict | bool):
        raise _BadRow('"schema" must be a JSON Schema, written as an object')
    row_id = _label(entry, "id", default_id)
    if entry.get("messages") is not None:
        if entry.get("prompt") is not None:
            raise _BadRow('it has both "messages" and "prompt"; keep one')
        messages = _messages(entry["messages"], "messages")
    elif "prompt" in entry:
        messages = _user_message(entry["prompt"], '"prompt"')
    elif "turns" in entry:
        turns = entry["turns"]
        messages = _user_message(turns[0] if isinstance(turns, list) and turns else None, 'the first of "turns"')
        if "question_id" in entry:
            row_id = f"specbench-{_label(entry, 'question_id', default_id)}"
    elif "question" in entry and ("function" in entry or isinstance(entry["question"], list)):
        messages, schema = _bfcl_request(entry)
        default_category = "calls"
    elif "ground_truth" in entry:
        raise _BadRow("this is a file of BFCL's answers; pass the file of the same name outside possible_answer/")
    else:
        raise _BadRow(f'it needs "messages" or "prompt", and has only {sorted(entry)}')
    accepted = entry.get("accepted")
    if not (isinstance(accepted, dict) and all(isinstance(values, list) for values in accepted.values())):
        accepted = None  # the file means something else by it
    return Row(row_id, _label(entry, "category", default_category), messages, schema, entry.get("expected"), accepted)


def _label(entry: dict[str, Any], key: str, default: str) -> str:
    value = entry.get(key)
    if isinstance(value, dict | list):
        raise _BadRow(f'"{key}" must be text or a number')
    return default if value is None or value == "" else str(value)


def _user_message(content: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(content, str) or not content.strip():
        raise _BadRow(f"{name} must be text, and not empty")
    return [{"role": "user", "content": content}]


def _is_message(value: Any) -> bool:
    role, content = (value.get("role"), value.get("content")) if isinstance(value, dict) else (None, None)
    return isinstance(role, str) and isinstance(content, str | list)


def _messages(value: Any, key: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value or not all(map(_is_message, value)):
        raise _BadRow(f'"{key}" must be a list of messages, each with a "role" and text as its "content"')
    return value


def _bfcl_request(entry: dict[str, Any]) -> tuple[list[dict[str, Any]], Any]:
    """The prompt shows the function and asks for its arguments, and the schema holds the reply to them."""
    advice = "use a file with one function and one turn to a row, such as BFCL_v4_simple_python.json"
    functions, question = entry.get("function"), entry["question"]
    if isinstance(functions, dict):
        functions = [functions]
    if isinstance(question, list) and question and all(isinstance(turn, list) for turn in question):
        if len(question) > 1:
            raise _BadRow(f"this BFCL row has {len(question)} turns, which need its functions to be run; {advice}")
        [question] = question
    if not isinstance(functions, list) or len(functions) != 1:
        count = len(functions) if isinstance(functions, list) else 0
        raise _BadRow(f"this BFCL row offers {count} functions; {advice}")
    for kind in ("parallel", "irrelevance"):
        if str(entry.get("id")).removeprefix("live_").removeprefix("exec_").startswith(f"{kind}_"):
            raise _BadRow(f"the answer to a BFCL {kind} row is not one call; {advice}")
    [function] = functions
    if not isinstance(function, dict) or not {"name", "parameters"} <= function.keys():
        raise _BadRow('a BFCL function needs a "name" and "parameters"')
    *earlier, last = (
        _user_message(question, '"question"') if isinstance(question, str) else _messages(question, "question")
    )
    if last["role"] != "user" or not isinstance(last["content"], str):
        raise _BadRow('a BFCL "question" must end with text from the user')
    schema = _bfcl_schema(function["parameters"])
    content = (
        f"Function {function['name']}: {function.get('description', '')}\n"
        f"Arguments schema: {json.dumps(schema)}\n\n"
        f"Request: {last['content']}\n"
        "Reply with the arguments as JSON."
    )
    return [*earlier, {"role": "user", "content": content}], schema


def _bfcl_schema(parameter: Any) -> dict[str, Any]:
    """The order of the keys is part of the prompt, so published figures depend on it."""
    if not isinstance(parameter, dict) or not isinstance(parameter.get("properties", {}), dict):
        raise _BadRow('a BFCL parameter, and its "properties", must be objects')
    schema = {key: parameter[key] for key in ("description", "enum", "required") if key in parameter}
    type_name = str(parameter.get("type") or "any")
    if type_name.lower() in _JSON_TYPE_OF:
        schema["type"] = _JSON_TYPE_OF[type_name.lower()]
    elif type_name.lower() != "any":
        raise _BadRow(f"the BFCL type {type_name!r} has no match in JSON Schema; remove the row")
    if "properties" in parameter:
        schema["properties"] = {name: _bfcl_schema(value) for name, value in parameter["properties"].items()}
        schema["additionalProperties"] = False
    if "items" in parameter:
        schema["items"] = _bfcl_schema(parameter["items"])
    return schema
