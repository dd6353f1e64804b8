"""The input of `surefoot extract`, however it was saved."""

import csv
import gzip
import io
import json

import pytest

from surefoot import OptionError
from surefoot.engine.extract.documents import Columns, Documents
from surefoot.engine.jobs.input_file import open_input

ROWS = [("01", 'She said "hi", twice; then\tleft'), ("2", "two\nlines é猫\u2028😀"), ("2", "long " * 40_000)]
OBJECTS = [{"id": row_id, "text": text} for row_id, text in ROWS]


def table(rows=ROWS, header=("id", "text"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def lines(**options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in OBJECTS)


@pytest.fixture
def read(tmp_path):
    def rows_of(name, content=None, encoding=None, **columns):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with open_input(str(tmp_path / name), encoding) as source:
            return list(Documents(source, Columns(**columns)))

    return rows_of


FORMS = {
    "plain.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.txt": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, header=("ID", " Text ")),
    "titled.csv": "sep=,\nMy export\n\n" + table([ROWS[0], (), ("", ""), *ROWS[1:]]) + "\n\n",
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "plain.jsonl": lines(),
    "blanks.jsonl": "\n" + lines().replace("}\n", "}\n\n").rstrip(),
    "pasted.jsonl": f"```json\n// from a chat\n{lines()}```\n",
    "pasted.csv": f"```csv\n{table()}```\n",
    "no-suffix": lines(),
    "pretty.jsonl": lines(indent=2),
    "array.json": json.dumps(OBJECTS),
}
SAVERS = {
    "utf-8": str.encode,
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(read, name, saver):
    rows = read(name, SAVERS[saver](FORMS[name]))
    assert [(row.id, row.content, row.problem) for row in rows] == [(*row, None) for row in ROWS]


def test_files_without_quoting(read):
    assert [(row.id, row.content) for row in read("one.csv", 'text\na, b\n"c" d\n')] == [(1, "a, b"), (2, '"c" d')]
    assert [(row.id, row.content) for row in read("raw.tsv", 'id\ttext\nx\t"c" d\n')] == [("x", '"c" d')]


@pytest.mark.parametrize(
    ("name", "bad_line", "problem"),
    [
        ("a.csv", b"b,one, two", "3 cells and the header has 2"),
        ("a.csv", b'b,"say "hi" now"', "quotes do not pair up"),
        ("a.csv", b"b", "has no 'text'"),
        ("a.csv", b"b,caf\xe9", "--encoding"),
        ("a.jsonl", b'{"id": "b", "text": "caf\xe9"}', "--encoding"),
        ("a.jsonl", b'{"id": "b", "text": 5}', "not a string"),
        ("a.jsonl", b'{"id": "b", "text": "torn', "not valid JSON"),
        ("a.jsonl", b"[1]", "not a JSON object"),
    ],
)
def test_a_bad_row_has_a_problem_of_its_own(read, name, bad_line, problem):
    before, good = (b"id,text\n", b"a,fine\n") if name == "a.csv" else (b"\n", b'{"id": "a", "text": "fine"}\n')
    first, bad, last = read(name, before + good + bad_line + b"\n" + good)
    assert (first.problem, last.problem, last.content) == (None, None, "fine")
    assert bad.problem.startswith("line 3: ")
    assert problem in bad.problem


@pytest.mark.parametrize(
    ("name", "content", "columns", "cause"),
    [
        ("a.csv", "id,body\n1,a\n", {}, "no column 'text'.*id,body.*--text-column"),
        ("a.jsonl", '{"body": "a"}\n', {}, "no column or key 'text'.*body.*--text-column"),
        ("a.csv", "text\na\n", {"id": "key"}, "no column or key 'key'"),
        ("a.csv", "text,text\na,b\n", {}, "two columns"),
        ("a.csv", "id,type,body\n1,text,a\n2,text,b\n", {}, "no column 'text'"),
        ("a.csv", 'id,text\n1,"open\n2,b\n3,c\n', {}, "quote that opens in the row at line 2"),
        ("a.json", '[\n{"text": "a"},\n{"text": }]', {}, "starts at line 3"),
        ("a.json", '[{"text": "a"},', {}, "not valid JSON"),
        ("a.jsonl", '["1", "a"]\n["2", "b"]\n', {}, "line 2: more follows the array"),
        ("a.xlsx", b"PK\x03\x04rest", {}, "workbook"),
        ("a.csv.gz", gzip.compress(table().encode())[:-20], {}, "damaged gzip"),
        ("missing.csv", None, {}, "No such file"),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_trusted_is_refused(read, name, content, columns, cause):
    with pytest.raises(OptionError, match=cause):
        read(name, content, **columns)


def test_other_columns_and_encodings(read):
    content = 'key;body;gold\nk;café;"{""a"": 1}"\n'.encode("cp1252")
    [row] = read("a.csv", content, "cp1252", text="body", id="key", expected="gold")
    assert (row.id, row.content, row.expected) == ("k", "café", {"a": 1})


def test_a_missing_id_cannot_be_taken_for_another_row(read):
    rows = read("a.jsonl", '"a"\n{"id": 1, "text": "b"}\n{"id": NaN, "text": "c"}\n')
    assert [row.id for row in rows] == [None, 1, None]


def test_a_folder(read, tmp_path):
    (tmp_path / "texts/sub").mkdir(parents=True)
    files = {"b.txt": "é\r\n".encode("utf-16"), "sub/a.md": b"a", ".DS_Store": b"x", "c.png": b"\x89PNG\0"}
    for name, content in files.items():
        (tmp_path / "texts" / name).write_bytes(content)
    text, image, nested = read("texts")
    assert [(text.id, text.content), (nested.id, nested.content)] == [("b.txt", "é\n"), ("sub/a.md", "a")]
    assert "not a text file" in image.problem
