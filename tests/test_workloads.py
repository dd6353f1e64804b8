"""Reading workload files: our own format, Spec-Bench's and BFCL's."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest

from surefoot import OptionError
from surefoot.bench.common.files import BUILT_IN_WORKLOAD
from surefoot.workloads import Row, read_workload
from tests.helpers import tiny

PET_ROW = {"id": 7, "category": "pets", "messages": tiny.user("é\u2028猫"), "schema": tiny.PET, "expected": {}}
FUNCTION = {
    "name": "garden.water",
    "description": "Waters a bed.",
    "parameters": {
        "type": "dict",
        "properties": {
            "bed": {"type": "string", "enum": ["herbs", "roses"], "description": "Which bed."},
            "spot": {"type": "tuple", "items": {"type": "float"}, "description": "Where.", "default": [0, 0]},
            "type": {"type": "any", "optional": True},
            "hose": {"type": "HashMap", "properties": {"metres": {"type": "long"}}},
        },
        "required": ["bed"],
    },
}
CALL = {"id": "simple_python_0", "question": [tiny.user("Water the roses.")], "function": [FUNCTION]}


@pytest.fixture
def read(tmp_path):
    def from_text(text, name="mine.jsonl", **saving):
        (tmp_path / name).write_text(text, **{"encoding": "utf-8", **saving})
        return read_workload(tmp_path / name)

    return from_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_our_format_is_read_however_it_was_saved(read, encoding, newline):
    text = f'\n{json.dumps(PET_ROW, ensure_ascii=False)}\n \n{{"prompt": "hi", "schema": {{}}}}\n"bare"'
    assert read(text, encoding=encoding, newline=newline) == [
        Row("7", "pets", PET_ROW["messages"], tiny.PET, PET_ROW["expected"]),
        Row("mine-4", "mine", tiny.user("hi"), {}),
        Row("mine-5", "mine", tiny.user("bare"), None),
    ]


def test_a_json_array_and_pretty_printed_rows_read_like_json_lines(read):
    rows = [PET_ROW, {"id": "b", "prompt": "hi"}]
    expected = read("\n".join(map(json.dumps, rows)))
    assert read(json.dumps(rows, indent=2), "mine.json") == expected
    assert read("\n".join(json.dumps(row, indent=2) for row in rows)) == expected


def test_a_text_file_is_never_parsed(read):
    rows = read('first\n\n{"prompt": 1}\n', "mine.TXT", newline="\r\n")
    assert [(row.id, row.messages) for row in rows] == [
        ("mine-1", tiny.user("first")),
        ("mine-3", tiny.user('{"prompt": 1}')),
    ]


def test_spec_bench_gives_first_turns(read):
    question = {"question_id": 81, "category": "writing", "turns": ["Write.", "Again."], "reference": ["x"]}
    assert read(json.dumps(question)) == [Row("specbench-81", "writing", tiny.user("Write."), None)]


@pytest.mark.parametrize("older_layout", [{}, {"question": "Water the roses.", "function": FUNCTION}])
def test_the_bfcl_prompt_is_the_one_that_the_figures_were_measured_with(read, older_layout):
    schema = (
        '{"required": ["bed"], "type": "object", "properties": {'
        '"bed": {"description": "Which bed.", "enum": ["herbs", "roses"], "type": "string"}, '
        '"spot": {"description": "Where.", "type": "array", "items": {"type": "number"}}, "type": {}, '
        '"hose": {"type": "object", "properties": {"metres": {"type": "integer"}}, "additionalProperties": false}}, '
        '"additionalProperties": false}'
    )
    prompt = (
        f"Function garden.water: Waters a bed.\nArguments schema: {schema}\n\n"
        "Request: Water the roses.\nReply with the arguments as JSON."
    )
    rows = read(json.dumps(CALL | older_layout))
    assert rows == [Row("simple_python_0", "calls", tiny.user(prompt), json.loads(schema))]


def test_a_bfcl_system_message_is_kept(read):
    system = {"role": "system", "content": "Be brief."}
    [row] = read(json.dumps(CALL | {"question": [[system, *tiny.user("hi")]]}))
    assert row.messages[0] == system
    assert len(row.messages) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ("plain words", "name the file .txt"),
        ('{"prompt": "hi", "schema": {"maximum": NaN}}', "NaN is not a JSON value"),
        pytest.param("[" * 100_000, "not valid JSON", id="too deep"),
        (3, "a row is an object"),
        ({"text": "hi"}, 'needs "messages" or "prompt"'),
        ({"prompt": " "}, "not empty"),
        ({"prompt": "hi", "messages": tiny.user("hi")}, "keep one"),
        ({"messages": ["hi"]}, "list of messages"),
        ({"messages": tiny.user(None)}, 'text as its "content"'),
        ({"prompt": "hi", "schema": "pet.json"}, "must be a JSON Schema"),
        ({"prompt": "hi", "category": ["a"]}, "text or a number"),
        ({"question_id": 1, "turns": []}, '"turns" must be text'),
        (CALL | {"function": [FUNCTION] * 2}, "offers 2 functions"),
        (CALL | {"question": [tiny.user("a"), tiny.user("b")]}, "has 2 turns"),
        (CALL | {"id": "live_parallel_3-0-3"}, "is not one call"),
        (CALL | {"id": "irrelevance_0"}, "is not one call"),
        (CALL | {"function": [FUNCTION | {"parameters": {"type": "Socket"}}]}, "'Socket' has no match"),
        ({"id": "simple_python_0", "ground_truth": []}, "BFCL's answers"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(read, row, message):
    with pytest.raises(OptionError) as refusal:
        read(f'"fine"\n\n{row if isinstance(row, str) else json.dumps(row)}\n')
    assert re.fullmatch(f"the workload file '.*mine.jsonl', line 3: .*{re.escape(message)}.*", str(refusal.value))


@pytest.mark.parametrize("text", ["", "\n\n", "[]"])
def test_a_file_without_prompts_is_refused(read, text):
    with pytest.raises(OptionError, match="has no prompts"):
        read(text)


def test_a_bad_entry_of_an_array_is_named_by_its_row(read):
    with pytest.raises(OptionError, match="row 2: "):
        read('["fine", 3]')


def test_an_unreadable_file_is_refused(read, tmp_path):
    with pytest.raises(OptionError, match="not Unicode"):
        read('"café au lait"', encoding="cp1252")
    with pytest.raises(OptionError, match="cannot read the workload file"):
        read_workload(tmp_path / "absent.jsonl")


def test_the_built_in_workload_starts_with_every_category():
    rows = read_workload(BUILT_IN_WORKLOAD)
    assert len({row.id for row in rows}) == len(rows)
    assert {row.category for row in rows[:4]} == {row.category for row in rows}
    for row in rows:
        jsonschema.Draft202012Validator.check_schema(row.schema or {})


def test_the_command_line_imports_neither_torch_nor_matplotlib():
    code = "import sys, surefoot.engine.cli.main; sys.exit(bool({'torch', 'matplotlib'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
