"""`surefoot generate` and `surefoot check-schema`, and the flags that all commands share."""

import io
import json
import re
import subprocess
import sys

import jsonschema
import pytest

from surefoot import SamplingParams
from surefoot.engine.cli.flags import Parser, add_option_flags, read_options
from surefoot.engine.cli.main import main
from surefoot.engine.config import EngineConfig
from tests.helpers import tiny


@pytest.fixture
def run(capfd):
    """Runs `surefoot generate`, and returns the exit status, stdout and stderr."""

    def command(*arguments):
        return main(["generate", *map(str, arguments)]), *capfd.readouterr()

    return command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_on_stdout_and_statistics_on_stderr(run, tmp_path, target, drafter, encoding):
    schema = tmp_path / "pet.json"
    schema.write_text(json.dumps(tiny.SMALL_PET, indent=1, ensure_ascii=False), encoding=encoding, newline="\r\n")
    common = target, "Describe her.", "--schema", schema, "--seed", 1, "--speculative-config"
    status, out, err = run(*common, json.dumps(tiny.drafting(drafter)))
    assert status == 0
    jsonschema.validate(json.loads(out), tiny.SMALL_PET)
    assert re.fullmatch(r"\d+ tokens, .* tok/s; accepted \d+ of \d+ drafts .* tokens a pass\n", err)
    assert run(*common, "off")[1] == out


def test_the_reply_is_streamed(target, monkeypatch):
    class Recorder(io.StringIO):
        def flush(self):
            flushed.add(self.getvalue())

    flushed = set()
    monkeypatch.setattr(sys, "stdout", Recorder())
    assert main(["generate", target, "hi", "--structured-outputs", '{"regex": "[é猫]{9}"}']) == 0
    assert len(flushed) > 5
    assert all(re.fullmatch("[é猫]*\n?", text) for text in flushed)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", 'seed = 3\nmax-tokens = 4\nspeculative_config = {method = "ngram"}\nlogit_bias = {70 = 4}'),
        ("a.yaml", "seed: 3\nmax_tokens: 4\nspeculative_config: off\nlogit_bias: {70: 4}"),
        ("a.json", '{"seed": 3, "max_tokens": 4, "dtype": "float32", "logit_bias": {"70": 4}}'),
    ],
)
def test_a_flag_overrides_the_config_file(run, tmp_path, target, plain, name, content):
    (tmp_path / name).write_text(content)
    expected = tiny.reply_of(plain.chat(tiny.user("hi"), SamplingParams(seed=3, max_tokens=9, logit_bias={70: 4})))
    assert run(target, "hi", "--config", tmp_path / name, "--max-tokens", 9)[:2] == (0, expected.text + "\n")


