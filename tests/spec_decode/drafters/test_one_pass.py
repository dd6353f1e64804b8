"""A drafter that predicts several positions in one pass: one `run` for a draft, and one `draw` for each token."""

import pytest
import torch

from surefoot import LLM, SamplingParams
from surefoot.spec_decode.drafters.base import Drafter, DraftSession
from surefoot.spec_decode.plan import Mode
from surefoot.spec_decode.types import DraftTokens, DrawCall, PassSize
from tests.helpers import internals, tiny
from tests.helpers.proposers import force_modes

PROMPT = [5, 6, 7]
BLOCK = 4


class BlockDrafter(Drafter):
    """Knows the reply, and gives `BLOCK` tokens of it a pass."""

    source = "model"
    prior_acceptance = 0.9

    def __init__(self, device_state, text):
        self.device_state = device_state
        self.text = text
        self.num_runs = 0

    def begin(self, batch):
        return BlockSession(self, batch)


class BlockSession(DraftSession):
    def __init__(self, drafter, batch):
        super().__init__(drafter)
        self.batch = batch
        self.predicted = {}  # (seq_idx, offset) -> token

    def needs_run(self, seq_idx, offset):
        return (seq_idx, offset) not in self.predicted

    def run(self, offsets):
        self.drafter.num_runs += 1
        for seq_idx, first in offsets.items():
            length = len(self.batch.entries[seq_idx].seq.tokens)
            for offset in range(first, first + BLOCK):
                self.predicted[seq_idx, offset] = self.drafter.text[length + offset]
        return PassSize(BLOCK * len(offsets), len(offsets))

    def draw(self, padded, offsets, masked):
        def stage(_, tokens):
            return DraftTokens(tokens, torch.ones_like(tokens, dtype=torch.bool))

        return DrawCall(stage, None, ([self.predicted[row] for row in zip(padded.seq_indices, offsets, strict=True)],))


@pytest.mark.parametrize("mode", [Mode.HOST, Mode.DEVICE])
@pytest.mark.parametrize(("draft_len", "runs_per_draft"), [(3, 1), (4, 1), (7, 2)])
def test_a_pass_is_run_once_for_all_the_tokens_that_it_predicts(plain, target, draft_len, runs_per_draft, mode):
    num_steps = 5
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=1 + num_steps * (1 + draft_len))
    expected = tiny.reply_of(plain.generate(PROMPT, params))
    llm = LLM(target, speculative_config=tiny.ngram(draft_len))
    drafter = BlockDrafter(internals.device_state(llm), PROMPT + expected.token_ids + [0] * BLOCK)
    internals.proposer(llm).drafter = drafter
    force_modes(llm, lambda: mode)

    [result] = llm.generate(PROMPT, params)
    assert result.outputs == [expected]
    assert result.speculation.target_passes == num_steps
    assert result.speculation.accepted == num_steps * draft_len
    assert drafter.num_runs == num_steps * runs_per_draft
