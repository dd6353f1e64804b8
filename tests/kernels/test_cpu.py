"""Each compiled op against its torch reference, and against itself in other batches."""

import math
import random
from itertools import pairwise

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from surefoot.kernels import noise
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds, runnable_builds
from surefoot.kernels.cpu.op_list import CpuOpList
from surefoot.kernels.op_types import LinearOp, MixerOp
from surefoot.kernels.quantization import INT8
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import AttentionSpec, Fault, Masks, Norm, PagedBatch
from surefoot.kernels.weights import LinearWeight

CPU = torch.device("cpu")
REFERENCE = select_kernels(CPU, "reference")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
VOCABS = [5, 301, 152_003]


@pytest.fixture(params=list(runnable_builds()))
def compiled(request):
    torch.manual_seed(0)
    return select_kernels(CPU, request.param)


def test_the_kernels_were_built():
    assert "portable" in runnable_builds()
    assert select_kernels(CPU).name == next(iter(runnable_builds()))


def random_inputs(outputs, inputs):
    """53 rows for a linear layer, a norm, and a residual."""
    return torch.randn(53, inputs), Norm(torch.randn(inputs), 1e-5), torch.randn(53, outputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 61), (128, 600)])
def test_linear(compiled, dtype, gated, outputs, inputs):
    def weight():
        return LinearWeight((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs))

    parts = (weight(), weight() if gated else None)
    ours = compiled.linear(*parts)
    theirs = REFERENCE.linear(*parts)
    x, norm, residual = random_inputs(outputs, inputs)
    assert_close(ours(x), theirs(x), atol=2e-5, rtol=2e-5)
    whole = ours(x, norm, residual)
    assert_close(whole, theirs(x, norm, residual), atol=2e-5, rtol=2e-5)
    for rows in range(0, 27):
        torch.set_num_threads(1 + rows % 3)
        assert ours(x[rows : 2 * rows], norm, residual[rows : 2 * rows]).equal(whole[rows : 2 * rows])


@pytest.mark.parametrize("quant", [None, INT8])
def test_a_row_is_the_same_in_a_prefill_of_any_size(compiled, quant):
    layer = compiled.linear(LinearWeight(torch.randn(1100, 700).bfloat16()).quantized(quant, CPU))
    x = torch.randn(250, 700)
    assert layer(x).equal(torch.cat([layer(part) for part in x.split([1, 13, 97, 139])]))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 61), (128, 600)])
def test_int8_multiplies_by_the_nearest_weights_that_its_scales_allow(compiled, gated, outputs, inputs):
    matrices = torch.randn(2, outputs, inputs) / inputs**0.5 * torch.logspace(-2, 0, inputs)
    matrices[:, outputs // 2 + 1 :, :64] = 0
    parts = [LinearWeight(matrix, torch.randn(outputs)).quantized(INT8, CPU) for matrix in matrices]
    rounded = [LinearWeight(compiled.linear(part).embed(torch.arange(outputs)), part.bias) for part in parts]
    for exact, near in zip(matrices[0].split(64, 1), rounded[0].matrix.split(64, 1), strict=True):
        assert ((exact - near).abs() <= exact.abs().amax(1, keepdim=True) / 252).all()
    assert REFERENCE.linear(parts[0]).embed(torch.arange(outputs)).equal(rounded[0].matrix)

    num_parts = 2 if gated else 1
    layer = compiled.linear(*parts[:num_parts])
    x, norm, residual = random_inputs(outputs, inputs)
    x[1] = 0
    x[2, -1] = math.nan
    x[3, 0] = math.inf
    whole = layer(x, norm, residual)
    expected = REFERENCE.linear(*rounded[:num_parts])(x, norm, residual)
    assert_close(whole, expected, atol=2e-4, rtol=2e-4, equal_nan=True)  # activations have 16 bits
    assert_close(REFERENCE.linear(*parts[:num_parts])(x, norm, residual), expected, equal_nan=True)
    assert not layer(x)[2:4].isfinite().any()
    for rows in range(4, 27):
        torch.set_num_threads(1 + rows % 3)
        for some in (slice(rows, 2 * rows), slice(rows, rows + rows % 4)):
            assert layer(x[some], norm, residual[some]).equal(whole[some])


@pytest.mark.skipif(AVX512_BF16 not in named_builds(), reason="the processor has no AVX512-BF16")
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 61), (128, 600)])
def test_bfloat16_pairs_multiply_by_activations_that_are_rounded_to_bfloat16(outputs, inputs):
    parts = [LinearWeight((torch.randn(outputs, inputs) / inputs**0.5).bfloat16(), torch.randn(outputs)) for _ in "ab"]
    kernels = select_kernels(CPU, AVX512_BF16)
    x = torch.randn(120, inputs)
    assert kernels.linear(parts[0]).embed(torch.arange(outputs)).equal(parts[0].matrix.float())
    ours = kernels.linear(*parts)
    assert_close(ours(x), REFERENCE.linear(*parts)(x.bfloat16().float()), atol=2e-5, rtol=2e-5)
    assert ours(x).equal(torch.cat([ours(part) for part in x.split([*range(1, 16)])]))


