"""`surefoot bench` on models of Llama 3 8B's and 1B's shapes, with no weights to download.

    python -m surefoot.bench.scripted record MODEL WORKLOAD > replies.jsonl
    python -m surefoot.bench.scripted run MODEL replies.jsonl [the flags of surefoot bench]

Both models do all their arithmetic on generated weights, and are then steered to the greedy replies that MODEL gave.
So drafts that come from the grammar and the text are accepted as they really would be. The small model, which a config
names as "drafter", is right on a set share of tokens. Only MODEL's tokenizer is needed to run.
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
from surefoot.engine.cli.main import main as surefoot_command
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.hidden_states import HiddenStateSink
from surefoot.engine.selfcheck.generated import LLAMA_1B, LLAMA_8B, GeneratedCheckpoint
from surefoot.engine.startup import build, model_loader, speculation
from surefoot.kernels.runtime.memory import upload
from surefoot.kernels.select import pick_device
from surefoot.kernels.types import PagedBatch
from surefoot.sampling.state import SamplingMetadata
from surefoot.spec_decode.device_state import DeviceState
from surefoot.workloads import read_workload

_MAX_TOKENS = 128  # as in surefoot bench
_PULL = 1e5  # towards a token's row of the output layer; far above anything that the layers add


def record(model: str, workload: Path) -> None:
    rows = read_workload(workload)
    constraints = [None if row.schema is None else {"json": row.schema} for row in rows]
    params = [SamplingParams(temperature=0, max_tokens=_MAX_TOKENS, structured_outputs=c) for c in constraints]
    for row, result in zip(rows, LLM(model).chat([row.messages for row in rows], params), strict=True):
        if result.error is None:
            tokens = {"prompt_ids": result.prompt_token_ids, "reply_ids": result.outputs[0].token_ids}
            print(json.dumps({name: value for name, value in vars(row).items() if value is not None} | tokens))


@contextlib.contextmanager
def scripted(recording: Path, target_width: int, agreement: float) -> Iterator[None]:
    """Engines that start within this have generated weights, and write the recorded replies."""
    rows = map(json.loads, recording.read_text().splitlines())
    replies = {tuple(row["prompt_ids"]): row["reply_ids"] for row in rows}
    scripts = WeakTensorKeyDictionary()  # [slots, positions], by each engine's block table

    class Generated(GeneratedCheckpoint):
        def __init__(self, name: str, *_: object) -> None:
            super().__init__(Path(name), pick_device("auto"))

    class ScriptedDeviceState(DeviceState):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            script = scripts[self.block_table] = torch.zeros_like(self.state.tokens)
            admit = self.state.admit

            def admit_with_script(slot: int, tokens: Sequence[int], sampling: SamplingMetadata) -> None:
                admit(slot, tokens, sampling)
                prompt = tuple(tokens[: sampling.prompt_length])
                text = [*prompt, *replies.get(prompt, prompt)][: script.shape[1]]  # a warm-up repeats its prompt
                script[slot, : len(text)] = upload(text, script.device)

            vars(self.state)["admit"] = admit_with_script

    class ScriptedDecoder(Decoder):
        def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
            wanted = scripts[batch.block_table][batch.slots, batch.positions + 1]
            if self.width != target_width:
                is_wrong = (wanted * 40_503 + batch.positions) * 2_654_435_761 % 2**32 >= agreement * 2**32
                wanted = (wanted + is_wrong) % self.vocab_size
            return super().forward(tokens, batch, sink).add(self.head.embed(wanted), alpha=_PULL)

    with (
        mock.patch.multiple(build, Checkpoint=Generated, DeviceState=ScriptedDeviceState),
        mock.patch.object(model_loader, "Decoder", ScriptedDecoder),
        mock.patch.object(speculation, "Checkpoint", Generated),
    ):
        yield


def run(model: str, recording: Path, agreement: float, flags: Sequence[str]) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    own = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    with tempfile.TemporaryDirectory() as name, scripted(recording, LLAMA_8B["hidden_size"], agreement):
        target, drafter = Path(name, "target"), Path(name, "drafter")
        for folder, shape in ((target, LLAMA_8B), (drafter, LLAMA_1B)):
            transformers.AutoConfig.for_model("llama", **shape | own).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        flags = [flag.replace('"drafter"', json.dumps(str(drafter))) for flag in flags]
        return surefoot_command(["bench", str(target), "--workload", str(recording), *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "run"])
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--agreement", type=float, default=0.8, help="The share of tokens that the drafter gets right.")
    args, flags = parser.parse_known_args()
    if args.action == "run":
        sys.exit(run(args.model, args.file, args.agreement, flags))
    if flags:
        parser.error(f"record takes no {flags[0]}")
    record(args.model, args.file)


if __name__ == "__main__":
    main()
