"""A base model's weights with an adapter merged in."""

from collections.abc import Sequence

import torch

from surefoot.engine.models.weights.adapter.lora import LoraAdapter
from surefoot.engine.models.weights.source import WeightSource
from surefoot.engine.models.weights.text_part import text_names
from surefoot.kernels.weights import Matrix

_DENSE_BYTES_PER_WEIGHT = 2


def _stored_name(name: str, base: WeightSource) -> str:
    """An adapter has the names of transformers' modules, and Mixtral's files have another for the router's."""
    renamed = name.replace(".mlp.", ".block_sparse_moe.")
    return renamed if renamed in base else name


class MergedSource(WeightSource):
    """Merges each tensor as it is loaded. `tied_names` are the parameters that share one tensor in the base."""

    def __init__(self, base: WeightSource, adapter: LoraAdapter, tied_names: Sequence[str], only_text: bool) -> None:
        """`only_text` is for a base that has only a multimodal model's text part, which nothing else bears on."""
        self._base = base
        self._adapter = adapter
        names = text_names(adapter.names) if only_text else {name: name for name in adapter.names}
        self.adapter_names = {_stored_name(name, base): own_name for name, own_name in names.items()}
        """The parameters that the adapter changes, from the base's names to its own."""
        # The adapter may change one of them, or each in its own way, so they then become tensors of their own.
        is_stored = any(name in base for name in tied_names)
        self._tied_names = tied_names if is_stored and any(name in self.adapter_names for name in tied_names) else ()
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
        own_name, *own_tied_to = (self.adapter_names.get(each, each) for each in (name, *tied_to))
        return self._adapter.merge(own_name, self._base.load(stored_name), own_tied_to)
