"""A base for drafters that tests write by hand, and ways to direct and watch the proposer."""

import pytest
import torch
from torch.testing import assert_close

from surefoot import LLM, SamplingParams
from surefoot.spec_decode.drafters.base import Drafter, DraftSession
from surefoot.spec_decode.plan import NO_DRAFTS, Choice, DraftPlan, Mode
from surefoot.spec_decode.types import DrawCall, PassSize
from tests.helpers import internals


class FakeDrafter(Drafter):
    """Replaces an engine's drafter. A subclass gives `draw(slots, offset)`, which returns `DraftTokens` and whether
    each was sampled. It drafts on the device, so it never sees the grammar, and the host does not read its tokens."""

    source = "model"
    prior_acceptance = 0.5

    def __init__(self, llm):
        self.device_state = internals.device_state(llm)
        self.is_sampled = []
        internals.proposer(llm).drafter = self
        force_modes(llm, lambda: Mode.DEVICE)
        drafts = internals.runner(llm).drafts
        draw_and_write = drafts.draw_and_write
        drafts.draw_and_write = lambda call, padded, offset, _: draw_and_write(call, padded, offset, self.is_sampled)

    def begin(self, batch):
        return _FakeSession(self)


class _FakeSession(DraftSession):
    def run(self, offsets):
        return PassSize(len(offsets), len(offsets))

    def draw(self, padded, offsets, masked):
        tokens, self.drafter.is_sampled = self.drafter.draw(padded.slots, offsets[0])
        return DrawCall(lambda _: tokens, None, ())


def force_modes(llm, choose_mode):
    """Makes each group of sequences draft, in each step, in the mode that `choose_mode()` gives."""
    proposer = internals.proposer(llm)
    if proposer is None:
        return
    plan = proposer.planner.plan
    max_draft_len = internals.device_state(llm).max_draft_len

    def forced(load):
        modes = {group: choose_mode() for group in load.groups}
        choices = {
            group: NO_DRAFTS if mode is Mode.OFF else Choice(mode, max_draft_len, is_probe=True)
            for group, mode in modes.items()
        }
        return DraftPlan(choices, plan(load).seconds_per_token)

    proposer.planner.plan = forced
    proposer.planner.take_rest = lambda: False


def watch_drafts(llm, callback):
    """Calls `callback(batch, seq_idx, draft_tokens, sources)` for each draft, just after it is made."""
    proposer = internals.proposer(llm)
    state = internals.device_state(llm).slot_state
    propose = proposer.propose

    def watched(batch, drafts, plan):
        proposal = propose(batch, drafts, plan)
        for seq_idx, entry in enumerate(batch.entries):
            start = int(state.lengths[entry.slot])
            length = min(proposal.lens[seq_idx], int(drafts._valid_lens[entry.slot]))
            if length:
                tokens = state.tokens[entry.slot, start : start + length].tolist()
                callback(batch, seq_idx, tokens, proposal.sources[seq_idx])
        return proposal

    proposer.propose = watched


def watch_logits(llm):
    """A list that gets (confirmed text, draft so far, logits, acceptance) for each row that the drafter draws from."""
    seen = []
    drafter = internals.proposer(llm).drafter
    state = internals.device_state(llm).slot_state
    logits_of = drafter.logits

    def watched(rows):
        logits, acceptance = result = logits_of(rows)
        for row, (slot, offset) in enumerate(zip(rows.slots.tolist(), rows.offsets.tolist(), strict=True)):
            if slot != state.pad_slot:
                length = int(state.lengths[slot])
                tokens = state.tokens[slot, : length + offset].tolist()
                estimate = None if acceptance is None else acceptance[row].item()
                seen.append((tokens[:length], tokens[length:], logits[row].cpu().clone(), estimate))
        return result

    drafter.logits = watched
    return seen


def assert_logits_agree(seen, oracle, tolerance=3e-3):
    assert seen
    for text, draft, logits, acceptance in seen:
        expected, expected_acceptance = oracle.logits(text, draft)
        assert_close(logits, expected[: len(logits)], atol=tolerance, rtol=0)
        assert acceptance == pytest.approx(expected_acceptance, abs=tolerance)


def first_logits(target, config, **options):
    """[3, vocab]: the logits that a drafter draws its first draft from."""
    config = {"quantization": "none"} | config | {"num_speculative_tokens": 3, "combine": False}
    llm = LLM(target, speculative_config=config, **options)
    seen = watch_logits(llm)
    llm.generate(list(range(2, 20)), SamplingParams(temperature=0, max_tokens=5, ignore_eos=True))
    return torch.stack([logits for _, _, logits, _ in seen[:3]])
