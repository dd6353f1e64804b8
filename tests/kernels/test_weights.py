"""Concatenating and sharding weights gives the same result before rounding as after it."""

import pytest
import torch

from surefoot.kernels.quantization import INT8, QuantizedMatrix
from surefoot.kernels.random_weights import SAMPLE_SPECS, random_quantized
from surefoot.kernels.weights import LinearWeight, to_dense

CPU = torch.device("cpu")


def random_weight(outputs, has_bias=True):
    return LinearWeight(torch.randn(outputs, 150), torch.randn(outputs) if has_bias else None)


def int8(weight):
    return weight.quantized(INT8, CPU)


def assert_same(actual, expected):
    assert actual.matrix.shape == expected.matrix.shape
    assert to_dense(actual.matrix).equal(to_dense(expected.matrix))
    assert actual.bias.equal(expected.bias)


def test_concat():
    parts = [random_weight(5), random_weight(3, has_bias=False)]
    dense = LinearWeight.concat(parts)
    assert dense.matrix.equal(torch.cat([parts[0].matrix, parts[1].matrix]))
    assert dense.bias.equal(torch.cat([parts[0].bias, torch.zeros(3)]))
    assert_same(LinearWeight.concat([int8(part) for part in parts]), int8(dense))
    assert LinearWeight.concat([parts[1], parts[1]]).bias is None
    with pytest.raises(ValueError, match="different formats"):
        LinearWeight.concat([parts[0], int8(parts[1])])


def test_select_outputs():
    weight = random_weight(7)
    indices = torch.tensor([4, 5, 4])
    assert_same(weight.select_outputs(indices), LinearWeight(weight.matrix[indices], weight.bias[indices]))
    assert_same(int8(weight).select_outputs(indices), int8(weight.select_outputs(indices)))


@pytest.mark.parametrize(("start", "end"), [(0, 64), (64, 150), (128, 150)])
def test_slice_inputs(start, end):
    weight = random_weight(7)
    assert_same(weight.slice_inputs(start, end), LinearWeight(weight.matrix[:, start:end], weight.bias))
    assert_same(int8(weight).slice_inputs(start, end), int8(weight.slice_inputs(start, end)))


@pytest.mark.parametrize(("start", "end"), [(0, 75), (75, 150)])
def test_a_quantized_matrix_is_not_cut_through_a_group(start, end):
    with pytest.raises(ValueError, match="cut through a group"):
        int8(random_weight(7)).slice_inputs(start, end)


def test_a_quantized_matrix_is_not_rounded_again():
    weight = int8(random_weight(7))
    assert int8(weight) is weight
    assert_same(weight.cast(torch.bfloat16), weight)


@pytest.mark.parametrize("name", SAMPLE_SPECS)
@pytest.mark.parametrize(("start", "end"), [(0, 256), (256, 600), (128, 384), (48, 592)])
def test_every_format_is_sharded_and_fused_without_rounding(name, start, end):
    matrix = random_quantized(SAMPLE_SPECS[name], 5, 600)
    dense = matrix.dequantize()
    assert matrix.slice_inputs(start, end).dequantize().equal(dense[:, start:end])
    assert QuantizedMatrix.concat([matrix[3:], matrix[:1]]).dequantize().equal(dense[[3, 4, 0]])
