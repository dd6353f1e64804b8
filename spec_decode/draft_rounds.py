"""A round of the drafter: at most one pass, and then one token drawn for each sequence."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.kernels.runtime.inputs import PaddedBatch
from surefoot.kernels.runtime.timeline import Span, Timeline
from surefoot.kernels.runtime.transfer import Download
from surefoot.sampling.batch import StepBatch
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.drafters.base import DraftSession, Offsets
from surefoot.spec_decode.types import HostDraftToken, PassSize


class RoundTiming(NamedTuple):
    """What a round, or a prefill of the drafter, took."""

    size: PassSize  # with no rows if it had no pass
    spans: Sequence[Span]  # on the device
    host_seconds: float


class DraftRounds:
    """Launches one step's rounds, and times them."""

    def __init__(self, timeline: Timeline, batch: StepBatch, drafts: DraftBuffer, session: DraftSession) -> None:
        self.timings: list[RoundTiming] = []
        self.session = session
        self._timeline = timeline
        self._batch = batch
        self._drafts = drafts

    def draw_masked(self, offsets: Offsets) -> list[HostDraftToken]:
        """Draws each sequence's next token under its grammar, and waits for them. They are not added to the drafts."""
        self._drafts.flush()
        with self._round(offsets) as padded:
            call = self.session.draw(padded, padded.pad(list(offsets.values()), 0), masked=True)
            return self._drafts.draw_and_read(call, padded, self._keep_probs(offsets))

    def draft_unmasked(self, max_lens: Mapping[int, int]) -> dict[int, int]:
        """Drafts up to `max_lens` tokens by seq_idx, without waiting for any. Returns the drafts' lengths.

        The tokens of constrained sequences then start one copy to the host, for the verifier's masks.
        """
        session = self.session
        lens = dict.fromkeys(max_lens, 0)
        drafting = session.reserve_or_prefill([seq_idx for seq_idx in max_lens if session.can_draw(seq_idx, 0)])
        drawn: list[Tensor] = []
        drawn_for: list[int] = []
        offset = 0
        while drafting:
            offsets = dict.fromkeys(drafting, offset)
            with self._round(offsets) as padded:
                call = session.draw(padded, [offset] * len(padded.slots), masked=False)
                drawn.append(self._drafts.draw_and_write(call, padded, offset, self._keep_probs(offsets)))
            drawn_for += padded.seq_indices
            offset += 1
            lens |= dict.fromkeys(drafting, offset)
            drafting = [i for i in drafting if offset < max_lens[i] and session.can_draw(i, offset)]
        masks = self._batch.masks
        if not masks.seqs.keys().isdisjoint(drawn_for):
            download = self._timeline.download(torch.cat(drawn)[:, 0].long())
            masks.append_later(partial(self._read_tokens, drawn_for, download))
        return lens

    @contextlib.contextmanager
    def _round(self, offsets: Offsets) -> Iterator[PaddedBatch]:
        """Launches the pass that the draws at these offsets need, if any, and yields the batch to draw for."""
        timeline = self._timeline
        started = timeline.host_clock()
        to_run = {seq_idx: offset for seq_idx, offset in offsets.items() if self.session.needs_run(seq_idx, offset)}
        timeline.lap()
        size = self.session.run(to_run) if to_run else PassSize(0, len(offsets))
        yield self._batch.pad(list(offsets), eager=not self._batch.fits_graphs)
        self.timings.append(RoundTiming(size, timeline.lap(), timeline.host_clock() - started))

    def _keep_probs(self, offsets: Offsets) -> list[bool]:
        """For each sequence, whether the verifier will need the probabilities that its token is drawn from."""
        samples_tokens = self.session.drafter.samples_tokens
        return [samples_tokens and not self._batch.entries[seq_idx].seq.sampling.coupled for seq_idx in offsets]

    def _read_tokens(self, seq_indices: Sequence[int], download: Download) -> Iterator[tuple[int, int]]:
        return zip(seq_indices, self._timeline.read(download).tolist(), strict=True)
