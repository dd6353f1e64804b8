"""`surefoot check-schema`: how a schema would be enforced, and whether given instances could be generated."""

import argparse
import json
from pathlib import Path
from typing import Any

from surefoot.engine.cli.flags import json_flag
from surefoot.errors import GenerationError, OptionError, one_line
from surefoot.files import read_document
from surefoot.structured.constraint import MAX_COMPILE_SECONDS
from surefoot.structured.grammar import compile_grammar


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("schema", type=Path, metavar="FILE", help="A JSON Schema, in JSON or YAML.")
    parser.add_argument("instances", type=Path, nargs="*", metavar="INSTANCE", help="Files of one value each, to try.")
    parser.add_argument("--model", help="Use this model's tokenizer. By default each byte is a token.")
    parser.add_argument("--structured-outputs", metavar="JSON", default="{}", help='Options, like {"strict": false}.')
    parser.add_argument("--max-compile-seconds", type=float, default=MAX_COMPILE_SECONDS, metavar="VALUE")


def run(args: argparse.Namespace) -> None:
    options = json_flag("structured_outputs", args.structured_outputs)
    if not isinstance(options, dict) or "json" in options:
        raise OptionError('--structured-outputs takes the options alone; give a JSON object like {"strict": false}')
    instances = [read_document(path, "instance") for path in args.instances]
    tokenizer = _load_tokenizer(args.model) if args.model else None
    grammar = compile_grammar({**options, "json": args.schema}, tokenizer, max_compile_seconds=args.max_compile_seconds)
    print(f"backend: {grammar.backend}")
    for note in grammar.notes:
        print(one_line(str(note)))

    admitted = [grammar.admits(_compact_json(instance)) for instance in instances]
    for path, is_admitted in zip(args.instances, admitted, strict=True):
        print(f"{path}: {'admitted' if is_admitted else 'not admitted'}")
    if not all(admitted):
        raise GenerationError(
            f"{admitted.count(False)} of {len(admitted)} instances cannot be generated; if one is valid, see what was "
            "narrowed, and whether its keys are in the schema's order"
        )


def _compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def _load_tokenizer(model: str) -> Any:
    from surefoot.engine.models.weights.opening import open_tokenizer  # takes seconds, so only when asked for

    return open_tokenizer(model)
