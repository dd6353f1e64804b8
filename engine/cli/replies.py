"""What `generate` and `chat` share: some flags, loading the model, and the check of a finished reply."""

import argparse
import gc
import importlib
import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.engine.cli.flags import read_options
from surefoot.engine.config import EngineConfig
from surefoot.engine.outputs import RequestOutput
from surefoot.engine.startup.gc_pause import collector_paused
from surefoot.errors import GenerationError, OptionError
from surefoot.sampling.params import SamplingParams
from surefoot.structured.grammar import compile_grammar
from surefoot.structured.json_schema.sources import schema_text

if TYPE_CHECKING:
    from surefoot.engine.core.engine import Engine

logger = logging.getLogger("surefoot")


def add_reply_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="A system message, in place of the chat template's own.")
    parser.add_argument("--schema", type=Path, metavar="FILE", help="A JSON Schema that the reply must fit.")


def read_reply_options(args: argparse.Namespace) -> tuple[EngineConfig, SamplingParams]:
    """The engine and sampling options, with --schema as the constraint."""
    config, params = read_options(args)
    if args.schema:
        constraint = params.structured_outputs or {}
        if "json" in constraint:
            raise OptionError("--schema and structured_outputs both give a schema; keep one")
        params.structured_outputs = {**constraint, "json": schema_text(args.schema)}
    return config, params


def system_messages(args: argparse.Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def load_engine(model: str, config: EngineConfig, params: SamplingParams) -> "Engine":
    """Loads the model. A broken constraint is reported first, without waiting for that."""
    with ThreadPoolExecutor(1) as pool:  # the check waits for another process, so the slow imports run meanwhile
        checked = pool.submit(_check_constraint, params, config)
        with collector_paused():
            importlib.import_module("torch")
        checked.result()
    with collector_paused():
        # Imported late, so that a mistake in the flags is reported without waiting for torch.
        from surefoot.engine.startup.build import start_engine

        engine = start_engine(model, config)
        gc.freeze()  # which also spares the collections at exit
    return engine


def report_fields(result: RequestOutput) -> None:
    """Prints the reply's fields to stderr as JSON, if they were asked for."""
    for output in result.outputs:
        if output.fields is not None:
            print(json.dumps({pointer: vars(report) for pointer, report in output.fields.items()}), file=sys.stderr)


def report_cut_short(result: RequestOutput, params: SamplingParams) -> None:
    """Warns of a constrained reply that was closed early and so is valid. Raises for one that is unfinished."""
    constraint = params.structured_outputs or {}
    for output in result.outputs:
        if not output.cut_short:
            continue
        if not (constraint.get("on_length") == "close" and output.finish_reason == "length"):
            raise GenerationError("the reply was cut short inside its constraint; raise --max-tokens, or drop --stop")
        or_loop = ", or to end a loop" if constraint.get("detect_loops") else ""
        logger.warning("the reply is valid, but was closed early to fit --max-tokens%s", or_loop)


def _check_constraint(params: SamplingParams, config: EngineConfig) -> None:
    if params.structured_outputs is None:
        return
    grammar = compile_grammar(params.structured_outputs, max_compile_seconds=config.max_compile_seconds)
    for note in grammar.notes:
        if note.kind == "dropped":
            logger.warning("%s", note)
