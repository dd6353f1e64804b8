"""GBNF means what it means in llama.cpp, and what xgrammar adds to it still works."""

import os
import re
from pathlib import Path

import pytest

from surefoot import GrammarError, SamplingParams, compile_grammar
from surefoot.structured.backends.interface import Ebnf
from surefoot.structured.gbnf.translate import translate_gbnf
from surefoot.structured.rule_analysis import nodes_of
from tests.helpers import tiny

# Each is a grammar, a text that it admits, and a similar text that it rejects.
LLAMA_CPP_CASES = [
    (r"root ::= [\x30-\x39a-f]{5}", "09afe", "Hello"),
    (r'root ::= "\x41BC\u00e9e\U0001F408"', "ABCée🐈", "\u41bcée🐈"),
    (r'root ::= "a\x00b"', "a\0b", "a"),
    ('root ::= "a" gap "b"\ngap ::= | " "', "ab", "a  b"),
    ('root ::= ("a" | ) ("b" || "c") ()', "c", "bc"),
    ("root ::= ", "", " "),
    ('root ::= .* "END"', "a\nEND猫END", "ENDa"),
    ('root ::= a.a.*\na ::= "a"', "a-a--", "aa"),
    ('root ::= true 1st - Token ("x")\ntrue ::= "t"\n1st ::= "1"\n- ::= "-"\nToken ::= "T"', "t1-Tx", "t1-T"),
    ('root ::= start START\nstart ::= "a" | "(" root ")"\nSTART ::= "b"', "(ab)b", "(ab)a"),
    ('root ::= "a"{2}{ 2 , 3 } "b"+?', "aaaaaa", "aaaaa"),
    ('root ::= "a\nb" [#\n] # "c"\r\n', "a\nb#", "a\nb#c"),
    (r"root ::= [a-c-e] [+-] [\]\[] [a^] [a\-c]", "--[^-", "d+[^b"),
    (r'root ::= [^a-c\n] [] "<[1]>"', "é<[1]>", "\n<[1]>"),
    ('root ::= "a"\nroot ::= "b"', "b", "a"),
    ('root ::= [a-z]+ "b" | "(" root ")" [a-z]* "b"', "(abb)bb", "(aba)b"),
    ('root ::= ("(" root ")" | "a") e\ne ::= e{0,2}', "(a)", "()"),
    ('root ::= "a"\nunused ::= <think>', "a", "b"),
    ("root ::= !<[97]>{2,200}", "xy", "x"),
    ('root ::= "n=" <[39]>', "n='", "n=a"),
    ('root ::= !<[97]>+ <[97]> "b"', "xyab", "aab"),
]
XGRAMMAR_CASES = [
    ('root ::= a.b\n  _c\n  | "z"\na.b ::= "x"\n_c\n::= "y"', "xy", "x"),
    (r'root ::= "\/\'\f\x9" [\^\.]{2,-1}', "/'\f\t^.^", "/'\f\t^"),
    (r'root ::= "\ud83d\udc08" [^]', "🐈\n", "🐈"),
    ('root ::= a "b"\na ::= "x" (="b")', "xb", "x"),
    ('root ::= Regex("a+") Token(98, 99) ExcludeToken(100)', "aace", "aacd"),
    ('root ::= Substring("a", "b", "c")', "bc", "ac"),
    ('root ::= TagDispatch(("<", n), loop_after_dispatch=false, excludes=("z",))\nn ::= [0-9]', "a<1", "a<b"),
    ('root ::= a "!"\na[lazy] ::= [a-z]* "x"', "ax!", "axx!"),
]


