"""Each compiled op against its torch reference, and against itself in other company."""

import math
import random

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from surefoot.kernels import noise
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds, runnable_builds
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import AttentionSpec, Fault, Layer, Masks, Norm, PagedBatch, Projection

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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 61), (128, 600)])
def test_linear(compiled, dtype, gated, outputs, inputs):
    def projection():
        return Projection((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs))

    parts = (projection(), projection() if gated else None)
    ours, theirs = compiled.linear(*parts), REFERENCE.linear(*parts)
    x, residual, norm = torch.randn(53, inputs), torch.randn(53, outputs), Norm(torch.randn(inputs), 1e-5)
    assert_close(ours(x), theirs(x), atol=2e-5, rtol=2e-5)
    whole = ours(x, norm, residual)
    assert_close(whole, theirs(x, norm, residual), atol=2e-5, rtol=2e-5)
    for rows in range(0, 27):
        torch.set_num_threads(1 + rows % 3)
        assert ours(x[rows : 2 * rows], norm, residual[rows : 2 * rows]).equal(whole[rows : 2 * rows])


@pytest.mark.parametrize("as_int8", [False, True])
def test_a_row_is_the_same_in_a_prefill_of_any_size(compiled, as_int8):
    layer, x = compiled.linear(Projection(torch.randn(1100, 700).bfloat16(), None, as_int8)), torch.randn(250, 700)
    assert layer(x).equal(torch.cat([layer(part) for part in x.split([1, 13, 97, 139])]))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 61), (128, 600)])
def test_int8_multiplies_by_the_nearest_weights_that_its_scales_allow(compiled, gated, outputs, inputs):
    weights = torch.randn(2, outputs, inputs) / inputs**0.5 * torch.logspace(-2, 0, inputs)
    weights[:, outputs // 2 + 1 :, :64] = 0
    parts = [Projection(weight, torch.randn(outputs), as_int8=True) for weight in weights]
    rounded = [
        part._replace(weight=compiled.linear(part).embed(torch.arange(outputs)), as_int8=False) for part in parts
    ]
    for exact, near in zip(weights[0].split(64, 1), rounded[0].weight.split(64, 1), strict=True):
        assert ((exact - near).abs() <= exact.abs().amax(1, keepdim=True) / 252).all()
    assert REFERENCE.linear(parts[0]).embed(torch.arange(outputs)).equal(rounded[0].weight)

    ours, theirs = compiled.linear(*parts[: 1 + gated]), REFERENCE.linear(*rounded[: 1 + gated])
    x, residual, norm = torch.randn(53, inputs), torch.randn(53, outputs), Norm(torch.randn(inputs), 1e-5)
    x[1], x[2, -1], x[3, 0] = 0, math.nan, math.inf
    whole, expected = ours(x, norm, residual), theirs(x, norm, residual)
    assert_close(whole, expected, atol=2e-4, rtol=2e-4, equal_nan=True)  # activations have 16 bits
    assert_close(REFERENCE.linear(*parts[: 1 + gated])(x, norm, residual), expected, equal_nan=True)
    assert not ours(x)[2:4].isfinite().any()
    for rows in range(4, 27):
        torch.set_num_threads(1 + rows % 3)
        for some in (slice(rows, 2 * rows), slice(rows, rows + rows % 4)):
            assert ours(x[some], norm, residual[some]).equal(whole[some])


@pytest.mark.skipif(AVX512_BF16 not in named_builds(), reason="the processor has no AVX512-BF16")
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 61), (128, 600)])
def test_pairs_multiply_by_activations_that_are_rounded_to_bfloat16(outputs, inputs):
    parts = [Projection((torch.randn(outputs, inputs) / inputs**0.5).bfloat16(), torch.randn(outputs)) for _ in "ab"]
    kernels, x = select_kernels(CPU, AVX512_BF16), torch.randn(120, inputs)
    assert kernels.linear(parts[0]).embed(torch.arange(outputs)).equal(parts[0].weight.float())
    ours = kernels.linear(*parts)
    assert_close(ours(x), REFERENCE.linear(*parts)(x.bfloat16().float()), atol=2e-5, rtol=2e-5)
    assert ours(x).equal(torch.cat([ours(part) for part in x.split([*range(1, 16)])]))


