"""The set of Triton builds is closed: a short warm-up meets every build that any batch could need."""

import random
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from surefoot.kernels.op_types import LinearOp, MixerOp
from surefoot.kernels.quantization import INT8
from surefoot.kernels.triton.launch import build_key, handled_by
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.types import AttentionSpec, Bias, Masks, Norm, PagedBatch, Penalties, Rule, VerifyBatch
from surefoot.kernels.weights import LinearWeight

CPU = torch.device("cpu")
HIDDEN = 32
SLOTS = 65
CONTEXT = 4096
MAX_TOKENS = 1500


class Workload:
    """Calls the ops as an engine would, on tensors that are never read. Index tensors start at any address."""

    def __init__(self, heads, kv_heads, head_dim, dtype, quant, batch_invariant, vocab):
        self.kernels = kernels = TritonKernels(CPU, batch_invariant)
        self.vocab = vocab
        self.rng = random.Random(0)
        self.skew = 0

        def weight(outputs, inputs):
            return LinearWeight(torch.zeros(outputs, inputs, dtype=dtype)).quantized(quant, CPU)

        self.norm = Norm(torch.empty(HIDDEN), 1e-5)
        spec = AttentionSpec(heads, kv_heads, head_dim, torch.empty(1, head_dim), CONTEXT)
        layer = [
            LinearOp(kernels.linear(weight((heads + 2 * kv_heads) * head_dim, HIDDEN)), self.norm),
            MixerOp(kernels.attention(spec, 1, dtype)),
            LinearOp(kernels.linear(weight(HIDDEN, heads * head_dim)), adds_residual=True),
            LinearOp(kernels.linear(weight(48, HIDDEN), weight(48, HIDDEN)), self.norm),
            LinearOp(kernels.linear(weight(HIDDEN, 48)), adds_residual=True),
        ]
        self.layers = kernels.op_list(layer)
        self.lm_head = kernels.linear(weight(vocab, HIDDEN))

    def small(self, *shape, dtype=torch.int64):
        skew = self.rng.randint(0, self.skew)
        return torch.empty(skew + torch.Size(shape).numel(), dtype=dtype)[skew:].view(shape)

    def forward(self, rows, query_bounds, context=CONTEXT, lookahead=0):
        seqs = partial(self.small, len(query_bounds))
        query_start = self.small(len(query_bounds) + 1)
        table = self.small(SLOTS, context)
        _, positions, slots = self.kernels.prepare_inputs(table, seqs(), seqs(), query_start, rows, lookahead)
        batch = PagedBatch(positions, slots, query_start, self.small(SLOTS, context // 16), query_bounds, context)
        x = torch.empty(rows, HIDDEN)
        self.layers(x, x, batch, 0, 5)

    def sample(self, num_seqs, width, rules, uses=lambda: True):
        kernels = self.kernels
        rows = self.rng.randint(num_seqs, num_seqs * (width + 1))
        seqs, flags = partial(self.small, num_seqs), partial(self.small, dtype=torch.bool)
        logits = self.lm_head(torch.empty(rows, HIDDEN), self.norm)
        counts = torch.empty(SLOTS, self.vocab, dtype=torch.int32)

        def masks():
            words = self.small(self.rng.randint(1, 9), -(-self.vocab // 32), dtype=torch.int32)
            return Masks(words, self.small(rows)) if uses() else None

        bias = Bias(torch.empty(SLOTS, self.vocab), flags(SLOTS)) if uses() else None
        penalties = Penalties(torch.empty(SLOTS, 3), counts, self.small(rows, width), flags(rows, width), masks())
        kernels.adjust(logits, self.small(rows), masks(), bias, penalties if uses() else None)
        kernels.truncate(logits, self.small(rows, 4, dtype=torch.float32))
        kernels.draw(logits, self.small(rows), self.small(rows), flags(rows))
        for chunk in logits.split(32):
            kernels.log_softmax(chunk)
        drafts = (seqs(width), seqs(), torch.empty(3, self.vocab), seqs(width))
        noise = (seqs(), flags(num_seqs), seqs(width + 1), seqs(width))
        kernels.verify(VerifyBatch(logits, seqs(width + 1), *drafts, seqs(), frozenset(rules), *noise))
        table = self.small(SLOTS, CONTEXT)
        tally = (counts, flags(num_seqs, width + 1)) if uses() else None
        kernels.commit(table, self.small(SLOTS), seqs(), seqs(width + 1), seqs(), tally)
        kernels.find_ngram(table, seqs(), seqs(), CONTEXT, self.rng.randint(1, 3), self.rng.randint(3, 16))

    def warm_up(self, longest_draft):
        for rows in [*(1 << power for power in range(11)), MAX_TOKENS]:
            for bound in (1, 1 + longest_draft, rows):
                self.forward(rows, (bound,) * min(rows, SLOTS - 1))
        for width in (0, longest_draft):
            self.sample(1, width, [Rule.COUPLED])

    def random_step(self, longest_draft):
        rng = self.rng
        self.skew = 3
        longest = rng.choice([1, 2, 4, 5, 8, 16, 17, 32, 33, 48, 300])
        query_lens = [rng.randint(1, longest) for _ in range(rng.choice([1, 2, 3, 5] + [16, 17] * (longest < 99)))]
        self.forward(sum(query_lens), query_lens, rng.choice([16, 17, 256, 999]), lookahead=rng.randint(0, 1))
        rules = rng.sample(list(Rule), rng.randint(1, len(Rule)))
        self.sample(len(query_lens), rng.randint(0, longest_draft), rules, uses=lambda: rng.random() < 0.5)


def builds_of(run):
    keys = set()
    with handled_by(lambda launch: keys.add(build_key(launch))):
        run()
    return keys


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "quant", "batch_invariant", "vocab", "longest_draft", "num_builds"),
    [
        (4, 1, 128, torch.bfloat16, None, False, 8192, 16, 25),
        (5, 1, 128, torch.float16, INT8, False, 5003, 2, 28),
        (4, 1, 128, torch.bfloat16, None, True, 5003, 16, 23),
        (1, 1, 256, torch.bfloat16, None, False, 301, 40, 24),
        (20, 1, 16, torch.bfloat16, None, False, 301, 16, 24),
        (3, 1, 64, torch.float32, None, False, 301, 0, 20),
    ],
)
def test_random_shapes_meet_no_build_beyond_those_of_the_warm_up(
    heads, kv_heads, head_dim, dtype, quant, batch_invariant, vocab, longest_draft, num_builds
):
    workload = Workload(heads, kv_heads, head_dim, dtype, quant, batch_invariant, vocab)
    warm = builds_of(partial(workload.warm_up, longest_draft))
    met = builds_of(lambda: [workload.random_step(longest_draft) for _ in range(100)])
    assert met - warm == set()
    assert len(warm) == num_builds


def test_the_key_tells_builds_apart_as_triton_does():
    kernels = TritonKernels(CPU, False)

    def keys(rows, vocab, skew=0, dtype=torch.float32):
        scores = torch.empty(skew + rows * vocab, dtype=dtype)[skew:].view(rows, vocab)
        return builds_of(lambda: kernels.log_softmax(scores))

    assert keys(1, 64) == keys(16, 64) == keys(7, 64, skew=4)
    for other in (keys(1, 63), keys(1, 64, skew=1), keys(1, 64, dtype=torch.float64)):
        assert not other & keys(1, 64)
