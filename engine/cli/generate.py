"""`surefoot generate`: the reply alone on stdout, and statistics on stderr."""

import argparse
import dataclasses
import json
import sys

from surefoot.engine.cli.flags import add_model_argument, add_option_flags
from surefoot.engine.cli.replies import (
    add_reply_flags,
    load_engine,
    read_reply_options,
    report_cut_short,
    report_fields,
    system_messages,
)
from surefoot.engine.config import EngineConfig
from surefoot.engine.outputs import RequestOutput
from surefoot.errors import OptionError
from surefoot.sampling.params import SamplingParams


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="The user's message, or - to read it from standard input.")
    add_reply_flags(parser)
    parser.add_argument("--raw", action="store_true", help="Continue the prompt as it stands, with no chat template.")
    parser.add_argument("--full-result", action="store_true", help="Print the whole result as JSON, not just its text.")
    add_option_flags(parser)


def run(args: argparse.Namespace) -> None:
    config, params = read_reply_options(args)
    if args.raw and args.system is not None:
        raise OptionError("--system needs the chat template, which --raw skips; put its text in the prompt")
    needs_full_result = params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None
    if needs_full_result and not args.full_result:
        raise OptionError("--n and logprobs give more than one text can show; add --full-result")
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if args.prompt == "-" else args.prompt
    result = _generate(args, text, config, params)
    if result.error is None or result.outputs[0].token_ids:
        # Text that was streamed only lacks its newline.
        print(json.dumps(dataclasses.asdict(result), default=str) if args.full_result else "", flush=True)
    if result.error is not None:
        raise result.error
    if not args.full_result:
        report_fields(result)
    is_speculating = config.speculative_config is not None and params.speculation
    print(_statistics(result, is_speculating), file=sys.stderr)
    report_cut_short(result, params)


def _generate(args: argparse.Namespace, text: str, config: EngineConfig, params: SamplingParams) -> RequestOutput:
    """Loads the model and runs the request. The reply is printed as it comes, unless --full-result is given."""
    engine = load_engine(args.model, config, params)
    if args.raw:
        prompt = engine.processor.encode_prompt(text, params)
    else:
        chat = [*system_messages(args), {"role": "user", "content": text}]
        prompt = engine.processor.chat_encoder.encode(chat, params)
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
