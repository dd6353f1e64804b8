"""`surefoot extract`: a value of one schema from each text of a file or a folder."""

import argparse
import importlib
import os
import re
import sys
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import Field

from surefoot.engine.cli.flags import (
    add_flags,
    add_model_argument,
    add_option_flags,
    build_options,
    merge_options,
    parse_options,
)
from surefoot.engine.cli.job_flags import add_file_flags
from surefoot.engine.config import EngineConfig
from surefoot.engine.extract.documents import Columns, Documents
from surefoot.engine.extract.extractor import Extractor
from surefoot.engine.extract.job import ExtractionJob
from surefoot.engine.extract.remote import RemoteModel
from surefoot.engine.jobs.input_file import open_input
from surefoot.engine.jobs.output_file import output_path, record_path
from surefoot.engine.jobs.runner import run_job
from surefoot.errors import OptionError, one_line
from surefoot.files import read_text
from surefoot.options import Options
from surefoot.structured.json_schema.sources import is_type

_DEFAULTS = {"temperature": 0}
_NOT_FOR_EXTRACTION = ("n", "logprobs", "prompt_logprobs", "logprobs_mode", "prediction")
_SERVER_OPTIONS = {"api_key", "concurrency", "retry_seconds"}
_PYTHON_NAME = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<name>[\w.]+)")


class ExtractOptions(Options):
    """The options of `surefoot extract`, beside the engine's and the sampling options."""

    instructions: str | None = None
    """What to extract, in words. They come first in the prompt, with the schema."""
    instructions_file: Path | None = None
    """A file that holds the instructions."""
    min_confidence: float | None = Field(default=None, ge=0, le=1)
    """Make a value of lower confidence null, or flag it as doubtful where the schema allows no null."""
    text_column: str | None = None
    """The column or key that holds the text. The default is text."""
    id_column: str | None = None
    """The column or key that holds the id. The default is id, or if there is none the row's number."""
    expected_column: str | None = None
    """The column or key that holds the right value as JSON, to report accuracy. The default is expected, if any."""
    precision: float = Field(default=0.9, gt=0, le=1)
    """With expected values, report the threshold that reaches this precision."""
    url: str | None = None
    """Use the server at this URL, such as http://127.0.0.1:8000/v1. MODEL is then the model's name there."""
    api_key: str | None = None
    """The server's key. The default is SUREFOOT_API_KEY, if that is set."""
    concurrency: int = Field(default=64, ge=1, le=4096)
    """Most requests to the server at once."""
    retry_seconds: float = Field(default=20, ge=0)
    """Stop the job, so that it can be resumed, once the server has been down for this long."""


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--schema", required=True, help="A JSON Schema as a file or as JSON, or a Python type as module:Class."
    )
    add_file_flags(parser, ("--input", "--output"), "CSV, JSON Lines, a folder of texts, or - for standard input.")
    add_flags(parser, "extraction options", ExtractOptions.model_fields)
    add_option_flags(parser, _DEFAULTS, without=_NOT_FOR_EXTRACTION)


def run(args: argparse.Namespace) -> None:
    given = merge_options(args, _DEFAULTS, extra_names=ExtractOptions.model_fields)
    options = ExtractOptions(**parse_options(given, ExtractOptions.model_fields))
    config, params = build_options(given)
    remote = _remote_model(args.model, options, config)
    extractor = Extractor(_read_schema(args.schema), _read_instructions(options), options.min_confidence, params, {})
    output = output_path(args.output)
    with open_input(args.input, args.encoding) as source:
        columns = Columns(options.text_column, options.id_column, options.expected_column)
        documents = Documents(source, columns, without=() if output is None else (output, record_path(output)))
        job = ExtractionJob(source, documents, extractor, args.model, config, remote)
        run_job(job, args.output, args.overwrite)
    if report := job.accuracy.report(options.precision):
        print(report, file=sys.stderr if output is None else sys.stdout)
    elif "precision" in options.model_fields_set:
        print("No row has an expected value, so there is no threshold; see --expected-column.", file=sys.stderr)


def _remote_model(model: str, options: ExtractOptions, config: EngineConfig) -> RemoteModel | None:
    if options.url is None:
        if for_server := sorted(options.model_fields_set & _SERVER_OPTIONS):
            raise OptionError(f"{for_server[0]} applies only to a server; give --url too, or remove it")
        return None
    if for_engine := sorted(config.model_fields_set):
        raise OptionError(f"{for_engine[0]} is set where the server starts, so --url cannot honour it; remove it")
    api_key = options.api_key or os.environ.get("SUREFOOT_API_KEY")
    return RemoteModel(options.url, model, api_key, options.concurrency, options.retry_seconds)


def _read_instructions(options: ExtractOptions) -> str | None:
    if options.instructions_file is None:
        return options.instructions
    if options.instructions is not None:
        raise OptionError("--instructions and --instructions-file are both given; keep one")
    return "\n".join(read_text(options.instructions_file, "instructions").strip().splitlines())


def _read_schema(argument: str) -> Any:
    """The schema in one of the forms that `schema_text` takes."""
    if argument.lstrip().startswith("{"):
        return argument
    match = _PYTHON_NAME.fullmatch(argument)
    if match is None or Path(argument).exists():
        return Path(argument)
    try:
        schema = reduce(getattr, match["name"].split("."), _import(match["module"]))
    except Exception as error:  # the user's module may raise anything
        raise OptionError(
            f"cannot load the schema {argument!r} ({type(error).__name__}: {one_line(error)}); "
            "give module:Class, from the folder that holds the module, or path/to/file.py:Class"
        ) from None
    if not is_type(schema) and not isinstance(schema, dict):
        raise OptionError(f"{argument!r} is a {type(schema).__name__}; name a type, or a dict that is a JSON Schema")
    return schema


def _import(module: str) -> Any:
    """Imports a module from the current folder or the installed packages, or a file from its own folder."""
    path = Path(module).expanduser()
    is_file = module.endswith(".py")
    folder = str(path.resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(path.stem if is_file else module)
    finally:
        sys.path.remove(folder)
