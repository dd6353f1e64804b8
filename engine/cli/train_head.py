"""`surefoot train-head`: progress on stderr, and the head's held-out acceptance on stdout."""

import argparse
import json
from pathlib import Path

from surefoot.engine.cli.flags import add_flags, add_model_argument, parse_options, select_options
from surefoot.engine.config import EngineConfig
from surefoot.spec_decode.training.settings import TrainingSettings
from surefoot.workloads import read_workload

# The engine options that matter for generating the training data.
_ENGINE_OPTIONS = (
    "tokenizer",
    "chat_template",
    "device",
    "dtype",
    "kernels",
    "num_threads",
    "revision",
    "trust_remote_code",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "num_kv_blocks",
    "max_compile_seconds",
)
_ENGINE_FIELDS = select_options(EngineConfig.model_fields, _ENGINE_OPTIONS)


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--prompts",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="Prompts like those that you serve, as `surefoot bench` reads them. Without any, all are built-in.",
    )
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="A new folder for the head, or the folder of a run to resume.",
    )
    add_flags(parser, "training options", TrainingSettings.model_fields)
    add_flags(parser, "engine options", _ENGINE_FIELDS)


def run(args: argparse.Namespace) -> None:
    output = args.output.expanduser()
    settings = TrainingSettings(**parse_options(vars(args), TrainingSettings.model_fields))
    config = EngineConfig(**parse_options(vars(args), _ENGINE_FIELDS))
    rows = [row for path in args.prompts for row in read_workload(path)]

    # Imported late, so that a mistake in the flags is reported without waiting for torch.
    from surefoot.engine.training.train_head import train_head

    evaluations = train_head(args.model, rows, output, config, settings)
    for group, evaluation in evaluations.items():
        whose = "your" if group == "own" else "built-in"
        print(
            f"{evaluation.mean_acceptance_length:.2f} tokens a pass at {settings.num_speculative_tokens} drafts, on "
            f"{evaluation.replies} held-out replies to {whose} prompts"
        )
    print(f"speculative_config: {json.dumps({'method': settings.method, 'model': str(output)})}")
