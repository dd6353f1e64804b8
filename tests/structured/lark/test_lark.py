"""A Lark grammar that cannot finish is refused or noted, and its schemas go through our schema layer."""

import json
import re

import pytest

from surefoot import GrammarError, compile_grammar

UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "x-guidance": {"lenient": True}}


def noted(grammar):
    return [(note.kind, note.keyword, note.pointer) for note in grammar.notes]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('start: "<note>" BODY "</note>"\nBODY: /.+/', "the terminal 'BODY' swallows '\"</note>\"'"),
        ('start: a b\na: "x" /[a-z]+/\nb: "," ~ 0 "end" | "fin"', "the terminal '/[a-z]+/'"),
        ('start: WORD "s"\n%import common.WORD', "the terminal 'WORD'"),
        ('start: TEXT "."\nTEXT: (L | " " | ".")+\nL: "a".."z"\n%ignore " "', "the terminal 'TEXT'"),
        ('start: "a" %lark {\nstart: X "b"\nX: /b+/\n}', "the terminal 'X'"),
        ('start: "(" list\nlist: "a" list', "no text completes 'list', 'start'"),
        (f'start: "x"\n  | "y" %json {json.dumps(UNIQUE)}', "%json on line 2 is refused: the schema's 'uniqueItems'"),
        pytest.param('start: "\ud800"', "lone surrogate", id="surrogate"),
        ('start: "x" %json {"type": ', "not followed by JSON"),
    ],
)
def test_what_cannot_finish_or_be_enforced_is_refused(text, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        compile_grammar({"grammar": text})


@pytest.mark.parametrize(
    ("text", "line", "admitted", "swallowed"),
    [
        ('start: "none" | "<" BODY ">"\nBODY: /.+/', 2, "none", "<a>"),
        ('start: BODY ">"\n\nBODY: /.{1,3}/', 3, "abc>", "a>"),
        ('start: %json {\n"const": 1} BODY? ("b" | "!")\nBODY: /[a-z]+/', 3, "1a!", "1ab"),
        ('start: BODY "."\nBODY: /[0-9]+(\\.[0-9]+)?/', 2, "1.5.", "1."),
    ],
)
def test_a_terminal_that_cuts_off_some_texts_is_noted(text, line, admitted, swallowed):
    grammar = compile_grammar({"grammar": text})
    assert noted(grammar) == [("narrowed", "BODY", f"line {line}")]
    assert grammar.admits(admitted)
    assert not grammar.admits(swallowed)


@pytest.mark.parametrize(
    ("text", "admitted"),
    [
        ('start: "<note>" BODY "</note>"\nBODY: /[^<]+/', "<note>a</note>"),
        ('start: "<note>" body\nbody[suffix="</note>"]: /.+/', "<note>a</note>"),
        ('start: body "!"\nbody[lazy]: /.+;/', "a;!"),
        ("start: CNAME CNAME\n%import common (CNAME, WS)\n%ignore WS", "a b"),
        ('start: W sp "," sp "x" -> pair // or\n  | "1"\n?sp: " "?\nW: /[a-z]+/', "a ,x"),
        ('start: "%json {" /A.3: %json/ // %json', "%json {Ax3: %json"),
        ('start: p::0x0\np::_: "" %if is_ones([0:1])\n | "a" p::set_bit(0) %if bit_clear(0)', "a"),
    ],
)
def test_a_sound_grammar_gets_no_note(text, admitted):
    grammar = compile_grammar({"grammar": text})
    assert grammar.notes == []
    assert grammar.admits(admitted)


def test_priorities_are_left_out_and_noted():
    grammar = compile_grammar({"grammar": 'start: side\nside.-1: SIDE\nSIDE.3: "LEFT"i'})
    assert noted(grammar) == [("annotation", "side", "line 2"), ("annotation", "SIDE", "line 3")]
    assert grammar.admits("Left")
    assert not grammar.admits("right")


def test_a_schema_that_is_the_whole_grammar_has_the_guard():
    grammar = compile_grammar({"grammar": f"// a list\nstart: %json {json.dumps(UNIQUE)}\n"})
    assert grammar.admits("[1,2]")
    assert not grammar.admits("[1,1]")


def test_a_schema_inside_a_grammar_is_read_by_the_schema_layer():
    first = json.dumps({"type": "string", "pattern": "^(?!a)[a-c]$"})
    second = json.dumps({"type": "array", "items": {"const": 1}, "x-guidance": {"whitespace_flexible": False}})
    grammar = compile_grammar({"grammar": f'start: T0 (%json {first} | %json {second}) ";"\nT0: "="\n%ignore "_"'})
    assert grammar.admits('="b";')
    assert grammar.admits("=[1,1];")
    for text in ('="a";', "=[1, 1];", "=[1,_1];"):
        assert not grammar.admits(text)


def test_a_keyword_that_is_dropped_from_an_inner_schema_is_noted():
    grammar = compile_grammar({"grammar": f'start: "x" %json {json.dumps(UNIQUE)}', "strict": False})
    assert noted(grammar) == [("dropped", "uniqueItems", "#")]