@pytest.mark.parametrize(("text", "admitted", "rejected"), LLAMA_CPP_CASES + XGRAMMAR_CASES)
def test_the_grammar_admits_one_text_and_rejects_the_other(text, admitted, rejected):
    grammar = compile_grammar({"grammar": text})
    assert grammar.admits(admitted)
    assert not grammar.admits(rejected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root ::= "a"\0 "b"', "raw NUL character on line 1"),
        ('root ::= "a"\nb ::= "c', "line 2, column 7 ('\"' is never closed)"),
        ('root ::= ("a"', "unexpected end"),
        ("root ::= *", "unexpected '*'"),
        (r"root ::= [\d]", "a backslash before 'd'"),
        (r'root ::= "\u12"', "needs 4 hex digits"),
        (r'root ::= "\UFFFFFFFF"', "not a Unicode character"),
        ("root ::= [z-a]", "runs backwards"),
        ('root ::= "a"{3,2}', "minimum is above its maximum"),
        ('root ::= "a"{' + "9" * 5000 + "}", "not a whole number"),
        ("root ::= item", "uses 'item' on line 1"),
        ('start ::= "a"', "no rule named 'root'"),
        ('root ::= "(" list\nlist ::= "a" "," list', "no text completes 'list', 'root'"),
        ("root ::= <[256]>", "no token with the id 256"),
        ("root ::= <think>", "no token '<think>'"),
        pytest.param("root ::= " + "(" * 5000, "nested more than", id="deep groups"),
        pytest.param('root ::= "a"' + "{1,2}" * 6000, "nested too deeply", id="deep repeats"),
    ],
)
def test_a_faulty_grammar_is_refused(text, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        compile_grammar({"grammar": text})


@pytest.mark.parametrize("backend", ["guidance", "xgrammar"])
def test_a_branch_that_cannot_finish_is_left_out_and_noted(backend):
    grammar = compile_grammar({"grammar": 'root ::= "a" | "b" loop\nloop ::= "c" loop', "backend": backend})
    assert [(note.kind, note.keyword, note.pointer) for note in grammar.notes] == [("narrowed", "loop", "line 2")]
    assert not grammar._compiled.grammar_matcher().consume_bytes(b"b")


def test_a_token_is_not_the_same_as_its_text(tokenizer):
    [the] = tokenizer.encode("the")
    whole = compile_grammar({"grammar": f"root ::= <[{the}]>"}, tokenizer)
    assert whole.admits("the")
    assert not whole._compiled.grammar_matcher().consume_token(tokenizer.encode("t")[0])
    assert compile_grammar({"grammar": f'root ::= <[{tokenizer.encode("t")[0]}]> "he"'}, tokenizer).admits("the")


@pytest.mark.parametrize("text", ['root ::= <s> "a" !<s> <s> </s>', 'root ::= <[0]> "a" !<[0]> <[0]> <[1]>'])
def test_a_reply_has_the_special_tokens_that_the_grammar_names(speculating, tokenizer, text):
    params = SamplingParams(n=4, seed=1, logit_bias={0: 20}, structured_outputs={"grammar": text})
    [result] = speculating.generate("hi", params)
    for output in result.outputs:
        first, letter, other, *last = output.token_ids
        assert [first, letter, *last] == [0, *tokenizer.encode("a"), 0, tiny.EOS]
        assert other not in (0, tiny.EOS)
        assert output.finish_reason == "stop"


@pytest.mark.parametrize(
    "text",
    [
        'root ::= (word " "?)+ "."\nword ::= [a-zA-Z]+',
        "root ::= e\ne ::= e e | [a-z ]",
        'root ::= root "+" root | "-" root | root "!" | n\nn ::= [0-9] n?',
    ],
)
def test_an_ambiguous_regular_grammar_runs_as_one_automaton(text):
    assert compile_grammar({"grammar": text}).backend == "guidance"


def count_readings(grammar: Ebnf, length):
    """The number of ways in which the rules derive so many letters `a`. A repeat's items must not be empty."""

    def count(node, size):
        match node.kind:
            case "rule_ref":
                return count(grammar.rules[node.args[0]], size)
            case "union":
                return sum(count(part, size) for part in node.parts)
            case "concat":
                return count_sequence(node.parts, size)
            case "repeat":
                return count_repeat(*node.args, size)
        return int(node.matches("a" * size))

    def count_sequence(parts, size):
        if not parts:
            return int(size == 0)
        heads = ((count(parts[0], head), size - head) for head in range(size + 1))
        return sum(ways * count_sequence(parts[1:], rest) for ways, rest in heads if ways)

    def count_repeat(part, low, high, size):
        if size == 0 or high == 0:
            return int(size == 0 and low <= 0)
        heads = range(1, size + 1)
        return sum(count(part, head) * count_repeat(part, low - 1, high and high - 1, size - head) for head in heads)

    return count(grammar.rules["root"], length)


@pytest.mark.parametrize(
    "text",
    [
        'root ::= (word " "?)+ | "(" root ")"\nword ::= [a-z]+',
        'root ::= (word | "(" root ")")+\nword ::= [a-z]+',
        'root ::= root root | "(" root ")" | [a-z]',
    ],
)
def test_a_recursive_grammar_is_left_with_one_reading_of_a_word(text):
    grammar = translate_gbnf(text, [])
    assert grammar.regex is None
    assert count_readings(grammar, 6) == 1


def test_rules_that_double_are_not_written_out():
    doubling = "".join(f'r{level} ::= r{level + 1} "," r{level + 1} | "a"\n' for level in range(60))
    text = f'root ::= r0\n{doubling}r60 ::= "b"'
    grammar = translate_gbnf(text, [])
    assert grammar.regex is None
    assert len(list(nodes_of(grammar.rules.values()))) < 300
    assert compile_grammar({"grammar": text}).admits("a,a,a")


def test_a_long_chain_of_rules_needs_no_recursion():
    chain = "".join(f'r{level} ::= "a" r{level + 1} | "b"\n' for level in range(2000))
    assert len(translate_gbnf(f'root ::= r0\n{chain}r2000 ::= "c"', []).rules) == 2002


LLAMA_CPP_SAMPLES = {
    "arithmetic": "a+(1*b)=2\n",
    "c": "int f(){return 1;}",
    "chess": "1. e4 e5\n2. Nf3 Nc6\n",
    "english": "Hello, world!",
    "japanese": "こんにちは 世界",
    "json": '{"a": [1, -2.5e3, "é\\n"],\n "b": {}}',
    "json_arr": '[\n{"a": true},\n2]',
    "list": "- one\n- two\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "guidance", "xgrammar"])
def test_every_grammar_of_llama_cpp_compiles(backend):
    folder = os.environ.get("SUREFOOT_LLAMA_CPP_GRAMMARS")
    if not folder:
        pytest.skip("set SUREFOOT_LLAMA_CPP_GRAMMARS to llama.cpp's grammars folder")
    grammars = {
        path.stem: compile_grammar({"grammar": path.read_text(), "backend": backend})
        for path in Path(folder).glob("*.gbnf")
    }
    for name, sample in LLAMA_CPP_SAMPLES.items():
        assert grammars[name].admits(sample), name
        assert not grammars[name].admits("\x01" + sample), name


def test_a_string_is_one_automaton_up_to_its_closing_quote():
    grammar = translate_gbnf(r'''root ::= "'" ([^'\\] | "\\" .)* "'" | "[" root "]"''', [])
    assert not any(node.kind == "repeat" for node in nodes_of(grammar.rules.values()))