@pytest.mark.parametrize("rows", [1, 3, 30])
def test_outputs_that_are_wanted_are_those_of_the_whole_product(compiled, rows):
    layer, x = compiled.linear(Projection(torch.randn(3001, 40))), torch.randn(rows, 40)
    words = (1 << torch.randint(31, (2, 94), dtype=torch.int32)) * (torch.rand(2, 94) < 0.1)
    words[1, -1], masks = -1, Masks(words, (torch.arange(rows) == rows - 1).long())
    some = layer(x, wanted=masks)  # first, or its memory might still hold the answers
    whole = layer(x)
    for logits in (some, whole):
        compiled.mask(logits, *masks)
    assert some.equal(whole)


def test_a_stack_is_its_layers_one_after_another(compiled):
    def linear(outputs, inputs, parts=1):
        return compiled.linear(*(Projection(torch.randn(outputs, inputs) / 6, torch.randn(outputs)),) * parts)

    def norm():
        return Norm(torch.rand(36), random.random())

    spec, x = attention_spec(4, 2, 12, 21), torch.randn(40, 36)
    layers = [
        Layer(norm(), linear(96, 36), spec, linear(36, 48), norm(), linear(n, 36, 2), linear(36, n))
        for n in (9, 130, 70)
    ]
    caches = [compiled.attention(spec, 4, torch.bfloat16) for _ in layers]
    batch = PagedBatch.of(torch.arange(4).view(2, 2), torch.arange(2), torch.zeros(2).long(), [31, 9], 32)
    for threads, (first, end) in enumerate([(0, 3), (1, 2), (1, 3)], 1):
        torch.set_num_threads(threads)
        ours = compiled.stack(layers, caches)(x, batch, first, end)
        assert ours.equal(REFERENCE.stack(layers, caches)(x, batch, first, end))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_is_widened_exactly(compiled, dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 8)
    ids = torch.randperm(len(weight))
    assert_close(compiled.linear(Projection(weight)).embed(ids), weight[ids].float(), atol=0, rtol=0, equal_nan=True)


