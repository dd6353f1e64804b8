"""The entry point: picks the subcommand, and turns errors into one line and an exit status."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from surefoot.engine.cli.flags import Parser
from surefoot.errors import GenerationError, SurefootError, one_line
from surefoot.packages import package_version

_EXIT_FAILED = 1
_EXIT_REFUSED = 2
_EXIT_INTERRUPTED = 130  # as a shell reports SIGINT
_EXIT_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


class _Command(NamedTuple):
    module: str  # has `configure(parser)` and `run(args)`
    summary: str


_COMMANDS = {
    "generate": _Command("surefoot.engine.cli.generate", "Stream one reply."),
    "extract": _Command("surefoot.engine.cli.extract", "Extract a value from each text of a file or a folder."),
    "run-batch": _Command("surefoot.engine.cli.run_batch", "Answer a file of requests in OpenAI's batch format."),
    "chat": _Command("surefoot.engine.cli.chat", "Chat with a model in the terminal."),
    "serve": _Command("surefoot.engine.cli.serve", "Serve a model over OpenAI's API, with a playground at /."),
    "check-schema": _Command(
        "surefoot.engine.cli.check_schema", "Show how a schema is enforced, and try instances against it."
    ),
    "bench": _Command("surefoot.bench.command", "Compare speculative configs on a workload, or measure a server."),
    "train-head": _Command("surefoot.engine.cli.train_head", "Train an EAGLE-3 or DSpark head for a model."),
    "selfcheck": _Command(
        "surefoot.engine.cli.selfcheck", "Check that the kernels and the engine work on this machine."
    ),
}


class _CommandParser(Parser):
    """A subcommand's parser. It imports the command's module, and adds its flags, only if the command is chosen."""

    def __init__(self, module: str, **settings: Any) -> None:
        super().__init__(**settings)
        self._module = module

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        command = importlib.import_module(self._module)
        command.configure(self)
        self.set_defaults(run=command.run)
        return super().parse_known_args(args, namespace)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 0 on success, 1 if generation failed, 2 if input was refused."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale
    logger = logging.getLogger("surefoot")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("surefoot: %(message)s"))
    logger.addHandler(handler)
    try:
        args = _make_parser().parse_args(argv)
        args.run(args)
    except (SurefootError, MemoryError) as error:
        print(f"surefoot: error: {one_line(error, limit=2000)}", file=sys.stderr)
        return _EXIT_FAILED if isinstance(error, GenerationError | MemoryError) else _EXIT_REFUSED
    except ModuleNotFoundError as error:
        print(f"surefoot: error: {error}; install the dependencies with `pip install .` in the clone", file=sys.stderr)
        return _EXIT_REFUSED
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:  # the reader has left, as `head` does; keep Python's last flush from complaining
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    finally:
        logger.removeHandler(handler)
    return 0


def _make_parser() -> Parser:
    """A parser for one command line; it cannot be used twice."""
    parser = Parser(prog="surefoot", description="Speculative decoding and structured output.")
    parser.add_argument("--version", action="version", version=f"surefoot {package_version('surefoot')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)
    for name, command in _COMMANDS.items():
        subparsers.add_parser(name, module=command.module, help=command.summary, description=command.summary)
    return parser
