"""The base class of a head's checkpoint."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.model_files import ModelWeights
from surefoot.errors import ModelError

_TRAINING_TENSORS = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")


class HeadCheckpoint(ModelWeights):
    """A head on disk, beside the target that it is to draft for. A subclass sets the attributes as it is opened."""

    target: Checkpoint
    architecture: Architecture  # of the head's own layers
    draft_vocab_size: int  # the rows of its lm_head
    aux_layers: Sequence[int]  # of the target, as `HiddenStateSink` numbers them

    def target_token_ids(self) -> Tensor:
        """[draft vocab]: the target's token id for each row of the head's lm_head.

        The tensor d2t holds each id as an offset from its row. t2d, if present, marks the same ids with bools.
        """
        draft_vocab_size = self.draft_vocab_size
        vocab_size = self.architecture.vocab_size
        is_reduced = draft_vocab_size != vocab_size
        ids = torch.arange(draft_vocab_size)
        if is_reduced or "d2t" in self.weights:
            offsets = self.weights.unchecked_tensor("d2t")
            if offsets.shape != ids.shape or offsets.dtype not in (torch.int32, torch.int64):
                raise self._bad_d2t_error(
                    f"it is {offsets.dtype} {list(offsets.shape)}, not {draft_vocab_size} integers"
                )
            ids += offsets
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise self._bad_d2t_error(f"its offsets lead outside the {vocab_size} tokens")
        if len(ids.unique()) < draft_vocab_size:
            raise self._bad_d2t_error("its offsets lead to one token twice")
        if is_reduced and "t2d" in self.weights:
            is_drafted = self.weights.unchecked_tensor("t2d")
            if is_drafted.ndim != 1 or not is_drafted.nonzero()[:, 0].equal(ids.sort().values):
                raise self._bad_d2t_error("it picks other tokens than t2d does")
        return ids

    def _bad_d2t_error(self, cause: str) -> ModelError:
        return ModelError(f"the head {self.name!r} has a bad d2t: {cause}; export it again from its trainer")

    def _check_finds_target_vocabulary(self) -> None:
        if not (self.target.is_native or self.target.has_standard_vocab_names):
            raise ModelError(
                f"a head cannot find the embedding of {self.target.name!r}, which lacks Llama's tensor names; "
                "use a draft model, or the auto method"
            )

    def _require_biases(self, layer_prefixes: Iterable[str], projections: Sequence[str]) -> None:
        for prefix in layer_prefixes:
            for projection in projections:
                self.weights.require(f"{prefix}.{projection}.bias")

    def _may_be_unused(self, name: str) -> bool:
        return super()._may_be_unused(name) or name in _TRAINING_TENSORS