def attention_spec(heads, kv_heads, head_dim, window=200, normed=False):
    angles = torch.rand(200, head_dim // 2) * 6
    norms = [Norm(torch.randn(head_dim), 1e-6) for _ in range(2 * normed)]
    return AttentionSpec(heads, kv_heads, head_dim, torch.cat([angles.cos(), angles.sin()], 1), window, *norms)


def attend_in_chunks(kernels, spec, dtype, inputs, largest, seed):
    """Feeds the sequences together, in random pieces, through scattered blocks that first held NaN."""
    rng, layer = random.Random(seed), kernels.attention(spec, 40, dtype)
    table = torch.tensor(rng.sample(range(40), 30)).view(3, 10)
    done, outputs = [0] * 3, [[] for _ in inputs]
    stale = PagedBatch.of(table, torch.arange(3), torch.zeros(3).long(), [160] * 3, 160)
    layer(torch.full((480, inputs[0].shape[1]), math.nan), stale)
    while slots := [s for s in range(3) if done[s] < len(inputs[s])]:
        pieces = [inputs[s][done[s] : done[s] + rng.randint(1, largest)] for s in slots]
        sizes, starts = [len(piece) for piece in pieces], torch.tensor([done[s] for s in slots])
        out = layer(torch.cat(pieces), PagedBatch.of(table, torch.tensor(slots), starts, sizes, 160))
        for slot, piece in zip(slots, out.split(sizes), strict=True):
            outputs[slot].append(piece)
            done[slot] += len(piece)
    return torch.cat([piece for own in outputs for piece in own])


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
    layer, qkv = (
        select_kernels(CPU, name).attention(attention_spec(2, 1, 8, window=5), 3, torch.float16),
        torch.randn(40, 32),
    )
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


def both(compiled, op, logits, *arguments):
    ours, theirs = logits.clone(), logits.clone()
    getattr(compiled, op)(ours, *arguments)
    getattr(REFERENCE, op)(theirs, *arguments)
    return ours, theirs


@pytest.mark.parametrize("vocab", VOCABS)
def test_mask(compiled, vocab):
    masks = torch.randint(-(2**31), 2**31, (3, -(-vocab // 32)), dtype=torch.int32)
    masks[1], masks[2] = -1, 0
    ours, theirs = both(compiled, "mask", torch.randn(4, vocab), masks, torch.tensor([2, 0, 1, 0]))
    assert ours.equal(theirs)
    assert [ours[1, t] > -math.inf for t in range(5)] == [bool(int(masks[0, 0]) >> t & 1) for t in range(5)]


@pytest.mark.parametrize("vocab", VOCABS)
def test_penalize(compiled, vocab):
    counts = torch.randint(0, 8, (3, vocab), dtype=torch.int32) * (torch.rand(3, vocab) < 0.3)
    penalties = torch.tensor([[1.3, 0.5, -0.7], [1, 0, 0], [0.8, -2, 0]])
    slots, drafts = torch.tensor([0, 0, 1, 2]), torch.randint(0, 3, (4, 5))
    counted = torch.rand(4, 5) < torch.tensor([[0], [1], [0.5], [0.5]])
    words = torch.randint(-(2**31), 2**31, (2, -(-vocab // 32)), dtype=torch.int32)
    for subject in (None, Masks(words, torch.tensor([1, 0, 0, 1]))):
        arguments = slots, penalties, counts, drafts, counted, subject
        ours, theirs = both(compiled, "penalize", torch.randn(4, vocab), *arguments)
        assert ours.equal(theirs)


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize("kind", ["smooth", "tied", "sparse", "flat"])
def test_truncate(compiled, vocab, kind):
    rng = random.Random(vocab)
    choices = ([0, 0.01, 0.7, 2], [0, 0, 0.05, 1], [0, 0, 1, 3, 50, 3000], [1, 1e-6, 0.31, 0.93])
    shaping = torch.tensor([[rng.choice(values) for values in choices] for _ in range(32)])
    logits = torch.randn(32, vocab) * 3
    if kind == "sparse":
        logits[torch.rand_like(logits) < 0.9] = -math.inf
    logits = logits.round() if kind == "tied" else logits * 0 if kind == "flat" else logits
    ours, theirs = both(compiled, "truncate", logits, shaping)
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
    scores[0], scores[1, -1], scores[2, 0], scores[3] = -math.inf, math.nan, math.inf, 7
    seeds, counters = torch.randint(-(2**63), 2**63 - 1, (2, 64))
    arguments = scores, seeds, counters, torch.arange(64) % 3 == 0
    tokens, faults = compiled.draw(*arguments)
    assert_close((tokens, faults), REFERENCE.draw(*arguments))
    assert faults[:4].tolist() == [Fault.EMPTY, Fault.NOT_FINITE, Fault.NOT_FINITE, Fault.NONE]
    assert compiled.uniform(seeds, counters).equal(REFERENCE.uniform(seeds, counters))


def test_nan_survives_truncation(compiled):
    logits = torch.randn(1, 5000)
    logits[0, 77] = math.nan
    for scores in both(compiled, "truncate", logits, torch.tensor([[0.7, 0.1, 5, 0.5]])):
        assert scores.isnan().any()


def test_noise_has_the_right_law_and_no_memory():
    seeds, counters = torch.full((20_000,), 7), torch.arange(20_000)
    uniform, gumbel = noise.uniform(seeds, counters), noise.gumbel(seeds, counters, 3)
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

    tokens, slots, lengths = torch.randint(0, 3, (60, 70)), torch.randperm(60), torch.arange(1, 61)
    expected = [naive(tokens[slot, :length].tolist()) for slot, length in zip(slots, lengths, strict=True)]
    for kernels in (compiled, REFERENCE):
        assert kernels.find_ngram(tokens, slots, lengths, 64, shortest, longest).tolist() == expected
