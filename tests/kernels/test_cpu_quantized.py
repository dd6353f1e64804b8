"""The compiled GEMM on every quantized format, against float64 arithmetic on the dequantized weights."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

from surefoot.kernels.cpu.bindings import runnable_builds
from surefoot.kernels.cpu.op_list import CpuOpList
from surefoot.kernels.op_types import LinearOp
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.random_weights import SAMPLE_SPECS, random_quantized
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import Masks, Norm, PagedBatch
from surefoot.kernels.weights import LinearWeight

CPU = torch.device("cpu")
REFERENCE = select_kernels(CPU, "reference")
# Sharding a matrix inside a group or a block makes formats that no file has.
SPECS = SAMPLE_SPECS | {
    "6_bits_by_32": QuantSpec(6, 32, torch.float32),
    "8_bits_by_16": QuantSpec(8, 16, torch.float32),
    "fp8_by_16": replace(SAMPLE_SPECS["fp8"], group_size=16),
    "awq_by_16": replace(SAMPLE_SPECS["awq"], group_size=16),
}
every_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@pytest.fixture(params=list(runnable_builds()))
def compiled(request):
    torch.manual_seed(0)
    return select_kernels(CPU, request.param)


def rounded_to_8_bits(x):
    """Each 32 activations share a step, which is a whole multiple of a unit that the row shares."""
    groups = pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    largest = groups.abs().amax(2, keepdim=True)
    row_largest = largest.amax(1, keepdim=True)
    per_unit = (torch.full_like(row_largest, 127 * 32767) / row_largest).nan_to_num(posinf=0)
    multipliers = ((largest * per_unit / 127).floor() + 1).clamp(max=32767)
    steps = multipliers * (row_largest / (127 * 32767))
    rounded = (groups * (per_unit / multipliers)).round() * steps
    assert ((rounded - groups).abs() <= largest / 253.9 + row_largest / 8e6).all()
    return rounded.flatten(1)[:, : x.shape[1]]


def expected_product(x, matrix):
    rounded = x if matrix.spec.is_float8 else rounded_to_8_bits(x)
    return (rounded.double() @ matrix.dequantize().double().T).float()


@every_spec
def test_the_product_is_that_of_the_exact_weights_and_8_bit_activations(compiled, spec):
    for outputs, inputs in [(1, 1), (37, 48), (70, 600)]:
        matrix = random_quantized(spec, outputs, inputs)
        layer = compiled.linear(LinearWeight(matrix))
        ids = torch.randperm(outputs)
        assert_close(layer.embed(ids), matrix.dequantize()[ids], atol=1e-7, rtol=0)
        x = torch.randn(40, inputs)
        x[1] = 0
        assert_close(layer(x), expected_product(x, matrix), atol=5e-5, rtol=0)
        x[2, -1] = math.nan
        x[3, 0] = math.inf
        assert layer(x[:5]).isfinite().sum(1).tolist() == [outputs, outputs, 0, 0, outputs]


@every_spec
def test_the_largest_integers_do_not_overflow(compiled, spec):
    matrix = random_quantized(spec, 2, 256)
    matrix.integers[0] = 126 if spec.is_float8 else spec.min_integer + 2**spec.bits - 1
    matrix.integers[1] = 7 if spec.levels and min(spec.levels) > -20 else spec.min_integer
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    assert_close(compiled.linear(LinearWeight(matrix))(x), expected_product(x, matrix), atol=1e-4, rtol=1e-5)


@every_spec
def test_a_row_is_the_same_in_any_batch(compiled, spec):
    up, gate = (LinearWeight(random_quantized(spec, 150, 300), torch.randn(150)) for _ in range(2))
    layer = compiled.linear(up, gate)
    sizes = [*range(14), 25, 110]
    x = torch.randn(sum(sizes), 300)
    norm = Norm(torch.randn(300) / 10, 1e-5)
    residual = torch.randn(len(x), 150)
    whole = layer(x, norm, residual)
    expected = REFERENCE.linear(up, gate)(x, norm, residual)
    assert (whole - expected).norm() < 0.02 * (expected - residual).norm()
    for rows in torch.arange(len(x)).split(sizes):
        torch.set_num_threads(1 + len(rows) % 2)
        assert layer(x[rows], norm, residual[rows]).equal(whole[rows])


@pytest.mark.skipif("avx512" not in runnable_builds(), reason="the processor has no AVX-512")
@every_spec
def test_avx512_gives_the_bits_of_avx2(spec):
    weight = LinearWeight(random_quantized(spec, 70, 600))
    x = torch.randn(50, 600)
    wide, narrow = (select_kernels(CPU, name).linear(weight)(x) for name in ("avx512", "avx2"))
    assert wide.equal(narrow)


def test_the_wanted_outputs_are_those_of_the_whole_gemm(compiled):
    layer = compiled.linear(LinearWeight(random_quantized(SPECS["q6_k"], 3001, 256)))
    x = torch.randn(3, 256)
    words = (1 << torch.randint(31, (1, 94), dtype=torch.int32)) * (torch.rand(1, 94) < 0.1)
    masks = Masks(words, torch.zeros(3).long())
    some = layer(x, wanted=masks)  # first, or its memory might still hold the answers
    whole = layer(x)
    for logits in (some, whole):
        compiled.mask(logits, *masks)
    assert some.equal(whole)


def test_the_c_loop_runs_a_fused_layer_of_mixed_formats(compiled):
    matrices = [random_quantized(SPECS["q4_k"], 20, 60), random_quantized(SPECS["q6_k"], 7, 60), torch.randn(33, 60)]
    weights = [LinearWeight(matrix, torch.randn(matrix.shape[0])) for matrix in matrices]
    stacked = compiled.stacked_linear(weights)
    norm = Norm(torch.rand(60), 1e-5)
    op_list = compiled.op_list([LinearOp(stacked, norm), LinearOp(stacked, adds_residual=True)])
    assert isinstance(op_list, CpuOpList)

    def apart(x, norm=None):
        return torch.cat([compiled.linear(weight)(x, norm) for weight in weights], dim=1)

    x = torch.randn(20, 60)
    batch = PagedBatch.of(torch.arange(2)[None], torch.tensor([0]), torch.tensor([0]), [20], 20)
    assert op_list(x, x, batch, 0, 2).equal(apart(apart(x, norm)) + x)


def test_a_matrix_that_does_not_fit_its_format_never_reaches_c(compiled):
    matrix = random_quantized(SPECS["q4_k"], 4, 512)
    for damaged in (replace(matrix, inputs=1024), replace(matrix, sub_offsets=None)):
        with pytest.raises(TypeError, match="calls for the tensors"):
            compiled.linear(LinearWeight(damaged))
