"""The training loop of a head, with checkpoints to resume from."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.errors import GenerationError
from surefoot.spec_decode.training.batch import TrainingBatch
from surefoot.spec_decode.training.examples import Example
from surefoot.spec_decode.training.head import TargetParts, TrainableHead
from surefoot.spec_decode.training.tensor_files import load_tensors, save_tensors

_WARMUP_UPDATES = 20
_DECAY_SLOPE = 1.5  # the learning rate stays at its peak for a third of the run, and then falls to zero
_MAX_GRAD_NORM = 1.0
_CHECKPOINT_SECONDS = 60
_EXTRA_REPLY_WEIGHT = 10  # of a reply's token over a prompt's, in choosing the draft vocabulary


class TrainingProgress(NamedTuple):
    fraction_done: float  # of the time or of the epochs, whichever is nearer its limit
    epochs: float
    loss: float


class Trainer:
    """Trains a head on stored examples. It resumes from `checkpoint_path` if that exists, and saves to it."""

    def __init__(
        self,
        head_class: type[TrainableHead],
        target: TargetParts,
        example_paths: Sequence[Path],
        draft_vocab_size: int,
        seed: int,
        checkpoint_path: Path,
        device: torch.device,
    ) -> None:
        self._example_paths = example_paths
        self._seed = seed
        self._checkpoint_path = checkpoint_path
        self._device = device
        self._updates_per_epoch = math.ceil(len(example_paths) / head_class.batch_size)
        self._num_updates = 0
        self._seconds = 0.0

        checkpoint = load_tensors(checkpoint_path) if checkpoint_path.exists() else {}
        if checkpoint:
            draft_vocab = checkpoint["token_ids"]
        else:
            draft_vocab = _choose_draft_vocab(example_paths, len(target.embedding), draft_vocab_size)
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.head = head_class(target, draft_vocab).to(device)
        self._dtype = _fastest_dtype(device)
        self.head.lm_head = self.head.lm_head.to(self._dtype)
        self._optimizer = torch.optim.AdamW(self.head.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
        if checkpoint:
            self._restore(checkpoint)
        else:
            self.head.calibrate(self._batch(0))

    def run(self, max_seconds: float, max_epochs: int, peak_learning_rate: float) -> Iterator[TrainingProgress]:
        """Trains until the nearer limit, at which the learning rate reaches zero. Yields after each update.

        Both limits count what was done before resuming.
        """
        saved_at = self._seconds
        try:
            while True:
                fraction_done = max(self._seconds / max_seconds, self._epochs / max_epochs)
                if fraction_done >= 1:
                    break
                warmup = min((self._num_updates + 1) / _WARMUP_UPDATES, 1)
                decay = min(1, _DECAY_SLOPE * (1 - fraction_done))
                loss = self._update(peak_learning_rate * warmup * decay)
                if self._seconds - saved_at > _CHECKPOINT_SECONDS:
                    saved_at = self._seconds
                    self._save()
                yield TrainingProgress(fraction_done, self._epochs, loss)
        except KeyboardInterrupt:
            self._save()
            raise
        self._save()

    @property
    def _epochs(self) -> float:
        return self._num_updates / self._updates_per_epoch

    def _update(self, learning_rate: float) -> float:
        """Takes one optimizer step, and returns its loss."""
        started = time.perf_counter()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        generator = torch.Generator().manual_seed(self._seed + self._num_updates)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            loss = self.head.loss(self._batch(self._num_updates), generator)
        loss_value = loss.item()
        if not math.isfinite(loss_value):
            raise GenerationError(
                f"training diverged after {self._num_updates} updates; resume with a lower learning rate"
            )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.head.parameters(), _MAX_GRAD_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._num_updates += 1
        self._seconds += time.perf_counter() - started
        return loss_value

    def _batch(self, update: int) -> TrainingBatch:
        """Loads the batch for an update. The order depends only on the seed, so a resumed run gets the same batches."""
        epoch, index = divmod(update, self._updates_per_epoch)
        shuffled = random.Random(f"{self._seed} {epoch}").sample(self._example_paths, len(self._example_paths))
        examples = [Example.load(path) for path in shuffled[index :: self._updates_per_epoch]]
        return TrainingBatch(examples, self.head.trained_steps, self._device)

    def _save(self) -> None:
        """Writes the checkpoint. Its tensor names are part of the training folder's format."""
        checkpoint = {
            "token_ids": self.head.draft_vocab,
            "done": torch.tensor([self._num_updates, self._seconds]).double(),
        }
        for name, weight in self.head.named_parameters():
            checkpoint[name] = weight
            for key, tensor in self._optimizer.state.get(weight, {}).items():
                checkpoint[f"{name}:{key}"] = tensor
        save_tensors(checkpoint, self._checkpoint_path)

    def _restore(self, checkpoint: dict[str, Tensor]) -> None:
        self._num_updates = int(checkpoint["done"][0])
        self._seconds = float(checkpoint["done"][1])
        for name, weight in self.head.named_parameters():
            weight.data.copy_(checkpoint[name])
            prefix = f"{name}:"
            self._optimizer.state[weight] = {
                key.removeprefix(prefix): tensor.to(self._device, copy=True)
                for key, tensor in checkpoint.items()
                if key.startswith(prefix)
            }


def _choose_draft_vocab(example_paths: Sequence[Path], vocab_size: int, draft_vocab_size: int) -> Tensor:
    """Returns, in ascending order, the ids of the commonest tokens. Replies count for much more than prompts.

    Ties go to the lower id, since BPE gives low ids to common text.
    """
    counts = torch.linspace(0.5, 0, vocab_size, dtype=torch.float64)  # the tie-break
    for example in map(Example.load, example_paths):
        reply = example.tokens[example.prompt_length :]
        counts += torch.bincount(example.tokens, minlength=vocab_size)
        counts += _EXTRA_REPLY_WEIGHT * torch.bincount(reply, minlength=vocab_size)
    return counts.topk(min(draft_vocab_size, vocab_size)).indices.sort().values


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """Chooses between bfloat16 and float32, on a CPU by timing a GEMM in each.

    bfloat16 is three times as fast on a processor that supports it, and far slower on one that does not.
    """
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return min((torch.float32, torch.bfloat16), key=_gemm_seconds)


def _gemm_seconds(dtype: torch.dtype, size: int = 384, repeats: int = 8) -> float:
    x = torch.ones(size, size, dtype=dtype)
    best = math.inf
    for _ in range(repeats):
        started = time.perf_counter()
        torch.nn.functional.linear(x, x)
        best = min(best, time.perf_counter() - started)
    return best
