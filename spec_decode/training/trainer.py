"""Fits a head to the target's replies, for as long as it is allowed."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.errors import GenerationError
from surefoot.spec_decode.training.batch import Batch
from surefoot.spec_decode.training.examples import Example, load_saved, save_whole
from surefoot.spec_decode.training.network import Head, Target

_STEPS = 4  # unrolled
_STEP_DISCOUNT = 0.8
_EXAMPLES_A_BATCH = 8
_WARM_UP = 20  # updates
_SAVE_SECONDS = 60
_FORBIDDEN = -1e4  # not -inf: a mask may leave nothing of the draft vocabulary


class Progress(NamedTuple):
    share: float  # of the time or of the epochs, whichever is nearer its end
    epochs: float
    loss: float


def draft_vocabulary(paths: Sequence[Path], vocab_size: int, size: int) -> Tensor:
    """The commonest tokens of the replies, then of the prompts, then the lowest ids, which BPE gives to common text."""
    counts = torch.linspace(0.5, 0, vocab_size, dtype=torch.float64)
    for example in map(Example.load, paths):
        counts += torch.bincount(example.tokens, minlength=vocab_size)
        counts += 10 * torch.bincount(example.tokens[example.prompt_length :], minlength=vocab_size)
    return counts.topk(min(size, vocab_size)).indices.sort().values


def loss_of(head: Head, batch: Batch) -> Tensor:
    """Cross-entropy against the target's distribution. Both are under the grammar's mask, as they are when drafting,
    so the head spends nothing on what the grammar will tell it."""
    columns = torch.searchsorted(head.token_ids, batch.likeliest).clamp(max=len(head.token_ids) - 1)
    is_known = head.token_ids[columns] == batch.likeliest
    wanted = batch.logprobs.exp() * is_known
    wanted = wanted / wanted.sum(1, keepdim=True).clamp(min=1e-9) * is_known[:, :1]
    forbidden, total = batch.forbidden(head.token_ids), batch.logprobs.new_zeros(())
    for step, logits in enumerate(head.unrolled(batch)):
        labels = batch.labels[:, step]
        logprobs = logits.masked_fill(forbidden[batch.mask_of[labels]], _FORBIDDEN).log_softmax(1)
        losses = -(wanted[labels] * logprobs.gather(1, columns[labels])).sum(1)
        total = total + _STEP_DISCOUNT**step * (losses * batch.in_reply[:, step]).mean()
    return total / sum(_STEP_DISCOUNT**step for step in range(_STEPS))


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 is thrice as fast as float32 on a processor that has it, and far slower on one that does not."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32

    def seconds(dtype: torch.dtype) -> float:
        x, started = torch.ones(384, 384, dtype=dtype), time.perf_counter()
        torch.nn.functional.linear(x, x)
        return time.perf_counter() - started

    return min((torch.float32, torch.bfloat16), key=lambda dtype: min(seconds(dtype) for _ in range(8)))


class Fitting:
    """Resumes from `saved`, if that file exists, and keeps it up to date."""

    def __init__(
        self, target: Target, paths: Sequence[Path], vocabulary: int, seed: int, saved: Path, device: torch.device
    ) -> None:
        self._paths, self._seed, self._saved, self._device = paths, seed, saved, device
        state = load_saved(saved) if saved.exists() else {}
        token_ids = state["token_ids"] if state else draft_vocabulary(paths, len(target.embedding), vocabulary)
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.head = Head(target, token_ids).to(device)
        self._dtype = _fastest_dtype(device)
        self.head.output_layer = self.head.output_layer.to(self._dtype)
        self._optimizer = torch.optim.AdamW(self.head.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
        self.updates, self.seconds = 0, 0.0
        if state:
            self._restore(state)
        else:
            self.head.even_out(self._batch(0))

    def run(self, seconds: float, epochs: int, learning_rate: float) -> Iterator[Progress]:
        """Both limits count what was done before resuming. The learning rate falls to zero at the nearer one."""
        saved_at = self.seconds
        try:
            while (share := max(self.seconds / seconds, self.epochs / epochs)) < 1:
                loss = self._update(learning_rate * min((self.updates + 1) / _WARM_UP, 1) * min(1, 1.5 * (1 - share)))
                if self.seconds - saved_at > _SAVE_SECONDS:
                    saved_at = self.seconds
                    self._save()
                yield Progress(share, self.epochs, loss)
        except KeyboardInterrupt:
            self._save()
            raise
        self._save()

    def _update(self, learning_rate: float) -> float:
        started = time.perf_counter()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            loss = loss_of(self.head, self._batch(self.updates))
        if not math.isfinite(value := loss.item()):
            raise GenerationError(f"training diverged after {self.updates} updates; resume with a lower learning rate")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.updates += 1
        self.seconds += time.perf_counter() - started
        return value

    @property
    def _updates_an_epoch(self) -> int:
        return -(-len(self._paths) // _EXAMPLES_A_BATCH)

    @property
    def epochs(self) -> float:
        return self.updates / self._updates_an_epoch

    def _batch(self, update: int) -> Batch:
        epoch, index = divmod(update, self._updates_an_epoch)
        order = random.Random(f"{self._seed} {epoch}").sample(self._paths, len(self._paths))
        return Batch([Example.load(path) for path in order[index :: self._updates_an_epoch]], _STEPS, self._device)

    def _save(self) -> None:
        state = {"token_ids": self.head.token_ids, "done": torch.tensor([self.updates, self.seconds]).double()}
        for name, weight in self.head.named_parameters():
            state[name] = weight
            state |= {f"{name}:{kind}": value for kind, value in self._optimizer.state.get(weight, {}).items()}
        save_whole(state, self._saved)

    def _restore(self, state: dict[str, Tensor]) -> None:
        self.updates, self.seconds = int(state["done"][0]), float(state["done"][1])
        for name, weight in self.head.named_parameters():
            weight.data.copy_(state[name])
            moments = {key.partition(":")[2]: value for key, value in state.items() if key.startswith(f"{name}:")}
            self._optimizer.state[weight] = {kind: value.to(self._device, copy=True) for kind, value in moments.items()}
