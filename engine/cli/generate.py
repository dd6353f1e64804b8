"""`surefoot generate`: the reply alone on stdout, and statistics on stderr."""

import argparse
import dataclasses
import gc
import importlib
import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from surefoot.engine.cli.flags import add_model_argument, add_option_flags, read_options
from surefoot.engine.config import EngineConfig
from surefoot.engine.outputs import RequestOutput
from surefoot.engine.startup.gc_pause import collector_paused
from surefoot.errors import GenerationError, OptionError
from surefoot.sampling.params import SamplingParams
from surefoot.structured.grammar import compile_grammar
from surefoot.structured.json_schema.sources import schema_text

logger = logging.getLogger("surefoot")


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="The user's message, or - to read it from standard input.")
    parser.add_argument("--schema", type=Path, metavar="FILE", help="A JSON Schema that the reply must fit.")
    parser.add_argument("--raw", action="store_true", help="Continue the prompt as it stands, with no chat template.")
    parser.add_argument("--full-result", action="store_true", help="Print the whole result as JSON, not just its text.")
    add_option_flags(parser)


def run(args: argparse.Namespace) -> None:
    config, params = read_options(args)
    if args.schema:
        _set_schema(params, args.schema)
    needs_full_result = params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None
    if needs_full_result and not args.full_result:
        raise OptionError("--n and logprobs give more than one text can show; add --full-result")
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if args.prompt == "-" else args.prompt
    with ThreadPoolExecutor(1) as pool:  # the check waits for another process, so the slow imports run meanwhile
        checked = pool.submit(_check_constraint, params, config)
        with collector_paused():
            importlib.import_module("torch")
        checked.result()

    result = _generate(args, text, config, params)
    if result.error is None or result.outputs[0].token_ids:
        # Text that was streamed only lacks its newline.
        print(json.dumps(dataclasses.asdict(result), default=str) if args.full_result else "", flush=True)
    if result.error is not None:
        raise result.error
    is_speculating = config.speculative_config is not None and params.speculation
    print(_statistics(result, is_speculating), file=sys.stderr)
    _report_cut_short(result, params)


def _set_schema(params: SamplingParams, path: Path) -> None:
    constraint = params.structured_outputs or {}
    if "json" in constraint:
        raise OptionError("--schema and structured_outputs both give a schema; keep one")
    params.structured_outputs = {**constraint, "json": schema_text(path)}


def _check_constraint(params: SamplingParams, config: EngineConfig) -> None:
    """Compiles the constraint with no model, so that a broken schema is reported without waiting for one to load."""
    if params.structured_outputs is None:
        return
    grammar = compile_grammar(params.structured_outputs, max_compile_seconds=config.max_compile_seconds)
    for note in grammar.notes:
        if note.kind == "dropped":
            logger.warning("%s", note)


def _generate(args: argparse.Namespace, text: str, config: EngineConfig, params: SamplingParams) -> RequestOutput:
    """Loads the model and runs the request. The reply is printed as it comes, unless --full-result is given."""
    with collector_paused():
        # Imported late, so that a mistake in the flags is reported without waiting for torch.
        from surefoot.engine.startup.build import start_engine

        engine = start_engine(args.model, config)
        gc.freeze()  # which also spares the collections at exit
    if args.raw:
        prompt = engine.processor.encode_prompt(text, params)
    else:
        prompt = engine.processor.chat_encoder.encode([{"role": "user", "content": text}], params)
    seq = engine.add(prompt, params)[0]
    while engine.is_busy:
        engine.step()
        if not args.full_result:
            print(seq.text.answer.take(), end="", flush=True)
    return seq.request


def _statistics(result: RequestOutput, is_speculating: bool) -> str:
    first_token_time = result.metrics.first_token_time or 0.0
    decode_seconds = (result.metrics.last_token_time or 0.0) - first_token_time
    num_tokens = sum(len(output.token_ids) for output in result.outputs)
    line = f"{num_tokens} tokens, the first after {first_token_time - result.metrics.arrival_time:.2f} s"
    if decode_seconds > 0:
        line += f", then {(num_tokens - len(result.outputs)) / decode_seconds:.1f} tok/s"
    if not is_speculating:
        return f"{line}; speculation off"
    stats = result.speculation
    line += f"; accepted {stats.accepted} of {stats.drafted} drafts"
    if stats.drafted:
        line += f" ({stats.accepted / stats.drafted:.0%})"
    return f"{line}, {stats.mean_acceptance_length:.2f} tokens a pass"


def _report_cut_short(result: RequestOutput, params: SamplingParams) -> None:
    """Warns of a constrained reply that was closed early and so is valid. Raises for one that is unfinished."""
    closes_on_length = (params.structured_outputs or {}).get("on_length") == "close"
    for output in result.outputs:
        if not output.cut_short:
            continue
        if not (closes_on_length and output.finish_reason == "length"):
            raise GenerationError("the reply was cut short inside its constraint; raise --max-tokens, or drop --stop")
        logger.warning("the reply is valid, but was closed early to fit --max-tokens")
