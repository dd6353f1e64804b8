"""The Triton kernels on logits: rows that span several programs, a graph's padding, and the checks' slack on a GPU."""

import math

import pytest
import torch

pytest.importorskip("triton")

from surefoot.engine.selfcheck import logits_checks
from surefoot.engine.selfcheck.layer_checks import REFERENCE
from surefoot.engine.selfcheck.random_inputs import copy_to, random_verify_batch, sequences_by_rule
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.triton import vocab_splits
from surefoot.kernels.triton.launch import IS_INTERPRETED
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.types import Bias, Masks, Penalties, Rule
from surefoot.spec_decode.verifier import verify

KERNELS = TritonKernels(torch.device("cpu" if IS_INTERPRETED else "cuda"), False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def small_splits(monkeypatch):
    """A vocabulary of 70 then has three splits."""
    monkeypatch.setattr(vocab_splits, "_MAX_LANES", 32)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize("op", ["adjust", "truncate", "log_softmax", "draw", "verify"])
def test_ties_faults_and_masked_rows_match_the_reference_across_splits(op):
    getattr(logits_checks, f"_check_{op}")(KERNELS, 70, 12)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize("shift", [0, -1e4])
def test_a_split_that_is_masked_throughout_counts_for_nothing(shift):
    scores = torch.randn(6, 70) + shift
    scores[:2, :32] = scores[2:4, 32:] = scores[4:, :69] = -math.inf
    seeds = torch.arange(6)
    actual, expected = logits_checks._call_both(KERNELS, "draw", scores, seeds, seeds, seeds % 2 == 0)
    torch.testing.assert_close(actual.result, expected.result)
    actual, expected = logits_checks._call_both(KERNELS, "log_softmax", scores)
    torch.testing.assert_close(actual.result, expected.result)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize("draft_lens", [[16, 2, 0, 3, 0, 0], [0] * 6])
def test_verify_takes_a_graphs_width_and_padding(draft_lens):
    """The last two sequences are padding. An empty draft is plain sampling, whatever its rule."""
    rules = [Rule.COUPLED, Rule.BLOCK, Rule.BLOCK, Rule.REJECTION, Rule.REJECTION, Rule.COUPLED]
    batch = random_verify_batch(70, draft_lens, rules)
    as_coupled = torch.where(batch.lengths == 0, Rule.COUPLED, batch.rules)
    plain = batch._replace(rules=as_coupled, rules_in_use=frozenset(map(Rule, as_coupled.tolist())))
    expected = torch.stack(verify(REFERENCE, plain, sequences_by_rule(plain)))
    batch.rows[4:] = 0
    actual = torch.stack(KERNELS.verify(copy_to(batch._replace(rules_in_use=frozenset(Rule)), KERNELS.device))).cpu()
    assert actual[:, :4].equal(expected[:, :4])
    assert actual[0, 4:].tolist() == [0, 0]


@pytest.mark.skipif(not IS_INTERPRETED, reason="it watches the interpreter's loads")
@pytest.mark.usefixtures("small_splits")
def test_rows_that_use_nothing_are_not_read(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    logits = torch.randn(3, 70)
    rows_read = set()
    load = InterpreterBuilder.create_masked_load

    def watch(builder, pointers, mask, *rest):
        rows = (pointers.data[mask.data].astype("int64") - logits.data_ptr()) // logits[0].nbytes
        rows_read.update(row for row in rows.tolist() if 0 <= row < len(logits))
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", watch)
    words = torch.tensor([[-1, -1, 0b111111], [-1, -1, 0b011111]], dtype=torch.int32)
    bias = Bias(torch.ones(1, 70), torch.tensor([False]))
    drafts = torch.zeros(3, 2, dtype=torch.int64)
    penalties = Penalties(torch.tensor([[1.0, 0, 0]]), torch.ones(1, 70, dtype=torch.int32), drafts, drafts == 0, None)
    KERNELS.adjust(logits, torch.zeros(3, dtype=torch.int64), Masks(words, torch.tensor([0, 1, 0])), bias, penalties)
    assert rows_read == {1}
    assert logits.isinf().nonzero().tolist() == [[1, 69]]
    rows_read.clear()
    KERNELS.truncate(logits, torch.tensor([[0, 0.1, 5, 0.5], [0, 0, 0, 0.5], [1, 0, 0, 0.5]]))
    assert rows_read == {2}


class Inexact(ReferenceKernels):
    """Stands in for a GPU, with errors of a chosen size."""

    def __init__(self, error):
        super().__init__(REFERENCE.device)
        self.error = error
        self.verify = self._verify

    def _blur(self, scores):
        return scores + self.error * (2 * torch.rand_like(scores) - 1)

    def truncate(self, logits, truncation_params):
        truncation_params[truncation_params[:, 3] < 1, 3] *= 1 - self.error
        super().truncate(logits, truncation_params)

    def draw(self, scores, seeds, counters, greedy):
        return super().draw(torch.where(greedy[:, None], scores, self._blur(scores)), seeds, counters, greedy)

    def _verify(self, batch):
        blurred = batch._replace(scores=self._blur(batch.scores))
        return verify(REFERENCE, blurred._replace(scores=keep_greedy(batch, blurred.scores)), sequences_by_rule(batch))


def keep_greedy(batch, scores):
    """A greedy row's maximum involves no approximate math."""
    rows = batch.rows[batch.greedy].flatten()
    return scores.index_copy(0, rows, batch.scores[rows])


@pytest.mark.parametrize("op", ["truncate", "draw", "verify"])
def test_on_a_gpu_the_checks_allow_near_ties_and_no_more(monkeypatch, op):
    """The slack is raised here, so that a small batch has near-ties."""

    def check(error):
        torch.manual_seed(0)
        getattr(logits_checks, f"_check_{op}")(Inexact(error), 301, 600)

    with pytest.raises(AssertionError):
        check(0.01)
    monkeypatch.setattr(logits_checks, "_has_approximate_math", lambda _: True)
    monkeypatch.setattr(logits_checks, "_SLACK", 0.05)
    check(0.01)
    with pytest.raises(AssertionError):
        check(0.5)
