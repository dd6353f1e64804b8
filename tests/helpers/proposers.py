"""A base for proposers that tests write by hand, and a way to watch the real one."""

from surefoot.kernels.runtime.launcher import Deferred
from surefoot.spec_decode.draft_buffer import DraftWrite
from surefoot.spec_decode.proposer import Proposal
from tests.helpers import internals


class FakeProposer:
    """Replaces an engine's proposer. A subclass gives `draw(slots, offset)`, which returns `DraftTokens` and
    whether each was sampled. It never looks at the grammar, and the host never reads its tokens, as on a GPU."""

    def __init__(self, llm):
        self.device_state = internals.device_state(llm)
        internals.runner(llm).proposer = self

    def propose(self, batch, drafts):
        seq_indices = batch.sampled_indices
        max_lens = [entry.max_draft_len for entry in batch.entries]
        for offset in range(max(max_lens)):
            tokens, is_sampled = self.draw(batch.slots(seq_indices), offset)
            writes = [DraftWrite(i, offset, keep_probs) for i, keep_probs in zip(seq_indices, is_sampled, strict=True)]
            drafts.write_from_device(batch, Deferred(None).resolve(tokens), writes)
        return Proposal(max_lens, [["model"] * max_len for max_len in max_lens])

    def _ignore(self, *_):
        pass

    prefill = record_results = record_step_time = on_finish = _ignore


def watch_drafts(llm, callback):
    """Calls `callback(batch, seq_idx, draft_tokens, sources)` for each draft, just after it is made."""
    proposer = internals.proposer(llm)
    state = internals.device_state(llm).slot_state
    propose = proposer.propose

    def watched(batch, drafts):
        proposal = propose(batch, drafts)
        for seq_idx, entry in enumerate(batch.entries):
            start = int(state.lengths[entry.slot])
            length = min(proposal.lens[seq_idx], int(drafts._valid_lens[entry.slot]))
            if length:
                tokens = state.tokens[entry.slot, start : start + length].tolist()
                callback(batch, seq_idx, tokens, proposal.sources[seq_idx])
        return proposal

    proposer.propose = watched
