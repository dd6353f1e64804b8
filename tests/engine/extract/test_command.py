"""`surefoot extract`: on a model, on a server, and stopped and resumed against a server that echoes each text."""

import json
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from surefoot import LLM
from surefoot.engine.cli.main import main
from surefoot.engine.jobs.identity import model_identity

SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["age"],
}
ROWS = [{"id": number % 5 or None, "text": f"cat {number}\u2028é"} for number in range(12)]
ECHOED = [(row["id"], row["text"]) for row in ROWS]


class Echo(BaseHTTPRequestHandler):
    """Answers with the text. The server's `trouble` maps a text to the statuses that it gets first, or to an event."""

    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        self.server.requests.append((text, self.headers["Authorization"]))
        trouble = self.server.trouble.get(text, [])
        if isinstance(trouble, threading.Event):
            trouble.wait(60)
            return
        status = trouble.pop(0) if trouble else 200
        if status is None:  # hang up
            return
        fields = {"": {"confidence": 0.5, "overridden": False, "span": [0, 3], "doubtful": False}}
        choice = {"finish_reason": "stop", "message": {"content": json.dumps(text)}, "fields": fields}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "error": {"message": "no"}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def echo():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.requests = []
        server.trouble = {}
        server.command = ["extract", "echo", "--url", f"http://127.0.0.1:{server.server_port}", *FILES]
        server.command += ["--concurrency", "4"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


FILES = ["--schema", json.dumps(SCHEMA), "--input", "in.jsonl", "--output", "out.jsonl"]
OUTPUT = Path("out.jsonl")


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input(ROWS)


def write_input(rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def results():
    return [json.loads(line) for line in OUTPUT.read_text(encoding="utf-8").splitlines()]


def values():
    return [(row["id"], row["value"]) for row in results()]


def test_a_model_and_a_server_give_what_the_library_gives(long_target, server, capfd):
    texts = [*(row["text"] for row in ROWS[:4]), "cat " * 9000]
    with LLM(long_target) as llm:
        wanted = list(llm.extract(texts, SCHEMA, instructions="How old?", in_order=True))
    write_input([{"text": text, "expected": wanted[0].value} for text in texts])
    common = [*FILES, "--instructions", "How old?", "--overwrite"]

    assert main(["extract", long_target, *common]) == 0
    local = results()
    assert [list(row) for row in local] == [["id", "value", "fields", "error"]] * 5
    assert values() == [(result.index + 1, result.value) for result in wanted]
    assert local[0]["fields"]["/age"]["confidence"] == wanted[0].fields["/age"].confidence
    assert "max_model_len" in local[4]["error"]
    out, err = capfd.readouterr()
    assert "5 rows: 4 succeeded, 1 failed" in err
    num_right = [result.value for result in wanted].count(wanted[0].value)
    assert ["/age", "5", f"{num_right / 5:.3f}"] in [line.split()[:3] for line in out.splitlines()]

    assert main(["extract", "tiny", "--url", server.url, *common]) == 0
    assert results() == local
    assert main(["extract", "another", "--url", server.url, *common]) == 2
    assert "not served here" in capfd.readouterr().err
    assert results() == []


def test_a_quote_is_checked_with_no_text_and_keeps_its_span(echo):
    assert main([*echo.command, "--schema", '{"type": "string", "x-quote": true, "minLength": 5}']) == 0
    assert results()[0]["fields"] == {"": {"confidence": 0.5, "overridden": False, "span": [0, 3], "doubtful": False}}


def test_a_python_type_validates_each_value(echo):
    Path("shouting.py").write_text(
        "import pydantic, typing\nLoud = typing.Annotated[str, pydantic.AfterValidator(str.upper)]"
    )
    for name in ("shouting:Loud", "./shouting.py:Loud"):
        assert main([*echo.command, "--schema", name, "--overwrite"]) == 0
        assert values() == [(row_id, text.upper()) for row_id, text in ECHOED]
    assert main([*echo.command, "--schema", "shouting:Quiet"]) == 2


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_job_that_is_stopped_resumes(echo, capfd, stop, status):
    held = echo.trouble[ROWS[7]["text"]] = threading.Event()
    with subprocess.Popen([sys.executable, "-m", "surefoot", *echo.command]) as process:
        try:
            while process.poll() is None and (len(echo.requests) < 12 or OUTPUT.read_bytes().count(b"\n") < 7):
                time.sleep(0.02)
            assert main([*echo.command, "--overwrite"]) == 2
            assert "another job is writing" in capfd.readouterr().err
        finally:
            process.send_signal(stop)
    held.set()
    assert process.returncode == status
    assert "Traceback" not in capfd.readouterr().err
    echo.trouble.clear()
    echo.requests.clear()
    assert main(echo.command) == 0
    assert values() == ECHOED
    assert sorted(text for text, _ in echo.requests) == sorted(row["text"] for row in ROWS[7:])


def test_an_output_that_is_torn_anywhere_is_completed(echo):
    assert main(echo.command) == 0
    whole = OUTPUT.read_bytes()
    for length in (0, 5, whole.rindex("é".encode()) + 1, len(whole) - 1, len(whole)):
        OUTPUT.write_bytes(whole[:length])
        assert main(echo.command) == 0
        assert OUTPUT.read_bytes() == whole


def test_another_job_is_refused_and_changes_nothing(echo, capfd):
    def refusal(command):
        before = OUTPUT.read_bytes()
        assert main(command) == 2
        assert OUTPUT.read_bytes() == before
        return capfd.readouterr().err

    assert main(echo.command) == 0
    OUTPUT.write_bytes(OUTPUT.read_bytes()[:-9])
    assert "different model" in refusal(["extract", "other", *echo.command[2:]])
    assert "different schema" in refusal([*echo.command, "--schema", '{"type": "string"}'])
    assert "different instructions" in refusal([*echo.command, "--instructions", "Look."])
    assert "different min_confidence" in refusal([*echo.command, "--min-confidence", "0.5"])
    assert "different seed" in refusal([*echo.command, "--seed", "1"])
    assert "is the input" in refusal([*echo.command, "--input", "out.jsonl", "--overwrite"])
    write_input([*ROWS[:-1], {**ROWS[-1], "text": "dog"}])
    assert "different input" in refusal(echo.command)
    write_input(ROWS)
    OUTPUT.write_bytes(OUTPUT.read_bytes().partition(b"\n")[2])
    assert "line 1 of 'out.jsonl' is not what this job wrote" in refusal(echo.command)
    Path("out.jsonl.job").write_text('{"version": 2}')
    assert "has version 2" in refusal(echo.command)
    Path("out.jsonl.job").unlink()
    assert "--overwrite" in refusal(echo.command)


def test_a_model_may_move_but_not_change(tmp_path):
    for name, weights in (("a", b"12"), ("moved", b"12"), ("trained", b"13")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(weights)
    assert model_identity("a") == model_identity("moved") != model_identity("trained")


def test_a_busy_server_is_waited_for_and_a_dead_one_stops_the_job(echo, capfd):
    echo.trouble = {
        ROWS[1]["text"]: [429],
        ROWS[2]["text"]: [503],
        ROWS[3]["text"]: [422],
        ROWS[9]["text"]: [None] * 99,
    }
    assert main([*echo.command, "--retry-seconds", "0.5", "--api-key", "secret"]) == 1
    assert "is not answering" in capfd.readouterr().err
    assert [row["error"] for row in results()] == [None, None, None, "no", *[None] * 5]
    assert {key for _, key in echo.requests} == {"Bearer secret"}
    assert "secret" not in Path("out.jsonl.job").read_text()
    echo.trouble.clear()
    assert main(echo.command) == 0
    assert values() == [*ECHOED[:3], (3, None), *ECHOED[4:]]


def test_the_output_is_not_read_as_a_text_of_its_folder(echo):
    Path("in.jsonl").rename("note.txt")
    for _ in range(2):
        assert main([*echo.command, "--input", "."]) == 0
        assert [row["id"] for row in results()] == ["note.txt"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--url", "localhost:8000"], "base URL"),
        (["--url", "http://127.0.0.1:1", "--dtype", "float32"], "where the server starts"),
        (["--concurrency", "2"], "give --url"),
        (["--schema", '{"type": "cat"}'], "cat"),
        (["--schema", "missing.json"], "cannot read the schema file"),
        (["--encoding", "klingon"], "not an encoding"),
    ],
)
def test_a_mistake_is_reported_before_the_model_loads(capfd, flags, cause):
    assert main(["extract", "./no-model", *FILES, *flags]) == 2
    assert cause in capfd.readouterr().err
