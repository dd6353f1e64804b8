"""The notes that tell a user how a schema was read."""

from surefoot import compile_grammar
from tests.helpers import tiny


def test_every_departure_from_the_schema_is_noted():
    properties = {
        "remote": {"$ref": "https://example.com/a.json"},
        "echo": {"type": "string", "pattern": r"(a)\1", "maxLength": 2},
        "money": {"type": "string", "format": "currency", "max_length": 3},
        "never": {"type": "integer", "minimum": 1.2, "maximum": 1.8},
    }
    grammar = compile_grammar({"json": {"type": "object", "properties": properties}, "strict": False})
    assert {(note.kind, note.keyword, note.pointer.rpartition("/")[2]) for note in grammar.notes} == {
        ("dropped", "$ref", "remote"),
        ("dropped", "pattern", "echo"),
        ("annotation", "format", "money"),
        ("annotation", "max_length", "money"),
        ("narrowed", "maximum", "never"),
        ("narrowed", "additionalProperties", "#"),
    }
    assert grammar.admits('{"remote":[],"echo":"xy"}')
    assert not grammar.admits('{"echo":"xyz"}')
    assert compile_grammar({"json": tiny.PET}).notes == []
