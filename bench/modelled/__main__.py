"""Compares speculative configs on a modelled H100, with this machine as its host. All its figures are modelled.

    python -m surefoot.bench.modelled [--replies FILE --tokenizer MODEL]

The target repeats recorded replies, and each head is right on 72% of their tokens: `head` is an EAGLE-3 head, and
`dspark` drafts 7 tokens in one pass. To record replies of your own, see `python -m surefoot.bench.scripted --help`.
"""

import argparse
import gc
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.bench.modelled.networks import start_modelled_engine
from surefoot.engine.models.generated.full_size import CONFIG_8B
from surefoot.engine.selfcheck.timing import recording, report
from surefoot.engine.selfcheck.timing.engines import CONFIG_NAMES, speculative_config
from surefoot.engine.selfcheck.timing.traffic import KINDS, Traffic
from surefoot.errors import OptionError, SurefootError
from surefoot.structured.tokens.vocabulary import Vocabulary

_RECORDED_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_NUM_SLICES = 30  # the configs take turns, so that a change in this machine's speed reaches them all


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replies", type=Path, default=recording.BUILT_IN_RECORDING, help="a recording")
    parser.add_argument("--tokenizer", default=_RECORDED_MODEL, help="the model that gave the replies")
    parser.add_argument("--traffic", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--batch", nargs="+", type=int, choices=range(1, 65), metavar="SIZE", default=[1, 8, 64])
    parser.add_argument("--prefill", action="store_true", help="prefill every prompt, rather than finding it cached")
    parser.add_argument("--tokens", type=int, default=3000, help="to measure at batch 1; larger batches get more")
    return parser


def _read_replies(path: Path, kinds: Sequence[str]) -> list[recording.RecordedReply]:
    try:
        replies = recording.as_recorded(recording.read_recording(path))
    except (KeyError, TypeError, ValueError):
        raise OptionError(f"{path} is not a recording; make one with `python -m surefoot.bench.scripted`") from None
    recorded = {"text" if reply.schema is None else "json" for reply in replies}
    for kind in kinds:
        if not recorded >= ({"text", "json"} if kind == "mixed" else {kind}):
            raise OptionError(f"{path} lacks the replies for {kind} traffic; choose another with --traffic")
    return replies


def run(args: argparse.Namespace) -> None:
    replies = _read_replies(args.replies, args.traffic)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    tokenizer = recording.padded_tokenizer(tokenizer, CONFIG_8B["vocab_size"])
    vocabulary = Vocabulary.of(tokenizer, len(tokenizer))
    engines = {
        name: start_modelled_engine(speculative_config(name), tokenizer, vocabulary, replies) for name in CONFIG_NAMES
    }
    print_markdown_header(report.TRAFFIC_TITLES)
    for kind, batch_size in itertools.product(args.traffic, args.batch):
        num_tokens = int(args.tokens * batch_size**0.6)
        loops = {name: Traffic(engine, replies, kind, batch_size, not args.prefill) for name, engine in engines.items()}
        for traffic in loops.values():
            traffic.warm_up(num_tokens // 4)
        gc.freeze()  # as the server does, or one config would pay for a collection over all the engines
        for _, traffic in itertools.product(range(_NUM_SLICES), loops.values()):
            traffic.run(num_tokens // _NUM_SLICES + 1)
        rows: list[dict[str, Any]] = []
        for name, traffic in loops.items():
            traffic.stop()
            rows.append({"traffic": kind, "batch": batch_size, "config": name, **traffic.totals.figures()})
        for row in report.with_speedups(rows):
            print_markdown_row(report.traffic_cells(row))


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(_make_parser().parse_args(argv))
    except SurefootError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
