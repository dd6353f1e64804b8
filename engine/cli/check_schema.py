"""`surefoot check-schema`: how a schema would be enforced, and whether given instances could be generated."""

import argparse
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surefoot.engine.cli.flags import json_flag
from surefoot.errors import GenerationError, OptionError, one_line
from surefoot.files import read_document
from surefoot.structured.constraint import MAX_COMPILE_SECONDS
from surefoot.structured.grammar import Grammar, compile_grammar
from surefoot.structured.refusals import explain_refusal

logger = logging.getLogger("surefoot")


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

    def compile_with(more_options: Mapping[str, Any]) -> Grammar:
        constraint = {**options, **more_options, "json": args.schema}
        return compile_grammar(constraint, tokenizer, max_compile_seconds=args.max_compile_seconds)

    grammar = compile_with({})
    print(f"backend: {grammar.backend}")
    for note in grammar.notes:
        print(one_line(str(note)))

    num_refused = 0
    for path, text in zip(args.instances, map(_compact_json, instances), strict=True):
        is_admitted = grammar.admits(text)
        print(f"{path}: {'admitted' if is_admitted else 'not admitted'}", flush=True)
        if not is_admitted:
            num_refused += 1
            logger.warning("%s: %s", path, explain_refusal(text, grammar, compile_with))
    if num_refused:
        raise GenerationError(f"{num_refused} of {len(instances)} instances cannot be generated; see the reasons above")


def _compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def _load_tokenizer(model: str) -> Any:
    from surefoot.engine.models.weights.opening import open_tokenizer  # takes seconds, so only when asked for

    return open_tokenizer(model)
