"""The entry point: picks the subcommand, and turns errors into one line and an exit status."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from surefoot.bench import command as bench
from surefoot.engine.cli import check_schema, generate, selfcheck, serve, train_head
from surefoot.engine.cli.flags import Parser
from surefoot.errors import GenerationError, SurefootError, one_line


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success, 1 if generation failed, 2 if the input was refused."""
    parser = Parser(prog="surefoot", description="Speculative decoding and structured output.")
    parser.add_argument("--version", action="version", version=f"surefoot {version('surefoot')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate.configure(commands.add_parser("generate", help="Stream one reply.", description="Stream one reply."))
    about = "Serve a model over OpenAI's API, with a playground at /."
    serve.configure(commands.add_parser("serve", help=about, description=about))
    about = "Show how a schema is enforced, and try instances against it."
    check_schema.configure(commands.add_parser("check-schema", help=about, description=about))
    about = "Compare speculative configs on a workload, or measure a server."
    bench.configure(commands.add_parser("bench", help=about, description=about))
    about = "Train an EAGLE-3 head for a model."
    train_head.configure(commands.add_parser("train-head", help=about, description=about))
    about = "Check that the kernels and the engine work on this machine."
    selfcheck.configure(commands.add_parser("selfcheck", help=about, description=about))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("surefoot: %(message)s"))
    logging.getLogger("surefoot").addHandler(handler)
    try:
        args = parser.parse_args(argv)
        args.run(args)
    except (SurefootError, MemoryError) as error:
        print(f"surefoot: error: {one_line(error, limit=2000)}", file=sys.stderr)
        return 1 if isinstance(error, GenerationError | MemoryError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has left, as `head` does; keep Python's last flush from complaining
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        logging.getLogger("surefoot").removeHandler(handler)
    return 0
