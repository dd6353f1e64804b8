"""`surefoot chat`: a conversation in the terminal. Replies stream to stdout, and all else goes to stderr."""

import argparse
import contextlib
import importlib
import io
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from surefoot.engine.cli.conversation import Conversation
from surefoot.engine.cli.flags import add_model_argument, add_option_flags
from surefoot.engine.cli.replies import (
    add_reply_flags,
    load_engine,
    read_reply_options,
    report_cut_short,
    report_fields,
    system_messages,
)
from surefoot.errors import GenerationError, OptionError, PromptError
from surefoot.sampling.params import SamplingParams

if TYPE_CHECKING:
    from surefoot.engine.core.engine import Engine
    from surefoot.engine.core.sequence import SequenceState

_HELP = "Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves. End a line with \\ to add another."

logger = logging.getLogger("surefoot")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{_HELP} Piped input is one message a line."
    add_model_argument(parser)
    add_reply_flags(parser)
    add_option_flags(parser)


def run(args: argparse.Namespace) -> None:
    config, params = read_reply_options(args)
    if params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None:
        raise OptionError("chat shows one text a turn; for --n and logprobs use `surefoot generate --full-result`")
    is_interactive = sys.stdin.isatty()
    with contextlib.closing(load_engine(args.model, config, params)) as engine:
        conversation = Conversation(engine.processor, params, system_messages(args))
        for message in _typed_messages() if is_interactive else _piped_messages():
            command = message.strip()
            if command == "/exit":
                return
            if command == "/clear":
                conversation.clear()
            elif command:
                _take_turn(engine, conversation, message, params, is_interactive)


def _take_turn(
    engine: "Engine", conversation: Conversation, message: str, params: SamplingParams, is_interactive: bool
) -> None:
    """Answers one message. A person can try again after an error or Ctrl-C, while a script is ended."""
    try:
        with _catching_interrupt() as interrupted:
            [seq] = engine.add(conversation.prompt_for(message), params)
            _stream(engine, seq, interrupted)
        if seq.request.error is not None:
            raise seq.request.error
        if seq.output.text or not interrupted.is_set():
            conversation.add_turn(message, seq.output.text)
        if interrupted.is_set():
            if not is_interactive:
                raise KeyboardInterrupt
            return
        report_fields(seq.request)
        report_cut_short(seq.request, params)
    except (PromptError, GenerationError) as error:
        if not is_interactive:
            raise
        logger.error("error: %s", error)
        return
    if seq.output.finish_reason == "length" and not seq.output.cut_short:
        limit = "the end of the context" if len(seq.tokens) >= engine.max_model_len else "--max-tokens"
        logger.warning("the reply was cut short at %s", limit)


def _stream(engine: "Engine", seq: "SequenceState", interrupted: threading.Event) -> None:
    """Prints the reply as it comes, and any reasoning to stderr."""
    while engine.is_busy:
        if interrupted.is_set():
            engine.abort([seq])
        else:
            engine.step()
        if seq.text.reasoning is not None:
            print(seq.text.reasoning.take(), end="", file=sys.stderr, flush=True)
        print(seq.text.answer.take(), end="", flush=True)
    print(flush=True)


@contextlib.contextmanager
def _catching_interrupt() -> Iterator[threading.Event]:
    """Makes Ctrl-C set an event, so that it cannot leave the engine in the middle of a step."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


def _piped_messages() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    for line in sys.stdin:
        yield line.rstrip("\r\n")


def _typed_messages() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` line editing and a history
    print(_HELP, file=sys.stderr)
    while True:
        try:
            lines = [_read_line("> ")]
            while lines[-1].endswith("\\"):
                lines[-1] = lines[-1].removesuffix("\\")
                lines.append(_read_line(". "))
        except KeyboardInterrupt:
            print("\n(/exit or Ctrl-D leaves)", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield "\n".join(lines)


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the redirected replies
    return input()
