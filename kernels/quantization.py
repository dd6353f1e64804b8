"""Weights as 8-bit integers, with a scale for each group of a row's inputs. Every back end rounds them here."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 64
_AT_ONCE = 1 << 18  # weights, whose float32 copies then stay in cache


class Quantized(NamedTuple):
    integers: Tensor  # [outputs, groups, GROUP] int8; inputs past the last are 0
    scales: Tensor  # [outputs, groups] bfloat16

    def widened(self, rows: Tensor | slice) -> Tensor:
        """[rows, groups * GROUP], exactly."""
        return (self.integers[rows] * self.scales[rows].float()[..., None]).flatten(1)


def quantize(weight: Tensor) -> Quantized:
    """A group with a weight that is not finite gets a scale that is not, so the fault still shows."""
    missing = -weight.shape[1] % GROUP
    groups = (pad(weight, (0, missing)) if missing else weight).unflatten(1, (-1, GROUP))
    result = Quantized(torch.empty_like(groups, dtype=torch.int8), groups.new_empty(groups.shape[:2]).bfloat16())
    rows = max(1, _AT_ONCE // weight.shape[1] if weight.is_cpu else len(weight) // 8)
    for part, integers, scales in zip(*(tensor.split(rows) for tensor in (groups, *result)), strict=True):
        wide = part.to(torch.float32, copy=True)
        scales.copy_(wide.abs().amax(2).div_(127))
        integers.copy_(wide.div_(scales.float().clamp_(min=1e-37)[..., None]).round_().clamp_(-127, 127))
    return result
