"""Reading a user's JSON, YAML or TOML file."""

import math

import pytest

from surefoot import OptionError
from surefoot.files import read_document


@pytest.fixture
def read(tmp_path):
    def from_text(text, name="mine.yaml", **saving):
        (tmp_path / name).write_text(text, **{"encoding": "utf-8", **saving})
        return read_document(tmp_path / name, "config")

    return from_text


@pytest.mark.parametrize(
    "text",
    [
        "no",
        "on",
        "off",
        "y",
        "12:30",
        "2024-01-31",
        "2024-01-31T10:00:00Z",
        "01310",
        "1_000",
        "0b1",
        "-0x1",
        "=",
        "inf",
    ],
)
def test_yaml_keeps_strings_that_only_look_like_other_types(read, text):
    assert read(f"key: {text}") == {"key": text}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", None),
        ("~", None),
        ("True", True),
        ("-12", -12),
        ("0x1F", 31),
        ("0o17", 15),
        ("1e-3", 0.001),
        (".5e3", 500.0),
        ("2.", 2.0),
        ("-.inf", -math.inf),
        (".nan", math.nan),
    ],
)
def test_yaml_has_the_types_of_version_1_2(read, text, value):
    assert repr(read(f"key: {text}")["key"]) == repr(value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a: 1\na: 2", {"a": 2}),
        ("a: &base {x: 1, y: 1}\nb: {<<: *base, y: 2}", {"a": {"x": 1, "y": 1}, "b": {"x": 1, "y": 2}}),
        ("{default:, required:[a]}", {"default": None, "required": ["a"]}),
        ("%YAML 1.1\n---\na: no", {"a": "no"}),
    ],
    ids=["repeated key", "merge key", "no space after a colon", "version directive"],
)
def test_yaml_mappings(read, text, value):
    assert read(text) == value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '{\n"name": "é猫"\n}'), ("a.YML", "# A pet\nname: é猫\n"), ("a.toml", '# A pet\nname = "é猫"\n')],
)
def test_each_language_is_read_however_it_was_saved(read, name, text, encoding):
    assert read(text, name, encoding=encoding, newline="\r\n") == {"name": "é猫"}


@pytest.mark.parametrize(
    ("name", "text", "language"),
    [
        ("a.json", '{"a": 1,\n"b"}', "JSON"),
        ("a.toml", "a = 1\nb = \nc = 3", "TOML"),
        ("a.yaml", "a: 1\nb: c: d", "YAML"),
        ("a.yaml", "a: 1\nb: !!python/name:len", "YAML"),
    ],
)
def test_a_malformed_file_is_refused_in_one_line_that_names_the_place(read, name, text, language):
    with pytest.raises(OptionError, match=rf"^the config file '.*{name}' is not valid {language} \(.*line 2.*\); .*$"):
        read(text, name)