@pytest.mark.parametrize("rows", [1, 3, 30])
def test_the_wanted_outputs_are_those_of_the_whole_gemm(compiled, rows):
    layer = compiled.linear(LinearWeight(torch.randn(3001, 40)))
    x = torch.randn(rows, 40)
    words = (1 << torch.randint(31, (2, 94), dtype=torch.int32)) * (torch.rand(2, 94) < 0.1)
    words[1, -1] = -1
    masks = Masks(words, (torch.arange(rows) == rows - 1).long())
    some = layer(x, wanted=masks)  # first, or its memory might still hold the answers
    whole = layer(x)
    for logits in (some, whole):
        compiled.mask(logits, *masks)
    assert some.equal(whole)


def random_layer_ops(kernels, spec, intermediate_size):
    """The five ops of a layer whose hidden size is 36."""

    def weight(outputs, inputs):
        return LinearWeight(torch.randn(outputs, inputs) / 6, torch.randn(outputs))

    def norm():
        return Norm(torch.rand(36), random.random())

    return [
        LinearOp(kernels.linear(weight(96, 36)), norm()),
        MixerOp(kernels.attention(spec, 4, torch.bfloat16)),
        LinearOp(kernels.linear(weight(36, 48)), adds_residual=True),
        LinearOp(kernels.linear(weight(intermediate_size, 36), gate=weight(intermediate_size, 36)), norm()),
        LinearOp(kernels.linear(weight(36, intermediate_size)), adds_residual=True),
    ]


def two_sequences():
    return PagedBatch.of(torch.arange(4).view(2, 2), torch.arange(2), torch.zeros(2).long(), [31, 9], 32)


@pytest.mark.parametrize(("threads", "start", "end"), [(1, 0, 15), (2, 5, 10), (3, 5, 15), (2, 3, 8)])
def test_the_c_loop_gives_what_the_ops_give_one_by_one(compiled, threads, start, end):
    spec = attention_spec(4, 2, 12, 21)
    ops = [op for size in (9, 130, 70) for op in random_layer_ops(compiled, spec, size)]
    op_list = compiled.op_list(ops)
    assert isinstance(op_list, CpuOpList)
    torch.set_num_threads(threads)
    x = torch.randn(40, 36)
    for residual in (x, torch.randn(40, 36)):
        arguments = x, residual, two_sequences(), start, end
        assert op_list(*arguments).equal(REFERENCE.op_list(ops)(*arguments))


