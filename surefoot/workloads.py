"""Reads workloads, which are files of prompts: our own format, and Spec-Bench's and BFCL's as they are published."""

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
_BFCL_ADVICE = "use a file with one function and one turn to a row, such as BFCL_v4_simple_python.json"


@dataclass(frozen=True)
class Row:
    """One request of a workload, with its correct answer if the file gives one."""

    id: str
    category: str
    messages: list[dict[str, Any]]
    schema: Any | None  # None where the reply is free text
    expected: Any | None = None  # the JSON value of the correct reply
    accepted: dict[str, list[Any]] | None = None  # or each key's correct values, where "" lets the key be left out


class _RowError(Exception):
    """Says what is wrong with a row. `read_workload` adds the file and the line."""


def read_workload(path: Path) -> list[Row]:
    """Reads a workload file. In `mine.jsonl`, line 4 has by default the id "mine-4" and the category "mine"."""
    text = read_text(path, "workload")
    rows = []
    for unit, number, entry in _entries(path, text):
        try:
            rows.append(_parse_row(entry, default_id=f"{path.stem}-{number}", default_category=path.stem))
        except (_RowError, RecursionError) as error:
            raise _file_error(path, f"{unit} {number}", str(error)) from None
    if not rows:
        raise OptionError(f"the workload file {str(path)!r} has no prompts; write one on each line")
    return rows


def _file_error(path: Path, place: str, problem: str) -> OptionError:
    return OptionError(f"the workload file {str(path)!r}, {place}: {one_line(problem)}")


