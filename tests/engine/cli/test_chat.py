"""`surefoot chat`, with piped input and as if at a terminal."""

import builtins
import io
import signal
import sys

import pytest

from surefoot import SamplingParams
from surefoot.engine.cli.main import main
from surefoot.engine.core.engine import Engine
from tests.helpers import tiny

WORD = '{"regex": "[a-z]{12}"}'


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that an engine is given."""
    seen = []
    add = Engine.add

    def recording_add(engine, prompt, params):
        seen.append(prompt.text)
        return add(engine, prompt, params)

    monkeypatch.setattr(Engine, "add", recording_add)
    return seen


@pytest.fixture
def chat(target, monkeypatch, capfd):
    """Runs the command on piped bytes, or on a list of typed lines and exceptions. Returns the status and output."""

    def command(given, *flags):
        stdin = io.TextIOWrapper(io.BytesIO(given if isinstance(given, bytes) else b""))
        monkeypatch.setattr(sys, "stdin", stdin)
        if isinstance(given, list):
            typed = iter([*given, EOFError()])

            def read_line(_prompt=""):
                if isinstance(line := next(typed), BaseException):
                    raise line
                return line

            monkeypatch.setattr(stdin, "isatty", lambda: True)
            monkeypatch.setattr(builtins, "input", read_line)
        options = ["--temperature", "0", "--speculative-config", "off", "--structured-outputs", WORD]
        return main(["chat", target, *options, *map(str, flags)]), *capfd.readouterr()

    return command


@pytest.fixture
def ctrl_c(monkeypatch):
    """Sends SIGINT inside a step, three tokens into the first reply."""
    step = Engine.step
    sent = []

    def interrupted_step(engine):
        if not sent and any(len(seq.output.token_ids) == 3 for seq in engine.scheduler.running):
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted_step)


def test_piped_lines_are_turns_of_one_chat(chat, plain):
    status, out, err = chat("\ufeffhi\r\n\ncafé\n/clear\nagain\n/exit\nunread".encode(), "--system", "Be brief.")
    params = SamplingParams(temperature=0, structured_outputs={"regex": "[a-z]{12}"})
    system = [{"role": "system", "content": "Be brief."}]
    first = tiny.reply_of(plain.chat([*system, *tiny.user("hi")], params)).text
    history = [*system, *tiny.user("hi"), {"role": "assistant", "content": first}]
    later = plain.chat([[*history, *tiny.user("café")], [*system, *tiny.user("again")]], params)
    assert (status, err) == (0, "")
    assert out.splitlines() == [first, *(result.outputs[0].text for result in later)]


def test_a_full_context_forgets_the_oldest_turns(chat, prompts):
    lines = "".join(f"turn{index}.\n" for index in range(8))
    status, out, err = chat(lines.encode(), "--system", "Be brief.", "--max-model-len", 192)
    assert (status, list(map(len, out.split()))) == (0, [12] * 8)
    assert "the context is full" in err
    assert all("Be brief." in prompt for prompt in prompts)
    assert "turn6." in prompts[-1]
    assert "turn0." not in prompts[-1]


def test_a_message_that_cannot_fit_ends_a_script_but_not_a_person(chat, prompts):
    status, _, err = chat(b"~" * 300 + b"\nhi\n", "--max-model-len", 128)
    assert (status, "shorten it" in err, prompts) == (2, True, [])
    status, _, err = chat(["first", "~" * 300, "two\\", "lines"], "--max-model-len", 256)
    assert (status, "shorten it" in err, len(prompts)) == (0, True, 2)
    assert "first" in prompts[-1]
    assert "two\nlines" in prompts[-1]


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_reply_or_clears_a_line(chat, prompts):
    status, out, _ = chat(["hi", "dropped\\", KeyboardInterrupt(), "go on"])
    stopped, whole = out.split()
    assert (status, 0 < len(stopped) < 12, len(whole)) == (0, True, 12)
    assert stopped in prompts[-1]
    assert "dropped" not in prompts[-1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_ends_a_script(chat, prompts):
    assert (chat(b"hi\nmore\n")[0], len(prompts)) == (130, 1)