def test_the_c_loop_runs_any_chain_of_ops(compiled):
    widths = [36, 7, 200, 90, 36]
    linears = [compiled.linear(LinearWeight(torch.randn(outputs, inputs))) for inputs, outputs in pairwise(widths)]
    ops = [*map(LinearOp, linears[:-1]), LinearOp(linears[-1], adds_residual=True)]
    x = torch.randn(40, 36)
    arguments = x, x, two_sequences(), 0, len(ops)
    assert compiled.op_list(ops)(*arguments).equal(REFERENCE.op_list(ops)(*arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_converts_to_float32_exactly(compiled, dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 8)
    ids = torch.randperm(len(weight))
    assert_close(compiled.linear(LinearWeight(weight)).embed(ids), weight[ids].float(), atol=0, rtol=0, equal_nan=True)


def attention_spec(heads, kv_heads, head_dim, window=200, has_qk_norm=False):
    angles = torch.rand(200, head_dim // 2) * 6
    norms = [Norm(torch.randn(head_dim), 1e-6) for _ in range(2)] if has_qk_norm else []
    return AttentionSpec(heads, kv_heads, head_dim, torch.cat([angles.cos(), angles.sin()], 1), window, *norms)


def attend_in_chunks(kernels, spec, dtype, inputs, largest, seed):
    """Feeds the sequences together, in random pieces, through scattered blocks that first held NaN."""
    rng = random.Random(seed)
    layer = kernels.attention(spec, 40, dtype)
    table = torch.tensor(rng.sample(range(40), 30)).view(3, 10)
    done = [0] * 3
    outputs = [[] for _ in inputs]
    stale = PagedBatch.of(table, torch.arange(3), torch.zeros(3).long(), [160] * 3, 160)
    layer(torch.full((480, inputs[0].shape[1]), math.nan), stale)
    while slots := [s for s in range(3) if done[s] < len(inputs[s])]:
        pieces = [inputs[s][done[s] : done[s] + rng.randint(1, largest)] for s in slots]
        sizes = [len(piece) for piece in pieces]
        starts = torch.tensor([done[s] for s in slots])
        out = layer(torch.cat(pieces), PagedBatch.of(table, torch.tensor(slots), starts, sizes, 160))
        for slot, piece in zip(slots, out.split(sizes), strict=True):
            outputs[slot].append(piece)
            done[slot] += len(piece)
    return torch.cat([piece for pieces in outputs for piece in pieces])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(4, 4, 64), (6, 2, 12, 21), (8, 1, 40, 200, True), (2, 2, 2, 1)])
def test_attention(compiled, dtype, shape):
    spec = attention_spec(*shape)
    inputs = [torch.randn(length, (spec.heads + 2 * spec.kv_heads) * spec.head_dim) for length in (150, 1, 33)]
    whole = attend_in_chunks(compiled, spec, dtype, inputs, 1000, seed=0)
    # A key that lands beside a rounding boundary may go either way, so the largest error is that of the cache's type.
    expected = attend_in_chunks(REFERENCE, spec, dtype, inputs, 50, seed=0)
    assert_close(whole, expected, atol=max(1e-5, torch.finfo(dtype).eps), rtol=0)
    assert (whole - expected).abs().mean() < 1e-5
    for threads, largest in ((1, 1), (3, 9)):
        torch.set_num_threads(threads)
        assert attend_in_chunks(compiled, spec, dtype, inputs, largest, seed=largest).equal(whole)


@pytest.mark.parametrize("name", [*runnable_builds(), "reference"])
def test_an_overflowed_value_reaches_only_the_tokens_that_see_it(name):
    layer = select_kernels(CPU, name).attention(attention_spec(2, 1, 8, window=5), 3, torch.float16)
    qkv = torch.randn(40, 32)
    qkv[20, -1] = 1e6
    out = layer(qkv, PagedBatch.of(torch.arange(3)[None], torch.tensor([0]), torch.tensor([0]), [40], 40))
    assert (~out.isfinite().all(1)).nonzero().flatten().tolist() == [20, 21, 22, 23, 24]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_as_torch_does(compiled, dtype):
    spec = attention_spec(1, 1, 128, window=1)  # each token sees itself alone, so the output is its cached value
    values = torch.randn(160, 128) * torch.logspace(-9, 4, 128)
    values[0, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11])  # ties
    batch = PagedBatch.of(torch.arange(10)[None], torch.tensor([0]), torch.tensor([0]), [160], 160)
    out = compiled.attention(spec, 10, dtype)(torch.cat([torch.zeros(160, 256), values], 1), batch)
    assert out.equal(values.to(dtype).float())


def run_on_both(compiled, op, logits, *arguments):
    """The logits after an in-place op, from the compiled kernels and from the reference."""
    ours = logits.clone()
    theirs = logits.clone()
    getattr(compiled, op)(ours, *arguments)
    getattr(REFERENCE, op)(theirs, *arguments)
    return ours, theirs


