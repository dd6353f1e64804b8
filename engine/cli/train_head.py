"""`surefoot train-head`: progress on stderr, and the head's held-out acceptance on stdout."""

import argparse
import json
from pathlib import Path

from surefoot.engine.cli.flags import add_flags
from surefoot.engine.config import EngineConfig
from surefoot.spec_decode.training.settings import TrainingSettings
from surefoot.workloads import read_workload

_ENGINE = (
    *("device", "dtype", "kernels", "num_threads", "revision", "trust_remote_code", "max_model_len", "max_num_seqs"),
    *("max_num_batched_tokens", "kv_cache_memory_bytes", "num_kv_blocks", "max_compile_seconds"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face hub name or a folder.")
    about = "Prompts like those that you serve, as `surefoot bench` reads them. Without any, all are built-in."
    parser.add_argument("--prompts", type=Path, action="append", default=[], metavar="FILE", help=about)
    about = "A new folder for the head, or that of a run to resume."
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help=about)
    add_flags(parser, "training options", TrainingSettings.model_fields)
    add_flags(parser, "engine options", {name: EngineConfig.model_fields[name] for name in _ENGINE})
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    given, output = vars(args), args.output.expanduser()
    settings = TrainingSettings(**{name: given[name] for name in TrainingSettings.model_fields if name in given})
    config = EngineConfig(**{name: given[name] for name in _ENGINE if name in given})
    rows = [row for path in args.prompts for row in read_workload(path)]

    from surefoot.engine.training.train_head import train_head  # late, so that a mistake above does not wait for torch

    for group, evaluation in train_head(args.model, rows, output, config, settings).items():
        print(
            f"{evaluation.mean_acceptance_length:.2f} tokens a pass at {settings.num_speculative_tokens} drafts, on "
            f"{evaluation.replies} held-out replies to {'your' if group == 'own' else 'built-in'} prompts"
        )
    print(f"speculative_config: {json.dumps({'method': 'eagle3', 'model': str(output)})}")