def _entries(path: Path, text: str) -> Iterator[tuple[str, int, Any]]:
    """Yields ("line", number, entry) for each entry, or ("row", number, entry) if the file is one JSON array."""
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if path.suffix.lower() == ".txt":
        return (("line", number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return _json_entries(path, text)


def _json_entries(path: Path, text: str) -> Iterator[tuple[str, int, Any]]:
    """Reads JSON values one after another. A value may span several lines, as in a pretty-printed file."""
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    start = _skip_space(text, 0)
    first_line_number = line_number = 1 + text.count("\n", 0, start)
    while start < len(text):
        try:
            entry, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else error
            problem = f"not valid JSON ({reason}); correct it, or name the file .txt if each line is a prompt"
            raise _file_error(path, f"line {line_number}", problem) from None
        next_start = _skip_space(text, end)
        is_whole_file = line_number == first_line_number and next_start == len(text)
        # A list of messages is one malformed row, not an array of rows.
        if is_whole_file and isinstance(entry, list) and not any(map(_is_message, entry)):
            yield from (("row", number, item) for number, item in enumerate(entry, 1))
        else:
            yield "line", line_number, entry
        line_number += text.count("\n", start, next_start)
        start = next_start


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def _parse_row(entry: Any, default_id: str, default_category: str) -> Row:
    """Reads one entry, telling its format from its keys."""
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise _RowError('a row is an object such as {"messages": [...]} or {"prompt": "..."}, or a string')
    schema = entry.get("schema")
    if schema is not None and not isinstance(schema, dict | bool):
        raise _RowError('"schema" must be a JSON Schema, written as an object')
    row_id = _label(entry, "id", default_id)
    if entry.get("messages") is not None:
        if entry.get("prompt") is not None:
            raise _RowError('it has both "messages" and "prompt"; keep one')
        messages = _checked_messages(entry["messages"], "messages")
    elif "prompt" in entry:
        messages = _user_message(entry["prompt"], '"prompt"')
    elif "turns" in entry:  # Spec-Bench
        turns = entry["turns"]
        messages = _user_message(turns[0] if isinstance(turns, list) and turns else None, 'the first of "turns"')
        if "question_id" in entry:
            row_id = f"specbench-{_label(entry, 'question_id', default_id)}"
    elif "question" in entry and ("function" in entry or isinstance(entry["question"], list)):
        messages, schema = _bfcl_request(entry)
        default_category = "calls"
    elif "ground_truth" in entry:
        raise _RowError("this is a file of BFCL's answers; pass the file of the same name outside possible_answer/")
    else:
        raise _RowError(f'it needs "messages" or "prompt", and has only {sorted(entry)}')
    accepted = entry.get("accepted")
    if not (isinstance(accepted, dict) and all(isinstance(values, list) for values in accepted.values())):
        accepted = None  # the file uses this key for something else
    return Row(row_id, _label(entry, "category", default_category), messages, schema, entry.get("expected"), accepted)


def _label(entry: dict[str, Any], key: str, default: str) -> str:
    """Reads an id or a category as text."""
    value = entry.get(key)
    if isinstance(value, dict | list):
        raise _RowError(f'"{key}" must be text or a number')
    return default if value is None or value == "" else str(value)


def _user_message(content: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(content, str) or not content.strip():
        raise _RowError(f"{name} must be text, and not empty")
    return [{"role": "user", "content": content}]


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("role"), str) and isinstance(value.get("content"), str | list)


def _checked_messages(value: Any, key: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value or not all(map(_is_message, value)):
        raise _RowError(f'"{key}" must be a list of messages, each with a "role" and text as its "content"')
    return value


def _bfcl_request(entry: dict[str, Any]) -> tuple[list[dict[str, Any]], Any]:
    """Returns messages that show a BFCL row's function and ask for its arguments, and the arguments' schema."""
    question = _bfcl_only_turn(entry["question"])
    function = _bfcl_only_function(entry)
    if isinstance(question, str):
        messages = _user_message(question, '"question"')
    else:
        messages = _checked_messages(question, "question")
    *earlier, last = messages
    if last["role"] != "user" or not isinstance(last["content"], str):
        raise _RowError('a BFCL "question" must end with text from the user')
    schema = _bfcl_schema(function["parameters"])
    content = (
        f"Function {function['name']}: {function.get('description', '')}\n"
        f"Arguments schema: {json.dumps(schema)}\n\n"
        f"Request: {last['content']}\n"
        "Reply with the arguments as JSON."
    )
    return [*earlier, {"role": "user", "content": content}], schema


def _bfcl_only_turn(question: Any) -> Any:
    """Unwraps a list of one turn. BFCL's older files give the turn, or its text, directly."""
    is_list_of_turns = isinstance(question, list) and question and all(isinstance(turn, list) for turn in question)
    if not is_list_of_turns:
        return question
    if len(question) > 1:
        raise _RowError(f"this BFCL row has {len(question)} turns, which need its functions to be run; {_BFCL_ADVICE}")
    return question[0]


def _bfcl_only_function(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns the row's function, and refuses a row whose answer is not a single call of a single function."""
    functions = entry.get("function")
    if isinstance(functions, dict):
        functions = [functions]
    if not isinstance(functions, list) or len(functions) != 1:
        count = len(functions) if isinstance(functions, list) else 0
        raise _RowError(f"this BFCL row offers {count} functions; {_BFCL_ADVICE}")
    bare_id = str(entry.get("id")).removeprefix("live_").removeprefix("exec_")
    for kind in ("parallel", "irrelevance"):
        if bare_id.startswith(f"{kind}_"):
            raise _RowError(f"the answer to a BFCL {kind} row is not one call; {_BFCL_ADVICE}")
    [function] = functions
    if not isinstance(function, dict) or not {"name", "parameters"} <= function.keys():
        raise _RowError('a BFCL function needs a "name" and "parameters"')
    return function


def _bfcl_schema(parameter: Any) -> dict[str, Any]:
    """Converts a BFCL parameter to JSON Schema.

    The schema is printed in the prompt, so the figures in the docs depend on the order of its keys.
    """
    if not isinstance(parameter, dict) or not isinstance(parameter.get("properties", {}), dict):
        raise _RowError('a BFCL parameter, and its "properties", must be objects')
    schema = {key: parameter[key] for key in ("description", "enum", "required") if key in parameter}
    type_name = str(parameter.get("type") or "any")
    if type_name.lower() in _JSON_TYPE_OF:
        schema["type"] = _JSON_TYPE_OF[type_name.lower()]
    elif type_name.lower() != "any":
        raise _RowError(f"the BFCL type {type_name!r} has no match in JSON Schema; remove the row")
    if "properties" in parameter:
        schema["properties"] = {name: _bfcl_schema(value) for name, value in parameter["properties"].items()}
        schema["additionalProperties"] = False
    if "items" in parameter:
        schema["items"] = _bfcl_schema(parameter["items"])
    return schema
