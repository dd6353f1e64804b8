"""Runs a closed loop of recorded requests through an engine, and measures it on the engine's own timeline."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.selfcheck.timing.recording import RecordedReply
from surefoot.kernels.runtime.cuda_graphs import GraphLauncher
from surefoot.sampling.params import SamplingParams

Kind = Literal["text", "json", "mixed"]
KINDS: tuple[Kind, ...] = ("text", "json", "mixed")

# Mixed traffic has a share of JSON and several ways of sampling, and its load rises and falls.
_MIXED_JSON_SHARE = 0.2
_GREEDY: dict[str, Any] = {"temperature": 0}
_SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
_MIXED_SAMPLING = [_GREEDY] * 4 + [_SAMPLED] * 5 + [_SAMPLED | {"frequency_penalty": 0.3}]
_REQUESTS_PER_WAVE = 3  # for each of the batch's places


@dataclass
class Totals:
    """What some steps of traffic came to."""

    seconds: float = 0.0
    device_seconds: float = 0.0
    host_seconds: float = 0.0  # of its own work, without its waits
    num_steps: int = 0
    num_tokens: int = 0
    num_passes: int = 0  # over one sequence
    num_reads: int = 0
    num_replays: int = 0
    num_eager_runs: int = 0

    def figures(self) -> dict[str, float]:
        return {
            "tokens_per_second": self.num_tokens / self.seconds,
            "tokens_per_pass": self.num_tokens / max(1, self.num_passes),
            "device_idle_share": max(0, 1 - self.device_seconds / self.seconds),
            "host_ms_per_step": 1e3 * self.host_seconds / self.num_steps,
            "reads_per_step": self.num_reads / self.num_steps,
            "graph_hit_rate": self.num_replays / max(1, self.num_replays + self.num_eager_runs),
        }


class Traffic:
    """Keeps `batch_size` requests open. Every engine is sent the same ones, in the same order."""

    def __init__(
        self, engine: Engine, replies: Sequence[RecordedReply], kind: Kind, batch_size: int, caches_prompts: bool
    ) -> None:
        """Unless it `caches_prompts`, every request has its whole prompt to prefill."""
        self.totals = Totals()
        self._engine = engine
        self._replies = replies
        self._kind = kind
        self._batch_size = batch_size
        self._caches_prompts = caches_prompts
        self._rng = random.Random(0)
        self._num_sent = 0
        self._open: dict[SequenceState, int] = {}  # with the tokens that each has been credited with
        self._texts = [index for index, reply in enumerate(replies) if reply.schema is None]
        self._jsons = [index for index, reply in enumerate(replies) if reply.schema is not None]
        self._orders = {False: self._shuffled(self._texts), True: self._shuffled(self._jsons)}

    def warm_up(self, num_tokens: int) -> None:
        """Compiles the grammars, caches the prompts, and runs until the tuner has settled. None of it is measured."""
        for index in {"text": self._texts, "json": self._jsons, "mixed": self._texts + self._jsons}[self._kind]:
            request = self._request(index, {"max_tokens": 1})
            if request.grammar is not None:
                request.grammar.result()
            if self._caches_prompts:
                self._engine.enqueue(request)
        while self._engine.is_busy:
            self._engine.step()
        self.run(num_tokens)
        self.totals = Totals()

    def run(self, num_tokens: int) -> None:
        """Goes on for this many tokens, and adds to `totals`. Raises if a reply is not the recorded one."""
        state = self._engine.runner.device_state
        timeline = state.timeline
        totals = self.totals
        timeline.log = []
        goal = totals.num_tokens + num_tokens
        self._add_counters(sign=-1)
        while totals.num_tokens < goal:
            self._send_requests()
            for seq in self._engine.step():
                self._take_tokens(seq)
            totals.num_steps += 1
        totals.device_seconds += timeline.wait_for(timeline.log)
        self._add_counters(sign=1)
        timeline.log = None

    def stop(self) -> None:
        self._engine.abort(self._open)
        self._open = {}

    def _add_counters(self, sign: int) -> None:
        """Subtracts the engine's running counters from the totals as a run starts, and adds them as it ends."""
        state = self._engine.runner.device_state
        self.totals.seconds += sign * state.timeline.now()
        self.totals.host_seconds += sign * state.timeline.host_clock()
        self.totals.num_reads += sign * state.timeline.num_reads
        if isinstance(state.launcher, GraphLauncher):
            self.totals.num_replays += sign * state.launcher.num_replays
            self.totals.num_eager_runs += sign * state.launcher.num_eager_runs

    def _send_requests(self) -> None:
        is_mixed = self._kind == "mixed"
        while len(self._open) < (self._mixed_load() if is_mixed else self._batch_size):
            is_json = self._rng.random() < _MIXED_JSON_SHARE if is_mixed else self._kind == "json"
            options = self._rng.choice(_MIXED_SAMPLING) if is_mixed else _GREEDY
            [seq] = self._engine.enqueue(self._request(next(self._orders[is_json]), options))
            self._open[seq] = 0
            self._num_sent += 1

    def _mixed_load(self) -> int:
        phase = math.pi * self._num_sent / (_REQUESTS_PER_WAVE * self._batch_size)
        return math.ceil(self._batch_size * (0.1 + 0.9 * abs(math.sin(phase))))

    def _shuffled(self, indices: Sequence[int]) -> Iterator[int]:
        return itertools.cycle(self._rng.sample(indices, len(indices)))

    def _request(self, index: int, options: dict[str, Any]) -> PendingRequest:
        prompt, reply, schema = self._replies[index]
        params = SamplingParams(
            seed=index,
            structured_outputs=None if schema is None else {"json": schema},
            cache_salt=None if self._caches_prompts else f"{self._kind} {self._batch_size} {self._num_sent}",
            **{"max_tokens": len(reply), **options},
        )
        return self._engine.processor.process(EncodedPrompt(None, prompt), params)

    def _take_tokens(self, seq: SequenceState) -> None:
        tokens = seq.output.token_ids
        num_new = len(tokens) - self._open[seq]
        self.totals.num_tokens += num_new
        self.totals.num_passes += num_new > 0
        self._open[seq] = len(tokens)
        if not seq.is_finished:
            return
        del self._open[seq]
        if seq.request.error is not None:
            raise seq.request.error
        if tokens != self._replies[seq.sampling.params.seed or 0].reply:
            raise AssertionError(f"expected the recorded reply, not {seq.output.text!r}")