def test_a_raw_prompt_from_stdin_with_the_full_result(run, target, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café".encode())))
    result = json.loads(run(target, "-", "--raw", "--full-result", "--n", 2, "--logprobs", 1, "--max-tokens", 1)[1])
    assert (result["prompt"], [len(output["logprobs"]) for output in result["outputs"]]) == ("café", [1, 1])


def test_every_option_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    flags = set(re.findall(r"--([a-z-]+)", capsys.readouterr().out))
    options = {*SamplingParams.model_fields, *EngineConfig.model_fields} - {"logits_processors"}
    assert {name.replace("_", "-") for name in options} <= flags


def test_a_flags_form_follows_its_options_type():
    parser = Parser()
    add_option_flags(parser)
    words = ["--stop", "a", "b", "--stop", "c", "--allowed-token-ids", "1", "2", "--logit-bias", '{"1": 2}']
    words += ["--no-speculation", "--speculative-config", '{"method": "ngram"}', "--async-scheduling", "false"]
    config, params = read_options(parser.parse_args(words))
    assert params == SamplingParams(
        stop=["a", "b", "c"], allowed_token_ids=[1, 2], logit_bias={1: 2}, speculation=False
    )
    assert config == EngineConfig(speculative_config={"method": "ngram"}, async_scheduling=False)


def test_help_imports_nothing_slow():
    code = """
import contextlib, sys
from surefoot.engine.cli.main import main
for command in ([], ["generate"], ["serve"], ["check-schema"], ["bench"], ["train-head"], ["selfcheck"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
    assert not {"torch", "transformers", "matplotlib"} & sys.modules.keys(), command
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["/no/such/model", "hi"], "cannot load the model"),
        (["MODEL"], "required: PROMPT"),
        (["MODEL", "~" * 300], "shorten the prompt"),
        (["MODEL", "hi", "--temprature", "1"], "did you mean '--temperature'?"),
        (["MODEL", "hi", "--top-p", "7"], "top_p cannot be '7'"),
        (["MODEL", "hi", "--n", "2"], "add --full-result"),
        (["MODEL", "hi", "--speculative-config", "{method: ngram}"], "give auto, off or a JSON object"),
        (["MODEL", "hi", "--schema", "absent.json"], "cannot read the schema file 'absent.json'"),
        (["MODEL", "hi", "--schema", "cut.json"], "is not valid JSON (Expecting value: line 1 column 9"),
        (["MODEL", "hi", "--schema", "wrong.json"], "the schema is broken at #/type"),
        (["MODEL", "hi", "--config", "wrong.json"], "unknown option 'type' in 'wrong.json'"),
    ],
)
def test_bad_input_gets_one_line(run, tmp_path, monkeypatch, target, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.json").write_text('{"type":')
    (tmp_path / "wrong.json").write_text('{"type": "objct"}')
    status, out, err = run(*(target if word == "MODEL" else word for word in arguments))
    assert (status, out) == (2, "")
    assert re.fullmatch(f"surefoot: error: .*{re.escape(message)}.*\n", err)


@pytest.mark.parametrize("cut", [("--max-tokens", 3), ("--stop", '"')])
def test_unfinished_json_is_a_failure(run, target, cut):
    status, _, err = run(target, "hi", "--structured-outputs", json.dumps({"json": tiny.PET}), *cut)
    assert status == 1
    assert "raise --max-tokens" in err


def test_a_closed_reply_is_valid_and_comes_with_a_warning(run, target):
    constraint = json.dumps({"json": tiny.PET, "on_length": "close"})
    status, out, err = run(target, "hi", "--structured-outputs", constraint, "--max-tokens", 20)
    assert status == 0
    assert json.loads(out).keys() == {"name", "age"}
    assert "closed early" in err


@pytest.fixture
def check(capfd, tmp_path, monkeypatch):
    """Saves a schema, runs `surefoot check-schema` on it, and returns the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def command(name, schema, *arguments, encoding="utf-8"):
        (tmp_path / name).write_text(schema, encoding=encoding, newline="\r\n")
        return main(["check-schema", name, *arguments]), *capfd.readouterr()

    return command


DAY = {"properties": {"on": {"enum": ["2024-01-02", "no", "12:30"]}}, "required": ["on"], "type": "object"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(DAY, indent=1)),
        ("a.json", json.dumps({"type": "json_schema", "json_schema": {"name": "day", "schema": DAY}})),
        ("a.json", json.dumps({"response_format": {"type": "json_schema", "json_schema": {"schema": DAY}}})),
        ("a.yml", "type: object\nproperties:\n  on:\n    enum: [2024-01-02, no, 12:30]\nrequired: [on]\n"),
    ],
)
def test_check_schema_reads_files_as_they_are_saved(check, tmp_path, target, name, content, encoding):
    for index, value in enumerate(["2024-01-02", "no", "12:30", False]):
        (tmp_path / f"{index}.json").write_text(json.dumps({"on": value}, indent=40))
    status, out, err = check(
        name, content, *(f"{index}.json" for index in range(4)), "--model", target, encoding=encoding
    )
    assert out.splitlines() == [
        "backend: guidance",
        "narrowed: 'additionalProperties' at #: it is missing, so only declared keys are generated",
        *(f"{index}.json: admitted" for index in range(3)),
        "3.json: not admitted",
    ]
    assert status == 1
    assert "1 of 4 instances" in err


@pytest.mark.parametrize(
    ("instance", "where", "why"),
    [
        ({"pets": [{"name": "Al", "age": 31}]}, "#/pets/0/age", "greater than the maximum of 30"),
        ({"pets": [{"name": "Al"}]}, "#/pets/0", "'age' is a required property"),
        ({"pets": [{"name": "é", "age": 1}, {"age": 1, "name": "Al"}]}, "#/pets/1,", '{"key_order": "any"}'),
        ({"pets": [{"name": "Al", "age": 1, "owner": 2}]}, "#/pets/0,", "does not declare this key"),
        ({"a/b": 10**30}, "#/a~1b,", "more digits than max_digits"),
        ({"at": "2023-02-03t10:00:00Z"}, "#/at,", "'t10:00:00Z\"}' cannot follow"),
    ],
)
def test_check_schema_says_where_and_why(check, tmp_path, instance, where, why):
    properties = {"pets": {"items": tiny.SMALL_PET}, "a/b": {"type": "integer"}, "at": {"format": "date-time"}}
    (tmp_path / "0.json").write_text(json.dumps(instance))
    status, _, err = check("a.json", json.dumps({"properties": properties}), "0.json")
    [reason] = [line for line in err.splitlines() if "0.json" in line]
    assert status == 1
    assert f"at {where}" in reason
    assert why in reason


def test_a_system_message_reaches_the_template(run, target, tokenizer):
    _, out, _ = run(target, "hi", "--system", "Be brief.", "--max-tokens", 1, "--full-result")
    chat = [{"role": "system", "content": "Be brief."}, *tiny.user("hi")]
    assert json.loads(out)["prompt"] == tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    status, _, err = run(target, "hi", "--system", "Be brief.", "--raw")
    assert (status, "--raw skips" in err) == (2, True)


def test_check_schema_names_what_is_refused(check):
    schema = json.dumps({"items": {"pattern": r"(a)\1"}})
    status, out, err = check("a.json", schema)
    assert (status, out) == (2, "")
    assert "'pattern' at #/items" in err
    status, out, _ = check("a.json", schema, "--structured-outputs", '{"strict": false}')
    assert status == 0
    assert "dropped: 'pattern' at #/items" in out
