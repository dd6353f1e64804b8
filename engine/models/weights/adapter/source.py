"""A base model's weights with an adapter merged in."""

from collections.abc import Sequence

import torch

from surefoot.engine.models.weights.adapter.lora import LoraAdapter
from surefoot.engine.models.weights.source import WeightSource
from surefoot.kernels.weights import Matrix

_DENSE_BYTES_PER_WEIGHT = 2


class MergedSource(WeightSource):
    """Merges each tensor as it is loaded. `tied_names` are the parameters that share one tensor in the base."""

    def __init__(self, base: WeightSource, adapter: LoraAdapter, tied_names: Sequence[str]) -> None:
        self._base = base
        self._adapter = adapter
        # The adapter may change one of them, or each in its own way, so they then become tensors of their own.
        is_stored = any(name in base for name in tied_names)
        self._tied_names = tied_names if is_stored and any(name in adapter.names for name in tied_names) else ()
        super().__init__(base.model_name, {*base.names, *self._tied_names})

    @property
    def nbytes(self) -> int:
        """An upper bound for a quantized base, as the packed forms of the merged matrices are counted too."""
        expanded = self._adapter.num_merged_weights if self._base.is_quantized else 0
        return self._base.nbytes + _DENSE_BYTES_PER_WEIGHT * expanded

    @property
    def packed_nbytes(self) -> int:
        return self._base.packed_nbytes

    def expansion_warning(self, dtype: torch.dtype) -> str | None:
        if not self._base.is_quantized:
            return None
        gigabytes = self._adapter.num_merged_weights * dtype.itemsize / 1e9
        return (
            f"the base of the adapter {self._adapter.name!r} is quantized, and is not rounded again, so the matrices "
            f"that the adapter changes run as {str(dtype).removeprefix('torch.')}, in {gigabytes:.2f} GB"
        )

    def load(self, name: str) -> Matrix:
        tied_to = self._tied_names if name in self._tied_names else ()
        stored_name = next(stored for stored in (name, *tied_to) if stored in self._base)
        return self._adapter.merge(name, self._base.load(stored_name), tied_to)