@pytest.mark.parametrize("vocab", VOCABS)
def test_mask(compiled, vocab):
    masks = torch.randint(-(2**31), 2**31, (3, -(-vocab // 32)), dtype=torch.int32)
    masks[1] = -1
    masks[2] = 0
    ours, theirs = run_on_both(compiled, "mask", torch.randn(4, vocab), masks, torch.tensor([2, 0, 1, 0]))
    assert ours.equal(theirs)
    assert [ours[1, t] > -math.inf for t in range(5)] == [bool(int(masks[0, 0]) >> t & 1) for t in range(5)]


@pytest.mark.parametrize("vocab", VOCABS)
def test_penalize(compiled, vocab):
    counts = torch.randint(0, 8, (3, vocab), dtype=torch.int32) * (torch.rand(3, vocab) < 0.3)
    penalties = torch.tensor([[1.3, 0.5, -0.7], [1, 0, 0], [0.8, -2, 0]])
    slots = torch.tensor([0, 0, 1, 2])
    drafts = torch.randint(0, 3, (4, 5))
    counted = torch.rand(4, 5) < torch.tensor([[0], [1], [0.5], [0.5]])
    words = torch.randint(-(2**31), 2**31, (2, -(-vocab // 32)), dtype=torch.int32)
    for subject in (None, Masks(words, torch.tensor([1, 0, 0, 1]))):
        arguments = slots, penalties, counts, drafts, counted, subject
        ours, theirs = run_on_both(compiled, "penalize", torch.randn(4, vocab), *arguments)
        assert ours.equal(theirs)


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize("kind", ["smooth", "tied", "sparse", "flat"])
def test_truncate(compiled, vocab, kind):
    rng = random.Random(vocab)
    choices = ([0, 0.01, 0.7, 2], [0, 0, 0.05, 1], [0, 0, 1, 3, 50, 3000], [1, 1e-6, 0.31, 0.93])
    truncation_params = torch.tensor([[rng.choice(values) for values in choices] for _ in range(32)])
    logits = torch.randn(32, vocab) * 3
    if kind == "sparse":
        logits[torch.rand_like(logits) < 0.9] = -math.inf
    elif kind == "tied":
        logits = logits.round()
    elif kind == "flat":
        logits = logits * 0
    ours, theirs = run_on_both(compiled, "truncate", logits, truncation_params)
    assert ours.equal(theirs)


@pytest.mark.parametrize("vocab", VOCABS)
def test_log_softmax(compiled, vocab):
    scores = torch.randn(5, vocab) * 5
    scores[:, 1] = -math.inf
    whole = compiled.log_softmax(scores)
    assert_close(whole, REFERENCE.log_softmax(scores.double()).float(), atol=1e-5, rtol=0)
    assert compiled.log_softmax(scores[3:4]).equal(whole[3:4])


@pytest.mark.parametrize("vocab", VOCABS)
def test_draw(compiled, vocab):
    scores = torch.randn(64, vocab) * torch.rand(64, 1) * 4
    scores[torch.rand_like(scores) < 0.3] = -math.inf
    scores[0] = -math.inf
    scores[1, -1] = math.nan
    scores[2, 0] = math.inf
    scores[3] = 7
    seeds, counters = torch.randint(-(2**63), 2**63 - 1, (2, 64))
    arguments = scores, seeds, counters, torch.arange(64) % 3 == 0
    tokens, faults = compiled.draw(*arguments)
    assert_close((tokens, faults), REFERENCE.draw(*arguments))
    assert faults[:4].tolist() == [Fault.EMPTY, Fault.NOT_FINITE, Fault.NOT_FINITE, Fault.NONE]
    assert compiled.uniform(seeds, counters).equal(REFERENCE.uniform(seeds, counters))


def test_nan_survives_truncation(compiled):
    logits = torch.randn(1, 5000)
    logits[0, 77] = math.nan
    for scores in run_on_both(compiled, "truncate", logits, torch.tensor([[0.7, 0.1, 5, 0.5]])):
        assert scores.isnan().any()


def test_noise_has_the_right_distribution_and_is_uncorrelated():
    seeds = torch.full((20_000,), 7)
    counters = torch.arange(20_000)
    uniform = noise.uniform(seeds, counters)
    gumbel = noise.gumbel(seeds, counters, 3)
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3
    assert stats.kstest(gumbel.flatten(), "gumbel_r").pvalue > 1e-3
    assert stats.kstest(noise.gumbel(seeds[:1], counters[:1], 150_000)[0], "gumbel_r").pvalue > 1e-3
    others = [gumbel[:, 0].roll(1), noise.gumbel(seeds + 1, counters, 1)[:, 0], uniform]
    assert (torch.stack([*gumbel.T, *others]).corrcoef() - torch.eye(6)).abs().max() < 0.03


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (2, 4), (3, 9)])
def test_find_ngram(compiled, shortest, longest):
    def naive(text):
        sizes = range(longest, shortest - 1, -1)
        copies = (end for n in sizes for end in range(len(text) - 1, n - 1, -1) if text[end - n : end] == text[-n:])
        return next(copies, 0)

    tokens = torch.randint(0, 3, (60, 70))
    slots = torch.randperm(60)
    lengths = torch.arange(1, 61)
    expected = [naive(tokens[slot, :length].tolist()) for slot, length in zip(slots, lengths, strict=True)]
    for kernels in (compiled, REFERENCE):
        assert kernels.find_ngram(tokens, slots, lengths, 64, shortest, longest).tolist() == expected
