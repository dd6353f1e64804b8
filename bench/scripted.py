"""Runs `surefoot bench` on models with the shapes of Llama 3 8B and 1B, with no weights to download.

    python -m surefoot.bench.scripted record MODEL WORKLOAD > replies.jsonl
    python -m surefoot.bench.scripted run MODEL replies.jsonl [the flags of surefoot bench]

`record` saves MODEL's greedy replies. In `run`, both models do all their arithmetic on generated weights, and their
outputs are then steered to the recorded replies. So the lookup drafters' drafts are accepted as often as they would be
with MODEL. The small model, which a speculative config names as "drafter", is right on a set share of the tokens.
`run` needs only MODEL's tokenizer.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from surefoot import LLM, SamplingParams
from surefoot.bench.common.request_params import schema_constraint
from surefoot.engine.cli.main import main as surefoot_command
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.generated.full_size import CONFIG_1B, CONFIG_8B, GeneratedCheckpoint
from surefoot.engine.selfcheck.timing.recording import hash32
from surefoot.engine.startup import build, model_loader, speculation
from surefoot.kernels.runtime.transfer import upload
from surefoot.kernels.select import pick_device
from surefoot.kernels.types import PagedBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.spec_decode.types import HiddenStateSink
from surefoot.workloads import read_workload

_MAX_TOKENS = 128  # as in surefoot bench
# A token is forced by adding its row of lm_head to the hidden state, with a weight far above what the layers add.
_STEERING_WEIGHT = 1e5


def record(model: str, workload: Path) -> None:
    """Prints the workload again as JSON lines, with the tokens and text of each prompt and of its greedy reply."""
    rows = read_workload(workload)
    params = [
        SamplingParams(temperature=0, max_tokens=_MAX_TOKENS, structured_outputs=schema_constraint(row)) for row in rows
    ]
    results = LLM(model).chat([row.messages for row in rows], params)
    for row, result in zip(rows, results, strict=True):
        if result.error is None:
            fields = {name: value for name, value in vars(row).items() if value is not None}
            tokens = {"prompt_ids": result.prompt_token_ids, "reply_ids": result.outputs[0].token_ids}
            texts = {"prompt_text": result.prompt, "reply_text": result.outputs[0].text}
            print(json.dumps(fields | tokens | texts))


@contextlib.contextmanager
def scripted(recording: Path, target_hidden_size: int, agreement: float) -> Iterator[None]:
    """Patches the engine, so that engines that start in this block have generated weights and give recorded replies.

    A model whose hidden size is not the target's is the draft model, and is right on a share `agreement` of the tokens.
    """
    rows = map(json.loads, recording.read_text().splitlines())
    replies = {tuple(row["prompt_ids"]): row["reply_ids"] for row in rows}
    # Each engine's script: the tokens that every slot should hold, [slots, positions]. The key is the engine's block
    # table, as that is how a model's forward pass can tell which engine it belongs to.
    scripts = WeakTensorKeyDictionary()

    class ScriptedCheckpoint(GeneratedCheckpoint):
        def __init__(self, name: str, *_: object) -> None:
            super().__init__(Path(name), pick_device("auto"))

    class ScriptedDeviceState(DeviceState):
        """Writes a sequence's script when the sequence gets its slot."""

        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            script = torch.zeros_like(self.slot_state.tokens)
            scripts[self.block_table] = script
            admit = self.slot_state.admit

            def admit_with_script(slot: int, tokens: Sequence[int], sampling: SamplingMetadata, *rest: Any) -> None:
                admit(slot, tokens, sampling, *rest)
                prompt = tuple(tokens[: sampling.prompt_length])
                reply = replies.get(prompt, prompt)  # a warm-up has no recording, and repeats its prompt
                scripted_tokens = [*prompt, *reply][: script.shape[1]]
                script[slot, : len(scripted_tokens)] = upload(scripted_tokens, script.device)

            vars(self.slot_state)["admit"] = admit_with_script

    class ScriptedDecoder(Decoder):
        """Runs the real forward pass, and then steers each position to the script's next token."""

        def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
            next_tokens = scripts[batch.block_table][batch.slots, batch.positions + 1]
            if self.width != target_hidden_size:
                is_wrong = hash32(next_tokens, batch.positions) >= agreement * 2**32
                next_tokens = (next_tokens + is_wrong) % self.vocab_size  # a wrong guess is the next token id
            return super().forward(tokens, batch, sink).add(self.lm_head.embed(next_tokens), alpha=_STEERING_WEIGHT)

    with (
        mock.patch.multiple(build, Checkpoint=ScriptedCheckpoint, DeviceState=ScriptedDeviceState),
        mock.patch.object(model_loader, "Decoder", ScriptedDecoder),
        mock.patch.object(speculation, "Checkpoint", ScriptedCheckpoint),
    ):
        yield


def run(model: str, recording: Path, agreement: float, flags: Sequence[str]) -> int:
    """Runs `surefoot bench` on the recording, and returns its exit status."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    vocab_config = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    with tempfile.TemporaryDirectory() as root, scripted(recording, CONFIG_8B["hidden_size"], agreement):
        target = Path(root, "target")
        drafter = Path(root, "drafter")
        for folder, shape in ((target, CONFIG_8B), (drafter, CONFIG_1B)):
            transformers.AutoConfig.for_model(**shape | vocab_config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        flags = [flag.replace('"drafter"', json.dumps(str(drafter))) for flag in flags]
        return surefoot_command(["bench", str(target), "--workload", str(recording), *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "run"])
    parser.add_argument("model")
    parser.add_argument("file", type=Path, help="the workload to record, or the recording to run")
    parser.add_argument("--agreement", type=float, default=0.8, help="the share of tokens that the drafter gets right")
    args, bench_flags = parser.parse_known_args()
    if args.action == "run":
        sys.exit(run(args.model, args.file, args.agreement, bench_flags))
    if bench_flags:
        parser.error(f"record takes no {bench_flags[0]}")
    record(args.model, args.file)


if __name__ == "__main__":
    main()
