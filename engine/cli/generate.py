"""`surefoot generate`: the reply alone on stdout, and figures on stderr."""

import argparse
import dataclasses
import gc
import json
import logging
import sys
from pathlib import Path

from surefoot.engine.cli.flags import add_option_flags, read_options
from surefoot.engine.outputs import RequestOutput
from surefoot.engine.startup.gc_pause import collector_paused
from surefoot.errors import GenerationError, OptionError
from surefoot.sampling.params import SamplingParams
from surefoot.structured.grammar import compile_grammar
from surefoot.structured.json_schema.sources import schema_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face hub name or a folder.")
    parser.add_argument("prompt", metavar="PROMPT", help="The user's message, or - to read it from standard input.")
    parser.add_argument("--schema", type=Path, metavar="FILE", help="A JSON Schema that the reply must fit.")
    parser.add_argument("--raw", action="store_true", help="Continue the prompt as it stands, with no chat template.")
    parser.add_argument("--full-result", action="store_true", help="Print the whole result as JSON, not just its text.")
    add_option_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    config, params = read_options(args)
    if args.schema:
        _set_schema(params, args.schema)
    if not args.full_result and (params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None):
        raise OptionError("--n and logprobs give more than one text can show; add --full-result")
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if args.prompt == "-" else args.prompt

    if params.structured_outputs is not None:  # so that a broken schema is reported without waiting for the model
        for note in compile_grammar(params.structured_outputs, max_compile_seconds=config.max_compile_seconds).notes:
            if note.kind == "dropped":
                logging.getLogger("surefoot").warning("%s", note)

    with collector_paused():
        # Imported late, so that a mistake in the flags is reported without waiting for torch.
        from surefoot.engine.inputs.prompts import encode_chat, encode_prompt
        from surefoot.engine.startup.build import start_engine

        engine = start_engine(args.model, config)
        gc.freeze()  # which also spares the collections at exit
    encode, prompt = (encode_prompt, text) if args.raw else (encode_chat, [{"role": "user", "content": text}])
    reply = engine.add(encode(engine.tokenizer, prompt, params), params)[0]
    while engine.is_busy:
        engine.step()
        if not args.full_result:
            print(reply.text.take(), end="", flush=True)
    result = reply.request
    if result.error is None or reply.output.token_ids:
        print(json.dumps(dataclasses.asdict(result), default=str) if args.full_result else "", flush=True)
    if result.error is not None:
        raise result.error
    print(_figures(result, speculating=config.speculative_config is not None and params.speculation), file=sys.stderr)
    closes = (params.structured_outputs or {}).get("on_length") == "close"
    for output in (output for output in result.outputs if output.cut_short):
        if not (closes and output.finish_reason == "length"):
            raise GenerationError("the reply was cut short inside its constraint; raise --max-tokens, or drop --stop")
        logging.getLogger("surefoot").warning("the reply is valid, but was closed early to fit --max-tokens")


def _set_schema(params: SamplingParams, path: Path) -> None:
    constraint = params.structured_outputs or {}
    if "json" in constraint:
        raise OptionError("--schema and structured_outputs both give a schema; keep one")
    params.structured_outputs = {**constraint, "json": schema_text(path)}


def _figures(result: RequestOutput, speculating: bool) -> str:
    metrics, stats = result.metrics, result.speculation
    first, last = metrics.first_token_time or 0.0, metrics.last_token_time or 0.0
    tokens = sum(len(output.token_ids) for output in result.outputs)
    line = f"{tokens} tokens, the first after {first - metrics.arrival_time:.2f} s"
    if last > first:
        line += f", then {(tokens - len(result.outputs)) / (last - first):.1f} tok/s"
    if not speculating:
        return f"{line}; speculation off"
    share = f" ({stats.accepted / stats.drafted:.0%})" if stats.drafted else ""
    line += f"; accepted {stats.accepted} of {stats.drafted} drafts{share}"
    return f"{line}, {stats.mean_acceptance_length:.2f} tokens a pass"
